"""From a transformers folder to a CTranslate2 folder, by CTranslate2's own converter."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.engines.base import Target
from pipeline.engines.converters import converted, finite_module, require_settings
from pipeline.engines.ctranslate2.runtime import compute_types
from pipeline.errors import ConversionError, brief
from pipeline.files import read_json, write_json
from pipeline.models.language import any_tokenizer
from pipeline.models.model import Format, Model
from pipeline.models.seq2seq import require_family
from pipeline.speech.whisper import Whisper

#: The encoder-decoder types. The converter reads keys of their configs that transformers neither has nor obeys.
SEQ2SEQ_LAYOUTS: dict[str, dict[str, bool]] = {
    "t5": {},
    "mt5": {"scale_decoder_outputs": False},
    "bart": {"normalize_before": False, "normalize_embedding": True},
    "mbart": {"normalize_before": True, "normalize_embedding": True},
    "pegasus": {"normalize_before": True, "normalize_embedding": False},
}


def to_ctranslate2(
    model: Model, target: Target, amend: Callable[[Path], None], prepare: Callable[[Any], None] | None = None
) -> tuple[Model, bool]:
    """The cached conversion, and whether it was a hit.

    `amend` edits the new folder, and `prepare` the loaded module. Both follow from the model's files alone.
    """
    compute_type = compute_types(target.device)[target.precision]

    def write(to: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        converter = TransformersConverter(str(model.path))
        module, tokenizer = finite_module(model), any_tokenizer(model)
        if prepare:
            prepare(module)
        # Our loaders obey model.trust, and read the weights at fp32 whatever the config says.
        converter.load_model = lambda *_, **__: module
        converter.load_tokenizer = lambda *_, **__: tokenizer
        try:
            converter.convert(str(to), quantization=compute_type)
        except (KeyError, ValueError, NotImplementedError) as error:
            raise ConversionError(
                f"CTranslate2 cannot convert {model.name}: {brief(error)}. Use engine=torch."
            ) from error
        amend(to)

    return converted(model, Format.CTRANSLATE2, target.precision, [version("ctranslate2"), compute_type], write)


def to_translator(model: Model, start_id: int, target: Target) -> tuple[Model, bool]:
    """An encoder-decoder model whose tokens are named by their ids, since a tokenizer's names can repeat."""
    config = require_family("ctranslate2", model, tuple(SEQ2SEQ_LAYOUTS))
    built_in = {"layer_norm_epsilon": 1e-6, "decoder_attention_heads": config.get("encoder_attention_heads")}
    require_settings("ctranslate2", model, built_in)

    def amend(folder: Path) -> None:
        for file in folder.glob("*vocabulary.json"):
            write_json(file, list(map(str, range(len(read_json(file))))))
        # With its own names for the first and the last token, it would not run a source that has no others.
        tokens = {"decoder_start_token": str(start_id), "unk_token": "0", "bos_token": "none", "eos_token": "none"}
        write_json(folder / "config.json", read_json(folder / "config.json") | tokens)

    def prepare(module: Any) -> None:
        from pipeline.engines.smoothing import smooth

        if target.precision == "int8":
            smooth(module, model)
        vars(module.config).update(SEQ2SEQ_LAYOUTS[config["model_type"]], decoder_start_token_id=start_id)

    return to_ctranslate2(model, target, amend, prepare)


def amend_whisper(whisper: Whisper, folder: Path) -> None:
    """Put our reading of the model where CTranslate2 looks for it. Its converter misreads older and retrained ones."""
    config = {"lang_ids": sorted(whisper.languages.values()), "suppress_ids_begin": list(whisper.suppressed_first)}
    write_json(folder / "config.json", read_json(folder / "config.json") | config)
    if whisper.languages:
        # It detects languages only if a token is empty, as this one is in OpenAI's multilingual vocabulary.
        tokens = read_json(folder / "vocabulary.json")
        tokens[whisper.end - 1] = ""
        write_json(folder / "vocabulary.json", tokens)
