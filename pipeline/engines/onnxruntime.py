"""ONNX Runtime."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType
from pipeline.devices.nvidia import no_cuda_because, nvidia_gpu_name
from pipeline.engines.base import Engine, OperatorTime, Session, Target
from pipeline.engines.onnxruntime_session import BoundSession, OnnxRuntimeSession
from pipeline.engines.providers import (
    CPUExecutionProvider,
    CUDAExecutionProvider,
    ExecutionProviderDispatch,
    to_dispatch,
)
from pipeline.errors import RequestError, RunError, UnavailableError, brief, suggest
from pipeline.files import read_json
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
    "io_binding": bool,
    "disabled_optimizers": list,
}
# On the CPU these kernels take longer than the Add and the operator that they replace: a tenth of an encoder's time.
SLOWER_ON_CPU = ("SkipLayerNormFusion", "BiasGeluFusion")
FUSION_CHOICES = {"auto": "auto", "on": "on", "off": "off", True: "on", False: "off"}


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"
    package = "onnxruntime"
    formats = (Format.ONNX,)
    devices = (DeviceType.CPU, DeviceType.CUDA)
    option_names = (*NAMED_OPTIONS, *TYPED_OPTIONS, "fusion")
    takes_providers = True
    needs_fp16_file = True

    @property
    def fusion(self) -> str:
        # YAML reads a bare on or off as a truth value.
        return FUSION_CHOICES[self.options.get("fusion", "auto")]

    def precisions(self, device: Device) -> Sequence[str]:
        # The CPU provider would widen fp16 again, and the CUDA provider has few integer kernels.
        return ("fp32", "int8") if device.type is DeviceType.CPU else ("fp32", "fp16")

    def version(self) -> str:
        # The GPU wheel has another distribution name, so ask the module.
        return str(_runtime().__version__)

    def check_options(self) -> None:
        super().check_options()
        if self.options.get("fusion", "auto") not in tuple(FUSION_CHOICES):
            raise RequestError(f"engine.options.fusion cannot be '{self.options['fusion']}'. Use auto, on or off.")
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
        session = (
            BoundSession(runtime, model, target.device)
            if self._binds(model, target)
            else OnnxRuntimeSession(runtime, model)
        )
        if target.device.type is not DeviceType.CPU:
            self._check_placement(session, target.device)
        return session

    def open_streams(self, model: Model, target: Target, count: int) -> list[Session]:
        # With one thread a session has no pool: each caller does its own work, on shared weights.
        return (
            [self.open(model, target)] * count
            if target.threads == 1 and not self._binds(model, target)
            else super().open_streams(model, target, count)
        )

    def imports(self, model: Model) -> Sequence[str]:
        return (__name__, "onnxruntime")

    def best_streams(self, model: Model, target: Target) -> int:
        return target.threads if target.device.type is DeviceType.CPU else 1

    def profile(self, model: Model, target: Target, batches: Sequence[Arrays], trace: Path) -> list[OperatorTime]:
        runtime = self._start(os.fspath(model.path), target, profile_to=trace.with_suffix(""))
        for feeds in (batches[0], *batches):
            runtime.run(None, feeds)
        events = read_json(Path(runtime.end_profiling()).replace(trace))
        warmed_up = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
        nodes = (event for event in events if event["name"].endswith("_kernel_time") and event["ts"] >= warmed_up)
        return [OperatorTime(event["args"]["op_name"], event["dur"] / 1000) for event in nodes]

    def _binds(self, model: Model, target: Target) -> bool:
        """Only tensors of numbers can be bound."""
        description = describe_onnx(model.path)
        is_numeric = all(spec.dtype != "object" for spec in description.inputs + description.outputs)
        return is_numeric and bool(self.options.get("io_binding", target.device.type is not DeviceType.CPU))

    def _start(self, model: str | bytes, target: Target, profile_to: Path | None = None) -> Any:
        ort = _runtime()
        providers = self._providers(target.device)
        if target.device.type is DeviceType.CUDA:
            ort.preload_dlls()
        options = self._session_options(target)
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        slower = SLOWER_ON_CPU if target.device.type is DeviceType.CPU else ()
        runtime = ort.InferenceSession(
            model,
            options,
            providers=[(provider.name, dict(provider.options)) for provider in providers],
            # Left on, a failure on the GPU moves the session to the CPU with only a log line.
            enable_fallback=False,
            disabled_optimizers=list(map(str, self.options.get("disabled_optimizers", slower))),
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
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(target.spin)))
        for key, value in self.options.items():
            if key == "config_entries":
                for entry, setting in value.items():
                    options.add_session_config_entry(entry, str(int(setting) if setting in (True, False) else setting))
            elif key in NAMED_OPTIONS:
                enum, members = NAMED_OPTIONS[key]
                setattr(options, key, getattr(getattr(ort, enum), members[value]))
            elif key not in ("io_binding", "disabled_optimizers", "fusion"):
                setattr(options, key, value)
        return options

    def _check_placement(self, session: OnnxRuntimeSession, device: Device) -> None:
        """Shape arithmetic belongs on the CPU; the heavy work does not."""
        if set(session.placement) <= {CPU.name}:
            raise RunError(f"onnxruntime placed no operator of this model on {device}. Use device=cpu.")
        heavy = sorted(kind for kind in session.cpu_operators if any(word in kind for word in HEAVY_OPERATORS))
        if heavy:
            message = f"{', '.join(heavy)} run on the CPU, not on {device}. Try another precision or engine."
            if self.strict:
                raise RunError(message)
            log.warning(message)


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
