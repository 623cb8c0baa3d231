"""What a transformers folder says of itself as a language model."""

from pathlib import Path

from pipeline.errors import UnsupportedError
from pipeline.files import read_json_if_present
from pipeline.models.layout import TOKENIZER_FILES
from pipeline.models.model import Format, Model


def is_language_model(model: Model) -> bool:
    if model.format is Format.GGUF:
        return True
    if model.format is not Format.TRANSFORMERS or model.headless or not model.assets:
        return False
    architecture = (read_json_if_present(model.path / "config.json").get("architectures") or [""])[0]
    has_tokenizer = any((model.assets / name).is_file() for name in TOKENIZER_FILES)
    return has_tokenizer and architecture.endswith(("ForCausalLM", "LMHeadModel"))


def require_language_model(model: Model) -> None:
    if not is_language_model(model):
        raise UnsupportedError(
            f"{model.name} cannot generate text. That takes a GGUF file, or the transformers folder of a "
            "decoder-only language model with its tokenizer."
        )


def sliding_window(model: Model) -> int | None:
    """How far back some of its layers look, if not to the start."""
    config = read_json_if_present(model.path / "config.json") if model.format is Format.TRANSFORMERS else {}
    is_used = config.get("use_sliding_window", True) and "sliding_attention" in (
        config.get("layer_types") or ["sliding_attention"]
    )
    window = config.get("sliding_window")
    return window if is_used and isinstance(window, int) and window > 0 else None


def end_ids(folder: Path) -> list[int]:
    """The tokens at which transformers' `generate` stops."""
    for name in ("generation_config.json", "config.json"):
        if (found := read_json_if_present(folder / name).get("eos_token_id")) is not None:
            return found if isinstance(found, list) else [found]
    return []
