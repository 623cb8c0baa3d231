"""Load, build and run a model from YAML. Names are imported on first use, so start-up stays quick."""

import importlib
from typing import TYPE_CHECKING, Any

from pipeline.telemetry import turn_off_telemetry

turn_off_telemetry()

if TYPE_CHECKING:
    from pipeline.api import run as run
    from pipeline.api import sweep as sweep
    from pipeline.build.builder import GraphBuilder as GraphBuilder
    from pipeline.build.graph import Graph as Graph
    from pipeline.data.rows import Rows as Rows
    from pipeline.devices.device import Device as Device
    from pipeline.devices.device import DeviceId as DeviceId
    from pipeline.devices.device import DeviceType as DeviceType
    from pipeline.engines.base import DeviceFacts as DeviceFacts
    from pipeline.engines.base import Engine as Engine
    from pipeline.engines.base import OperatorTime as OperatorTime
    from pipeline.engines.base import Session as Session
    from pipeline.engines.base import Target as Target
    from pipeline.engines.base import TextEngine as TextEngine
    from pipeline.engines.decoder import Decoder as Decoder
    from pipeline.engines.decoder import Request as Request
    from pipeline.engines.placement import Placement as Placement
    from pipeline.engines.providers import CoreMLExecutionProvider as CoreMLExecutionProvider
    from pipeline.engines.providers import CPUExecutionProvider as CPUExecutionProvider
    from pipeline.engines.providers import CUDAExecutionProvider as CUDAExecutionProvider
    from pipeline.engines.providers import ExecutionProviderDispatch as ExecutionProviderDispatch
    from pipeline.engines.providers import TensorrtExecutionProvider as TensorrtExecutionProvider
    from pipeline.engines.providers import WebGpuExecutionProvider as WebGpuExecutionProvider
    from pipeline.engines.registry import EngineType as EngineType
    from pipeline.errors import PipelineError as PipelineError
    from pipeline.errors import RequestError as RequestError
    from pipeline.errors import RunError as RunError
    from pipeline.generation.reply import Token as Token
    from pipeline.jobs.base import Job as Job
    from pipeline.models.model import Format as Format
    from pipeline.models.model import Model as Model
    from pipeline.models.model import TensorSpec as TensorSpec
    from pipeline.models.reader import read_model as read_model
    from pipeline.runs.context import RunContext as RunContext
    from pipeline.runs.record import RunRecord as RunRecord
    from pipeline.sources.base import Source as Source
    from pipeline.tasks.base import Encoded as Encoded
    from pipeline.tasks.base import RowError as RowError
    from pipeline.tasks.base import Task as Task

_EXPORTS = {
    "api": ["run", "sweep"],
    "build.builder": ["GraphBuilder"],
    "build.graph": ["Graph"],
    "devices.device": ["Device", "DeviceId", "DeviceType"],
    "engines.base": ["DeviceFacts", "Engine", "OperatorTime", "Session", "Target", "TextEngine"],
    "engines.decoder": ["Decoder", "Request"],
    "generation.reply": ["Token"],
    "engines.providers": [
        "CPUExecutionProvider",
        "CUDAExecutionProvider",
        "CoreMLExecutionProvider",
        "TensorrtExecutionProvider",
        "WebGpuExecutionProvider",
        "ExecutionProviderDispatch",
    ],
    "engines.placement": ["Placement"],
    "engines.registry": ["EngineType"],
    "errors": ["PipelineError", "RequestError", "RunError"],
    "jobs.base": ["Job"],
    "models.model": ["Format", "Model", "TensorSpec"],
    "models.reader": ["read_model"],
    "runs.context": ["RunContext"],
    "runs.record": ["RunRecord"],
    "sources.base": ["Source"],
    "tasks.base": ["Encoded", "RowError", "Task"],
    "data.rows": ["Rows"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pipeline.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
