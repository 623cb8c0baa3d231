"""Our own values as JSON, and back. A file can name only the classes listed here, and only files in its folder."""

import base64
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from math import isfinite
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from pipeline.errors import UnsupportedError

#: The key that says what a JSON object stands for. These names, and those of the fields, are a stored format.
KIND = "$"
MODULES = {
    "build.build": ("Build",),
    "build.decoder.graph": ("DecoderBuild",),
    "build.decoder.seq2seq": ("Seq2SeqBuild",),
    "build.parity": ("Parity", "Quality"),
    "build.speech.graph": ("SpeechBuild",),
    "build.speech.parity": ("TranscriptParity",),
    "build.voice.graph": ("VoiceBuild",),
    "config.schema": ("DataConfig", "ParityConfig"),
    "devices.device": ("Device", "DeviceType"),
    "engines.base": ("DeviceFacts", "Target"),
    "engines.choice": ("DeviceChoice",),
    "engines.onnxruntime.providers": ("ExecutionProviderDispatch",),
    "engines.placement": ("Placement",),
    "generation.gguf_vocabulary": ("GgufVocabulary",),
    "generation.seq2seq": ("Seq2SeqSettings",),
    "generation.vocabulary": ("PythonVocabulary", "TransformersVocabulary"),
    "models.formula": ("Formula", "Operation"),
    "models.processing": ("PixelScaling", "Processing"),
    "models.model": ("Factory", "Format", "Model", "Part", "TensorSpec"),
    "speech.ctc": ("Ctc",),
    "speech.voice": ("Voice",),
    "speech.whisper": ("Whisper",),
    "tasks.pixels": ("ByTransformers", "ResizeAndCrop", "ResizeToPatches", "ResizeWithin", "TimmCrop"),
    "tasks.tokenizer": ("TokenizerFacts",),
}
CLASSES = {name: f"pipeline.{module}:{name}" for module, names in MODULES.items() for name in names}
#: Fields that are never stored, and so take these values: no file may ask for code to be trusted, or name a module.
UNSTORED: dict[str, dict[str, Any]] = {
    "Model": {"trust": False, "frozen": None},
    "Factory": {"path": "pipeline.models.tiny.encoder.TinyEncoder"},
    **{name: {"engine": None, "processed": None} for name in CLASSES if name.endswith("Build")},
}


def to_json(value: Any, place: Callable[[Path], str]) -> Any:
    """`place` gives a path's name in the folder."""

    def plain(value: Any) -> Any:
        name = type(value).__name__
        if isinstance(value, Enum) or is_dataclass(value):
            if CLASSES.get(name) != f"{type(value).__module__}:{name}":
                raise _foreign(name)
            if isinstance(value, Enum):
                return {KIND: name, "value": value.value}
            own = (field.name for field in fields(value) if field.name not in UNSTORED.get(name, ()))
            return {KIND: name, **{field: plain(getattr(value, field)) for field in own}}
        if isinstance(value, Path):
            return {KIND: "path", "value": place(value)}
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "OU":
                return {KIND: "texts", "value": value.astype(str).tolist()}
            floats = base64.b64encode(value.astype("<f4").tobytes()).decode()
            return {KIND: "floats", "shape": list(value.shape), "value": floats}
        if isinstance(value, Mapping):
            if KIND in value or not all(isinstance(key, str) for key in value):
                return {KIND: "pairs", "value": [[plain(key), plain(each)] for key, each in value.items()]}
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list) and value and all(isinstance(each, bytes) for each in value):
            return {KIND: "bytes", "value": [each.decode("latin-1") for each in value]}
        if isinstance(value, list | tuple):
            items = list(map(plain, value))
            return items if isinstance(value, list) else {KIND: "tuple", "value": items}
        if isinstance(value, float) and not isfinite(value):
            return {KIND: "float", "value": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        raise _foreign(name)

    return plain(value)


def _foreign(name: str) -> UnsupportedError:
    return UnsupportedError(f"The build holds a {name}, which an export cannot store. Export a run without it.")


def object_hook(folder: Path) -> Callable[[dict[str, Any]], Any]:
    """For `json.loads`. It raises `ValueError`, `TypeError` or `KeyError` on what `to_json` never writes."""
    readers: dict[str, Callable[..., Any]] = {
        "path": lambda value: inside(folder, value),
        "texts": lambda value: np.array(value, str),
        "floats": lambda shape, value: np.frombuffer(base64.b64decode(value), "<f4").reshape(shape).copy(),
        "pairs": lambda value: dict(value),
        "bytes": lambda value: [each.encode("latin-1") for each in value],
        "tuple": lambda value: tuple(value),
        "float": lambda value: float(value),
    }

    def made(stored: dict[str, Any]) -> Any:
        if (name := stored.pop(KIND, None)) is None:
            return stored
        if name not in readers and name not in CLASSES:
            raise ValueError(f"it names the unknown kind '{name}'")
        make = readers.get(name) or pkgutil.resolve_name(CLASSES[name])
        return make(**{**stored, **UNSTORED.get(name, {})})

    return made


def inside(folder: Path, name: str) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError(f"it names a file outside its folder ({name})")
    return folder / name
