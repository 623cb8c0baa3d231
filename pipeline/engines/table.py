"""The table of bundled engines. Each one's class is the `_target_` of its YAML file."""

from __future__ import annotations

import pkgutil
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

from pipeline.config.bundled import bundled_target
from pipeline.errors import RequestError, suggest

if TYPE_CHECKING:
    from pipeline.engines.base import Engine


class EngineType(StrEnum):
    """The engines, in the order that `engine=auto` tries them: a name, then packages whose versions a run records."""

    ONNXRUNTIME = "onnxruntime", "onnxruntime", "onnxruntime-gpu", "onnxruntime-ep-webgpu"
    TORCH = "torch"
    OPENVINO = "openvino", "openvino"
    TORCH_COMPILE = "torch_compile"
    XLA = "xla", "jax", "libtpu", "torchax"
    ONNXRUNTIME_GENAI = "onnxruntime_genai", "onnxruntime-genai", "onnxruntime-genai-cuda"
    GGML = "ggml", "llama-cpp-python"
    MLX = "mlx", "mlx", "mlx-lm"
    CTRANSLATE2 = "ctranslate2", "ctranslate2"
    WHISPER = "whisper", "pywhispercpp"
    PIPER = "piper", "piper-tts"

    packages: tuple[str, ...]

    def __new__(cls, name: str, *packages: str) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.packages = name, packages
        return member


def bundled_engines(**settings: Any) -> list[Engine]:
    return [pkgutil.resolve_name(bundled_target("engine", name))(**settings) for name in EngineType]


def engines_for(engine: Engine | str | list[Engine] | None) -> list[Engine]:
    """The candidates that a name or an object stands for; None and "auto" stand for all."""
    if engine is None or engine == "auto":
        return bundled_engines()
    if not isinstance(engine, str):
        return engine if isinstance(engine, list) else [engine]
    if engine == "endpoint":
        raise RequestError("endpoint is a server, and builds no graph here. Use it in a run, or with Predictor.open.")
    if engine not in list(EngineType):
        raise RequestError(f"Unknown engine '{engine}'. {suggest(engine, EngineType)}")
    return [pkgutil.resolve_name(bundled_target("engine", engine))()]
