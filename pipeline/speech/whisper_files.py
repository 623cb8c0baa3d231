"""Read a `Whisper` from a transformers folder or a whisper.cpp file."""

from importlib.metadata import version
from typing import Any

import numpy as np

from pipeline.cache.store import cached_fact, key_of
from pipeline.errors import RequestError, UnsupportedError, brief
from pipeline.files import read_json_if_present
from pipeline.generation.model_settings import SAMPLING, read_settings, switched_on
from pipeline.models.language import architecture_in, auto_tokenizer
from pipeline.models.model import Format, Model
from pipeline.speech.whisper import FRAMES_PER_POSITION, HOP, OWN_SETTINGS, RATE, Whisper

READING_VERSION = 1
#: Models with at least this many tokens have language tokens in their prompts, unless their settings say otherwise.
MULTILINGUAL_TOKENS = 51_865
#: The only values that the spectrogram is made with.
SPECTROGRAM = {"sampling_rate": RATE, "hop_length": HOP, "n_fft": 400, "padding_value": 0, "dither": 0}
SPECIAL = {"start": "startoftranscript", "end": "endoftext", "transcribe": "transcribe", "translate": "translate"}


def is_whisper(model: Model) -> bool:
    is_folder = model.format is Format.TRANSFORMERS and not model.headless
    return model.format is Format.WHISPER or (
        is_folder and architecture_in(model.path) == "WhisperForConditionalGeneration"
    )


def require_whisper(model: Model) -> None:
    if not is_whisper(model):
        raise UnsupportedError(
            f"{model.name} is no Whisper model. That takes the transformers folder of a "
            "WhisperForConditionalGeneration, or a ggml file of whisper.cpp."
        )


def whisper_of(model: Model) -> Whisper:
    return model.finding("whisper", lambda: _whisper_of(model))


def _whisper_of(model: Model) -> Whisper:
    if model.format is Format.WHISPER:
        from pipeline.speech.ggml_file import whisper_in_file

        return whisper_in_file(model)
    facts = cached_fact(key_of("whisper", READING_VERSION, model.sha256, version("transformers")), lambda: _read(model))
    pieces = [piece.encode("latin-1") for piece in facts.pop("pieces")]
    return Whisper(np.array(facts.pop("mel_filters"), np.float32), pieces=pieces, **facts)


def _read(model: Model) -> dict[str, Any]:
    """As transformers reads the folder. Its forced_decoder_ids are left out: the task's options make the prompt."""
    from transformers import WhisperConfig
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    config, ids = WhisperConfig.from_pretrained(model.path), auto_tokenizer(model).get_vocab()
    stated, own = read_settings(model.path), read_json_if_present(model.path / "generation_config.json")
    if missing := [name for name in (*SPECIAL.values(), "notimestamps") if f"<|{name}|>" not in ids]:
        raise RequestError(f"The tokenizer of {model.name} lacks <|{missing[0]}|>. Add Whisper's tokenizer files.")
    special = {key: ids[f"<|{name}|>"] for key, name in SPECIAL.items()}
    byte_of = {character: chr(byte) for byte, character in bytes_to_unicode().items()}
    tokens = {number: token for token, number in ids.items()}
    if added := [token for number, token in tokens.items() if number > special["end"] and not token.startswith("<|")]:
        raise UnsupportedError(
            f"The tokenizer of {model.name} has added tokens, such as {added[0]}, which cannot be used."
        )
    is_multilingual = own.get("is_multilingual", config.vocab_size >= MULTILINGUAL_TOKENS)
    known = {code: ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in ids}
    listed = {token.strip("<|>"): number for token, number in (own.get("lang_to_id") or {}).items()}
    obeyed = ("suppress_tokens", "begin_suppress_tokens", *SAMPLING)
    settings = switched_on({key: value for key, value in stated.items() if key not in obeyed})
    settings |= {key: own[key] for key in OWN_SETTINGS if own.get(key) is not None}
    if "language" in settings:
        named = str(settings["language"]).lower().strip("<|>")
        settings["language"] = TO_LANGUAGE_CODE.get(named, named)
    frames = config.max_source_positions * FRAMES_PER_POSITION
    return {
        **special,
        "mel_filters": _mel_filters(model, config.num_mel_bins, frames),
        "frames": frames,
        "positions": config.max_target_positions,
        "pieces": ["".join(byte_of.get(c, "") for c in tokens.get(number, "")) for number in range(special["end"])],
        "no_speech": ids["<|notimestamps|>"] - 1,
        "no_timestamps": ids["<|notimestamps|>"],
        "languages": (listed or known) if is_multilingual else {},
        "suppressed": [token for token in stated.get("suppress_tokens", ()) if 0 <= token < config.vocab_size],
        "suppressed_first": [t for t in stated.get("begin_suppress_tokens", ()) if 0 <= t < config.vocab_size],
        "latest_first_timestamp": own.get("max_initial_timestamp_index"),
        "settings": settings,
    }


def _mel_filters(model: Model, bins: int, frames: int) -> list[list[float]]:
    from transformers import WhisperFeatureExtractor

    try:
        extractor = WhisperFeatureExtractor.from_pretrained(model.assets)
    except (OSError, TypeError, ValueError) as error:
        raise RequestError(
            f"Cannot read the audio settings of {model.name}: {brief(error)}. Add its preprocessor_config.json."
        ) from error
    expected = SPECTROGRAM | {"feature_size": bins, "nb_max_frames": frames, "padding_side": "right"}
    for key, value in (expected | {"do_normalize": False}).items():
        if (found := getattr(extractor, key, value)) != value:
            raise UnsupportedError(
                f"The audio settings of {model.name} have {key}={found}, and only {value} can be used."
            )
    filters: list[list[float]] = extractor.mel_filters.T.tolist()
    return filters
