"""The steps after the transformer, as a model's sentence-transformers files declare them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import RequestError
from pipeline.files import read_json, read_json_if_present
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
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: sigmoid(x),
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}


def sigmoid(values: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -values))


def normalise(vectors: Floats) -> Any:
    return vectors / np.maximum(np.sqrt(np.add.reduce(vectors * vectors, -1, keepdims=True)), 1e-12)


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True

    def __call__(self, states: Floats, mask: Floats) -> Floats:
        pooled: list[Floats] = [_pool(mode, states, mask) for mode in self.modes]
        return pooled[0] if len(pooled) == 1 else np.concatenate(pooled, axis=1)


def _pool(mode: str, states: Floats, mask: Floats) -> Any:
    rows = range(len(states))
    if mode == "cls":
        return states[rows, mask.argmax(axis=1)]
    if mode == "lasttoken":
        last = mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
        return states[rows, last] * mask[rows, last, None]
    if mode == "max":
        return np.where(mask[..., None] > 0, states, -np.inf).max(axis=1)
    weights = mask * np.arange(1, mask.shape[1] + 1, dtype=np.float32) if mode == "weightedmean" else mask
    total = np.maximum(np.add.reduce(weights, 1, keepdims=True), 1e-9)
    return np.einsum("rt,rtd->rd", weights, states) / (np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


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
        scaled = (vectors - vectors.mean(axis=1, keepdims=True)) / np.sqrt(vectors.var(axis=1, keepdims=True) + 1e-5)
        return scaled * self.weights["norm.weight"] + self.weights["norm.bias"]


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
