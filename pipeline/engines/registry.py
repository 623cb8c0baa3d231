"""The bundled engines, in the order that `engine=auto` tries them."""

import pkgutil
from enum import StrEnum
from typing import Any

from pipeline.engines.base import Engine
from pipeline.errors import RequestError, suggest


class EngineType(StrEnum):
    ONNXRUNTIME = "onnxruntime"
    TORCH = "torch"
    OPENVINO = "openvino"
    TORCH_COMPILE = "torch_compile"
    XLA = "xla"
    ONNXRUNTIME_GENAI = "onnxruntime_genai"
    GGML = "ggml"
    MLX = "mlx"


_CLASSES = {
    EngineType.ONNXRUNTIME: "pipeline.engines.onnxruntime:OnnxRuntimeEngine",
    EngineType.TORCH: "pipeline.engines.torch:TorchEngine",
    EngineType.OPENVINO: "pipeline.engines.openvino:OpenVinoEngine",
    EngineType.TORCH_COMPILE: "pipeline.engines.torch_compile:TorchCompileEngine",
    EngineType.XLA: "pipeline.engines.xla:XlaEngine",
    EngineType.ONNXRUNTIME_GENAI: "pipeline.engines.genai:GenAiEngine",
    EngineType.GGML: "pipeline.engines.ggml:GgmlEngine",
    EngineType.MLX: "pipeline.engines.mlx:MlxEngine",
}
_FOR_TEXT = (EngineType.ONNXRUNTIME_GENAI, EngineType.GGML, EngineType.TORCH, EngineType.MLX)


def bundled_engines(**settings: Any) -> list[Engine]:
    return [pkgutil.resolve_name(path)(**settings) for path in _CLASSES.values()]


def in_order_for_text(engines: list[Engine], on_metal: bool) -> list[Engine]:
    order: list[str] = [EngineType.MLX, *_FOR_TEXT] if on_metal else [*_FOR_TEXT]
    return sorted(engines, key=lambda engine: order.index(engine.name) if engine.name in order else len(order))


def engines_for(engine: Engine | str | list[Engine] | None) -> list[Engine]:
    """The candidates that a name or an object stands for; None and "auto" stand for all."""
    if isinstance(engine, Engine):
        return [engine]
    if isinstance(engine, list):
        return engine
    if engine in (None, "auto"):
        return bundled_engines()
    if engine not in _CLASSES:
        raise RequestError(f"Unknown engine '{engine}'. {suggest(str(engine), EngineType)}")
    return [pkgutil.resolve_name(_CLASSES[EngineType(engine)])()]
