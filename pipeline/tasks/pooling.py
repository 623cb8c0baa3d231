"""The steps after the transformer, as a model's sentence-transformers files declare them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.cache.store import key_of
from pipeline.errors import RequestError
from pipeline.files import read_json, read_json_if_present
from pipeline.models.formula import apply, at_largest, floats, largest, normalise, sigmoid, total
from pipeline.models.language import architecture_of
from pipeline.tasks.sentence_files import check_keys, lacking

Floats = NDArray[Any]

# Older files have one flag for each mode, and join the results in this order.
MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_KEYS = (*MODE_FLAGS, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension")
#: A step after the pooling must take the pooled vector and replace it.
STEP_KEYS = dict.fromkeys(("module_input_name", "module_output_name"), (None, "sentence_embedding"))
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": partial(apply, "tanh"),
    # A runtime's maximum may pass over NaN.
    "ReLU": lambda x: x * apply("exceeds", x, 0) + 0,
    "Sigmoid": sigmoid,
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + apply("erf", x / math.sqrt(2))) / 2,
}
EMBEDDING_OUTPUTS = ("last_hidden_state", "token_embeddings", "sentence_embedding")
#: What an export of CLIP's text side calls the vector that lies in the space of its images.
PROJECTED = "text_embeds"


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True

    def __call__(self, states: Floats, mask: Floats) -> Any:
        pooled = [apply("as_rows", _pool(mode, states, mask)) for mode in self.modes]
        return pooled[0] if len(pooled) == 1 else apply("joined", *pooled)


def _pool(mode: str, states: Floats, mask: Floats) -> Any:
    """Rows by 1 by features. Tokens are picked by arithmetic, which every device has."""

    def only(chosen: Floats, otherwise: float) -> Any:
        return apply("where", apply("with_last_axis", chosen), states, otherwise)

    if mode == "cls":
        # The first token that counts, or the very first if none does.
        return total(only(at_largest(mask * total(mask * 0 + 1) - _places(mask)), 0))
    if mode == "lasttoken":
        return total(only(at_largest(mask * _places(mask)) * mask, 0))
    if mode == "max":
        # A runtime's maximum may pass over NaN, which the sum keeps.
        return largest(only(mask, -math.inf)) + total(only(mask, 0)) * 0
    weights = apply("with_last_axis", mask * _places(mask) if mode == "weightedmean" else mask)
    count = apply("at_least", total(weights), 1e-9)
    return total(states * weights) / (apply("sqrt", count) if mode == "mean_sqrt_len_tokens" else count)


def _places(mask: Floats) -> Any:
    """Each token's place in its row, from 1."""
    return apply("running_total", mask * 0 + 1)


