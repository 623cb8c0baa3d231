"""ONNX Runtime."""

import logging
import os
from collections import Counter
from typing import Any

from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType
from pipeline.devices.nvidia import no_cuda_because, nvidia_gpu_name
from pipeline.engines.base import Engine, Session, Target
from pipeline.engines.providers import (
    CPUExecutionProvider,
    CUDAExecutionProvider,
    ExecutionProviderDispatch,
    to_dispatch,
)
from pipeline.errors import RequestError, RunError, UnavailableError, brief, suggest
from pipeline.models.model import Arrays, Format, Model
from pipeline.models.onnx_file import describe_onnx

log = logging.getLogger(__name__)

CPU = CPUExecutionProvider().build()
HEAVY_OPERATORS = ("MatMul", "Gemm", "Conv", "Attention", "Einsum")
NAMED_OPTIONS = {
    "graph_optimization_level": (
        "GraphOptimizationLevel",
        {
            "none": "ORT_DISABLE_ALL",
            "basic": "ORT_ENABLE_BASIC",
            "extended": "ORT_ENABLE_EXTENDED",
            "all": "ORT_ENABLE_ALL",
        },
    ),
    "execution_mode": ("ExecutionMode", {"sequential": "ORT_SEQUENTIAL", "parallel": "ORT_PARALLEL"}),
}
TYPED_OPTIONS = {
    "inter_op_num_threads": int,
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "use_deterministic_compute": bool,
    "config_entries": dict,
}


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"
    package = "onnxruntime"
    formats = (Format.ONNX,)
    devices = (DeviceType.CPU, DeviceType.CUDA)
    option_names = (*NAMED_OPTIONS, *TYPED_OPTIONS)
    takes_providers = True

    def version(self) -> str:
        # The GPU wheel has another distribution name, so ask the module.
        return str(_runtime().__version__)

    def check_options(self) -> None:
        super().check_options()
        for key, value in self.options.items():
            if key in NAMED_OPTIONS and value not in tuple(names := NAMED_OPTIONS[key][1]):
                raise RequestError(f"engine.options.{key} cannot be '{value}'. {suggest(str(value), names)}")
            if key in TYPED_OPTIONS and not isinstance(value, TYPED_OPTIONS[key]):
                raise RequestError(f"engine.options.{key} takes a {TYPED_OPTIONS[key].__name__}, not {value!r}.")

    def provider_device(self) -> Device | None:
        providers = [to_dispatch(provider) for provider in self.providers]
        return providers[0].device if providers else None

    def probe(self, device: Device) -> str:
        if device.type is DeviceType.CPU:
            return cpu_name()
        if "CUDAExecutionProvider" not in _runtime().get_available_providers():
            fix = "pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
            raise UnavailableError(no_cuda_because("This onnxruntime build has no CUDA provider", f"Run `{fix}`"))
        try:
            self._start(_one_node_model(), Target(device, "fp32", threads=1))
        except Exception as error:
            cause = f"onnxruntime cannot open {device}: {brief(error)}"
            raise UnavailableError(no_cuda_because(cause, "Check device.index and the CUDA libraries")) from error
        return nvidia_gpu_name(device.index)

    def open(self, model: Model, target: Target) -> Session:
        try:
            runtime = self._start(os.fspath(model.path), target)
        except RunError:
            raise
        except Exception as error:
            raise RequestError(
                f"onnxruntime cannot open {model.path}: {brief(error)}. Export it again, or upgrade onnxruntime."
            ) from error
        session = OnnxRuntimeSession(runtime, model)
        if target.device.type is not DeviceType.CPU:
            self._check_placement(session, target.device)
        return session

    def open_streams(self, model: Model, target: Target, count: int) -> list[Session]:
        # With one thread a session has no pool: each caller does its own work, on shared weights.
        return [self.open(model, target)] * count if target.threads == 1 else super().open_streams(model, target, count)

    def best_streams(self, target: Target) -> int:
        return target.threads if target.device.type is DeviceType.CPU else 1

    def _start(self, model: str | bytes, target: Target) -> Any:
        ort = _runtime()
        providers = self._providers(target.device)
        if target.device.type is DeviceType.CUDA:
            ort.preload_dlls()
        runtime = ort.InferenceSession(
            model,
            self._session_options(target),
            providers=[(provider.name, dict(provider.options)) for provider in providers],
            # Left on, a failure on the GPU moves the session to the CPU with only a log line.
            enable_fallback=False,
        )
        runtime.disable_fallback()
        if dropped := [provider.name for provider in providers if provider.name not in runtime.get_providers()]:
            raise RunError(f"onnxruntime could not start {', '.join(dropped)}. The run's log has its reason.")
        return runtime

    def _providers(self, device: Device) -> list[ExecutionProviderDispatch]:
        if self.providers:
            return [to_dispatch(provider) for provider in self.providers]
        return [CUDAExecutionProvider(device.index).build(), CPU] if device.type is DeviceType.CUDA else [CPU]

    def _session_options(self, target: Target) -> Any:
        ort = _runtime()
        options = ort.SessionOptions()
        options.intra_op_num_threads = target.threads
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for key, value in self.options.items():
            if key == "config_entries":
                for entry, setting in value.items():
                    options.add_session_config_entry(entry, str(int(setting) if setting in (True, False) else setting))
            elif key in NAMED_OPTIONS:
                enum, members = NAMED_OPTIONS[key]
                setattr(options, key, getattr(getattr(ort, enum), members[value]))
            else:
                setattr(options, key, value)
        return options

    def _check_placement(self, session: "OnnxRuntimeSession", device: Device) -> None:
        """Shape arithmetic belongs on the CPU; the heavy work does not."""
        if set(session.placement) <= {CPU.name}:
            raise RunError(f"onnxruntime placed no operator of this model on {device}. Use device=cpu.")
        heavy = sorted(kind for kind in session.cpu_operators if any(word in kind for word in HEAVY_OPERATORS))
        if heavy:
            message = f"{', '.join(heavy)} run on the CPU, not on {device}. Try another precision or engine."
            if self.strict:
                raise RunError(message)
            log.warning(message)


class OnnxRuntimeSession(Session):
    def __init__(self, runtime: Any, model: Model) -> None:
        self._runtime = runtime
        self.outputs = describe_onnx(model.path).outputs
        self._names = [output.name for output in self.outputs]
        self.threads = runtime.get_session_options().intra_op_num_threads
        nodes = [
            (subgraph.ep_name, node.op_type)
            for subgraph in runtime.get_provider_graph_assignment_info()
            for node in subgraph.get_nodes()
        ]
        self.placement = dict(Counter(provider for provider, _ in nodes))
        self.cpu_operators = {kind for provider, kind in nodes if provider == CPU.name}

    def run(self, feeds: Arrays) -> Arrays:
        return dict(zip(self._names, self._runtime.run(self._names, feeds), strict=True))

    def close(self) -> None:
        self._runtime = None


def _runtime() -> Any:
    import onnxruntime

    # The variable comes too late when the user imported onnxruntime before us.
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def _one_node_model() -> bytes:
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["": 17]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'
    return bytes(onnx.parser.parse_model(text).SerializeToString())
