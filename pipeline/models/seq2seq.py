"""What a transformers folder says of itself as an encoder-decoder model of text."""

from collections.abc import Mapping
from typing import Any

from pipeline.errors import UnsupportedError
from pipeline.files import read_json
from pipeline.models.language import architecture_of, has_tokenizer
from pipeline.models.model import Format, Model
from pipeline.models.reader import position_limit

HEADS = ("ForConditionalGeneration", "MTModel", "EncoderDecoderModel")
#: Keys of a config whose encoder takes sound or pictures.
NOT_TEXT = ("num_mel_bins", "input_feat_per_channel", "audio_config", "audio_encoder", "vision_config")
#: Their attention knows only distances, so the `n_positions` in their configs limits nothing.
RELATIVE_POSITIONS = ("t5", "mt5", "umt5", "longt5", "switch_transformers")


def names_seq2seq(config: Mapping[str, Any]) -> bool:
    """Whether this config.json is of a model that reads one text and writes another."""
    architecture = architecture_of(config)
    has_both = config.get("is_encoder_decoder", "decoder_layers" in config or "num_decoder_layers" in config)
    is_text = config.keys().isdisjoint(NOT_TEXT) and not architecture.startswith(("Vision", "Speech"))
    return bool(has_both) and is_text and architecture.endswith(HEADS)


def is_seq2seq(model: Model) -> bool:
    if model.format is not Format.TRANSFORMERS or model.headless or not has_tokenizer(model):
        return False
    return names_seq2seq(read_json(model.path / "config.json")) and model.inputs[0].name == "input_ids"


def positions_of(model: Model, side: str) -> int | None:
    """How many tokens the "encoder" or the "decoder" has positions for; None if it takes any number."""
    config = read_json(model.path / "config.json")
    if config.get("model_type") in RELATIVE_POSITIONS:
        return None
    return config.get(f"max_{side}_position_embeddings") or position_limit(config.get(side) or config)


def require_family(engine: str, model: Model, families: tuple[str, ...]) -> dict[str, Any]:
    """The model's config.json, if its type is among these and its class is transformers' own."""
    config: dict[str, Any] = read_json(model.path / "config.json")
    if config.get("model_type") not in families or "auto_map" in config:
        raise UnsupportedError(
            f"{engine} generates with the encoder-decoder types {', '.join(families)}, and {model.name} is "
            f"{'its own code' if 'auto_map' in config else config.get('model_type')}. Use engine=torch."
        )
    return config
