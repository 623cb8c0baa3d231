"""What a transformers folder says of itself as a language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import RequestError, UnsupportedError, brief
from pipeline.files import read_json_if_present
from pipeline.models.model import Format, Model
from pipeline.models.side_files import TOKENIZER_FILES


def config_of(model: Model) -> dict[str, Any]:
    return dict(read_json_if_present(model.assets / "config.json")) if model.assets else {}


def architecture_of(config: Mapping[str, Any]) -> str:
    """The class that a transformers config names; empty if there is none."""
    return str((config.get("architectures") or [""])[0])


def labels_of(config: Mapping[str, Any]) -> list[str]:
    """The classes' names, in order. transformers leaves them out of the file when they are its default two."""
    labels = config.get("id2label") or {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    return [str(labels[index]) for index in sorted(labels, key=int)]


def architecture_in(folder: Path | None) -> str:
    return architecture_of(read_json_if_present(folder / "config.json")) if folder else ""


def has_tokenizer(model: Model) -> bool:
    return model.assets is not None and any((model.assets / name).is_file() for name in TOKENIZER_FILES)


def is_language_model(model: Model) -> bool:
    if model.format is Format.GGUF:
        return True
    if model.format is not Format.TRANSFORMERS or model.headless:
        return False
    return has_tokenizer(model) and architecture_in(model.path).endswith(("ForCausalLM", "LMHeadModel"))


def require_language_model(model: Model) -> None:
    if not is_language_model(model):
        raise UnsupportedError(
            f"{model.name} cannot generate text. That takes a GGUF file, or the transformers folder of a "
            "decoder-only or encoder-decoder language model with its tokenizer."
        )


def sliding_window(model: Model) -> int | None:
    """The model's `sliding_window`: how far back some of its layers look, if not to the start."""
    config = read_json_if_present(model.path / "config.json") if model.format is Format.TRANSFORMERS else {}
    layers = config.get("layer_types") or ["sliding_attention"]
    is_used = config.get("use_sliding_window", True) and "sliding_attention" in layers
    window = config.get("sliding_window")
    return window if is_used and isinstance(window, int) and window > 0 else None


def end_ids(folder: Path) -> list[int]:
    """The tokens at which transformers' `generate` stops."""
    for name in ("generation_config.json", "config.json"):
        if (found := read_json_if_present(folder / name).get("eos_token_id")) is not None:
            return found if isinstance(found, list) else [found]
    return []


def runs_own_code(folder: Path) -> bool:
    """Whether the model is a class in its `auto_map`. Many keep that key after transformers has taken the class in."""
    config = read_json_if_present(folder / "config.json")
    if not any(auto.startswith("AutoModel") for auto in config.get("auto_map", {})):
        return False
    import transformers

    has_class = hasattr(transformers, architecture_in(folder) or "AutoModel")
    return not (has_class and config.get("model_type") in transformers.CONFIG_MAPPING)


def auto_tokenizer(model: Model, **settings: Any) -> Any:
    """The tokenizer as transformers builds it. Callers cache what they need of it, since the import is slow."""
    tokenizer = any_tokenizer(model, **settings)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedError(f"{type(tokenizer).__name__} has no `tokenizers` form. Use task=tensors.")
    return tokenizer


def any_tokenizer(model: Model, **settings: Any) -> Any:
    """The same, or one that is written in Python."""
    import transformers

    assert model.assets is not None
    has_code = "auto_map" in read_json_if_present(model.assets / "tokenizer_config.json")
    trust = model.trust and (has_code or runs_own_code(model.assets))
    try:
        return transformers.AutoTokenizer.from_pretrained(model.assets, trust_remote_code=trust, **settings)
    except Exception as error:
        raise RequestError(f"Cannot load the tokenizer in {model.assets}: {brief(error)}. Restore it.") from error