@dataclass(frozen=True)
class SentenceVectors:
    """The postprocessing of `embed`."""

    pooling: Pooling
    steps: Sequence[Callable[[Floats], Floats]]
    dimensions: int | None
    normalize: bool
    #: How many tokens at the start of a row are left out of the pooling.
    hidden_tokens: int = 0

    @cached_property
    def key(self) -> str:
        steps = [type(step).__name__ for step in self.steps]
        return key_of(self.pooling, steps, self.dimensions, self.normalize, self.hidden_tokens)

    def __call__(self, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
        # A graph that has its own pooling has the later steps in it too.
        name = next((name for name in (PROJECTED, *EMBEDDING_OUTPUTS[::-1]) if name in outputs), next(iter(outputs)))
        vectors = floats(outputs[name])
        if len(outputs[name].shape) == 3:
            mask = floats(feeds["attention_mask"]) if "attention_mask" in feeds else _all_tokens(vectors)
            if self.hidden_tokens:
                mask = mask * apply("exceeds", _places(mask), self.hidden_tokens)
            vectors = self.pooling(vectors, mask)
            for step in self.steps:
                vectors = step(vectors)
        if self.dimensions:
            vectors = apply("first", vectors, argument=self.dimensions)
        return {"embedding": normalise(vectors) if self.normalize else vectors}


def _all_tokens(states: Floats) -> Any:
    return apply("as_rows", total(apply("exceeds", states, math.inf), -1)) + 1


@dataclass(frozen=True, repr=False)
class Dense:
    weights: dict[str, Floats]
    activation: str
    residual: bool

    def __call__(self, vectors: Floats) -> Any:
        weights = self.weights
        result = ACTIVATIONS[self.activation](vectors @ weights["linear.weight"].T + weights.get("linear.bias", 0))
        if self.residual:
            result = result + (vectors @ weights["residual.weight"].T if "residual.weight" in weights else vectors)
        return result


@dataclass(frozen=True, repr=False)
class LayerNorm:
    weights: dict[str, Floats]

    def __call__(self, vectors: Floats) -> Any:
        weight, bias = self.weights["norm.weight"], self.weights["norm.bias"]
        centred = vectors - total(vectors) / len(weight)
        return centred / apply("sqrt", total(centred * centred) / len(weight) + 1e-5) * weight + bias


def default_pooling(config: Mapping[str, Any]) -> Pooling:
    """The pooling of a model with no modules.json: a causal language model's last token, or else the mean."""
    is_causal = architecture_of(config).endswith("ForCausalLM") and config.get("is_causal", True)
    return Pooling(("lasttoken",)) if is_causal else Pooling()


def read_modules(folder: Path) -> tuple[Pooling, list[Callable[[Floats], Floats]]]:
    """The pooling and the steps after it, as modules.json lists them."""
    listed = [module for module in read_json(folder / "modules.json") if _kind(module) != "Dropout"]
    for position, module in enumerate(listed):
        allowed = [["Transformer"], ["Pooling"], ["Dense", "LayerNorm", "Normalize"]][min(position, 2)]
        if _kind(module) not in allowed:
            raise lacking(folder / "modules.json", f"the module {module['type']} at position {position}")
    if len(listed) < 2:
        raise lacking(folder / "modules.json", "a model with no Pooling module")
    if (inner := folder / listed[0]["path"]) != folder and (folder / "model.safetensors").is_file():
        raise lacking(folder / "modules.json", f"a Transformer module with the path {inner.name}")
    return _pooling(folder / listed[1]["path"] / "config.json"), [_step(folder, module) for module in listed[2:]]


def _kind(module: Mapping[str, Any]) -> str:
    """The name of a class of sentence-transformers. A repository's own class of that name may do anything."""
    return str(module["type"]).rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else ""


def _pooling(file: Path) -> Pooling:
    check_keys(file, "", dict.fromkeys(POOLING_KEYS), config := read_json(file))
    modes = config.get("pooling_mode") or [mode for flag, mode in MODE_FLAGS.items() if config.get(flag)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
    if not set(modes) <= set(MODE_FLAGS.values()):
        raise lacking(file, f"the pooling mode {modes}")
    return Pooling(modes, config.get("include_prompt", True))


def _step(folder: Path, module: Mapping[str, Any]) -> Callable[[Floats], Floats]:
    home = folder / module["path"]
    config = read_json_if_present(file := home / "config.json")
    check_keys(file, "", STEP_KEYS, config, others=True)
    if _kind(module) == "Normalize":
        return normalise
    if _kind(module) == "LayerNorm":
        return LayerNorm(_weights(home))
    path = read_json(file).get("activation_function", "torch.nn.Tanh")
    if not path.startswith("torch.") or (activation := path.rpartition(".")[2]) not in ACTIVATIONS:
        raise lacking(file, f"the activation_function {path}")
    return Dense(_weights(home), activation, config.get("use_residual", False))


def _weights(home: Path) -> dict[str, Floats]:
    if (home / "model.safetensors").is_file():
        import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
        from safetensors.numpy import load_file

        return {name: value.astype(np.float32) for name, value in load_file(home / "model.safetensors").items()}
    if not (home / "pytorch_model.bin").is_file():
        raise RequestError(f"The weights of {home} are missing. Add its model.safetensors.")
    from pipeline.models.trust import load_pickle

    return {name: value.float().numpy() for name, value in load_pickle(home / "pytorch_model.bin", False).items()}
