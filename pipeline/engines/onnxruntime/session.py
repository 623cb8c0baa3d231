"""An ONNX Runtime session: its options, checked, and its ways of making a call."""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.devices.device import Device, DeviceType
from pipeline.devices.pinned import Staging
from pipeline.engines.base import Session, Target
from pipeline.engines.buckets import Buckets, Call, shapes_of
from pipeline.engines.onnxruntime.package import import_runtime
from pipeline.engines.onnxruntime.providers import CPU
from pipeline.engines.placement import Placement
from pipeline.errors import RequestError, not_one_of
from pipeline.models.model import Arrays, Model
from pipeline.models.onnx_file import describe_onnx

# All WebGPU sessions of a process write into one command queue.
ONE_WEBGPU_CALLER = threading.Lock()
UNCAPTURED = -1
LEVELS = {"none": "ORT_DISABLE_ALL"} | {name: f"ORT_ENABLE_{name.upper()}" for name in ("basic", "extended", "all")}
#: Options that name a member of one of ONNX Runtime's enums: the enum, and its members by our names.
NAMED_OPTIONS = {
    "graph_optimization_level": ("GraphOptimizationLevel", LEVELS),
    "execution_mode": ("ExecutionMode", {"sequential": "ORT_SEQUENTIAL", "parallel": "ORT_PARALLEL"}),
}
TYPED_OPTIONS = {
    "inter_op_num_threads": int,
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "use_deterministic_compute": bool,
    "config_entries": dict,
    "io_binding": bool,
    "pin_memory": bool,
    "buckets": bool,
    "disabled_optimizers": list,
}
OPTION_NAMES = (*NAMED_OPTIONS, *TYPED_OPTIONS, "fusion")
# YAML reads a bare on or off as a truth value.
FUSION_CHOICES = {"auto": "auto", "on": "on", "off": "off", True: "on", False: "off"}
NOT_FOR_THE_RUNTIME = ("io_binding", "pin_memory", "buckets", "disabled_optimizers", "fusion")


class OnnxRuntimeSession(Session):
    def __init__(self, runtime: Any, model: Model) -> None:
        self._runtime = runtime
        self.outputs = describe_onnx(model.path).outputs
        self._names = [output.name for output in self.outputs]
        self.threads = runtime.get_session_options().intra_op_num_threads
        self._nodes = nodes_of(runtime)
        self.placement = dict(Counter(provider for provider, _ in self._nodes))

    def run(self, feeds: Arrays) -> Arrays:
        return self.fetch(feeds, self._names)

    def fetch(self, feeds: Arrays, names: Sequence[str]) -> Arrays:
        return dict(zip(names, self._runtime.run(names, feeds), strict=True))

    def operators(self, feeds: Arrays) -> Placement:
        return placement_of(self._nodes)

    def close(self) -> None:
        self._runtime = None


class WebGpuSession(OnnxRuntimeSession):
    def fetch(self, feeds: Arrays, names: Sequence[str]) -> Arrays:
        with ONE_WEBGPU_CALLER:
            return super().fetch(feeds, names)


class BoundSession(OnnxRuntimeSession):
    """I/O binding: inputs cross from pinned memory, and only the outputs that are asked for come back."""

    def __init__(self, runtime: Any, model: Model, device: Device, pin_memory: bool = True) -> None:
        super().__init__(runtime, model)
        self._binding = runtime.io_binding()
        self._where = (str(device.type), device.index)
        self._pins = pin_memory and device.type is DeviceType.CUDA
        self._staging = defaultdict[str, Staging](functools.partial(Staging, device.index))
        self._run_options: Any = None

    def fetch(self, feeds: Arrays, names: Sequence[str]) -> Arrays:
        # This copies into the session's arena. A buffer of our own for each new shape would stall the whole card.
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, self._staged(name, array))
        # Bound afresh, since an output's shape may change with the values.
        self._binding.clear_binding_outputs()
        for name in names:
            self._binding.bind_output(name, *self._where)
        return self._execute(self._binding, self._run_options, names)

    def _staged(self, name: str, array: Any) -> Any:
        return self._staging[name].holding(array) if self._pins else array

    def _execute(self, binding: Any, run_options: Any, names: Sequence[str]) -> Arrays:
        binding.synchronize_inputs()
        self._runtime.run_with_iobinding(binding, run_options)
        binding.synchronize_outputs()
        return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))

    def close(self) -> None:
        self._binding = None
        self._staging.clear()
        super().close()


@dataclass(frozen=True)
class _CapturedGraph:
    binding: Any
    inputs: dict[str, Any]
    outputs: list[Any]
    run_options: Any


class CudaGraphSession(BoundSession):
    """Replays CUDA graphs. Each shape has its own buffers, since a replay uses the addresses it was captured with."""

    def __init__(self, runtime: Any, model: Model, target: Target, buckets: bool, pin_memory: bool = True) -> None:
        super().__init__(runtime, model, target.device, pin_memory)
        self._run_options = _for_graph(UNCAPTURED)
        self._graphs: dict[Any, _CapturedGraph] = {}
        uncaptured = functools.partial(super().fetch, names=self._names)
        self._buckets = Buckets(model.fed_inputs, uncaptured, target.precision, _on_cpu(model)) if buckets else None

    def fetch(self, feeds: Arrays, names: Sequence[str]) -> Arrays:
        replay = functools.partial(self._replay, tuple(names))
        return self._buckets.run(replay, feeds) if self._buckets else replay(feeds)

    def _replay(self, names: Sequence[str], feeds: Arrays) -> Arrays:
        if (key := (names, shapes_of(feeds))) not in self._graphs:
            self._graphs[key] = self._prepare(feeds, names)
        graph = self._graphs[key]
        for name, array in feeds.items():
            graph.inputs[name].update_inplace(self._staged(name, array))
        return self._execute(graph.binding, graph.run_options, names)

    def _prepare(self, feeds: Arrays, names: Sequence[str]) -> _CapturedGraph:
        binding = self._runtime.io_binding()
        inputs = {name: self._buffer_like(array) for name, array in feeds.items()}
        outputs = {name: self._buffer_like(array) for name, array in super().fetch(feeds, names).items()}
        for name, buffer in inputs.items():
            buffer.update_inplace(feeds[name])
            binding.bind_ortvalue_input(name, buffer)
        for name, buffer in outputs.items():
            binding.bind_ortvalue_output(name, buffer)
        return _CapturedGraph(binding, inputs, list(outputs.values()), _for_graph(len(self._graphs) + 1))

    def _buffer_like(self, array: Any) -> Any:
        from onnxruntime import OrtValue

        return OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, *self._where)

    def close(self) -> None:
        self._graphs, self._buckets = {}, None
        super().close()


def nodes_of(runtime: Any) -> list[tuple[str, str]]:
    """The provider and the kind of each operator."""
    subgraphs = runtime.get_provider_graph_assignment_info()
    return [(subgraph.ep_name, node.op_type) for subgraph in subgraphs for node in subgraph.get_nodes()]


def placement_of(nodes: Sequence[tuple[str, str]]) -> Placement:
    on_device = (kind for provider, kind in nodes if provider != CPU)
    return Placement.of(on_device, (kind for provider, kind in nodes if provider == CPU))


def _on_cpu(model: Model) -> Call:
    """A call on a second copy of the model, on the CPU, which is opened only if it is called."""
    runtime = functools.cache(lambda: import_runtime().InferenceSession(model.path, providers=[CPU]))
    return lambda feeds: dict(zip((o.name for o in runtime().get_outputs()), runtime().run(None, feeds), strict=True))


def _for_graph(number: int) -> Any:
    from onnxruntime import RunOptions

    options = RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(number))
    return options


def check_values(options: Mapping[str, Any]) -> None:
    if options.get("fusion", "auto") not in tuple(FUSION_CHOICES):
        raise RequestError(f"engine.options.fusion cannot be '{options['fusion']}'. Use auto, on or off.")
    for key, value in options.items():
        if key in NAMED_OPTIONS and value not in tuple(names := NAMED_OPTIONS[key][1]):
            raise not_one_of(f"engine.options.{key}", value, names)
        if key in TYPED_OPTIONS and not isinstance(value, TYPED_OPTIONS[key]):
            raise RequestError(f"engine.options.{key} takes a {TYPED_OPTIONS[key].__name__}, not {value!r}.")


def session_options(given: Mapping[str, Any], target: Target) -> Any:
    ort = import_runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = target.threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(target.spin)))
    for key, value in given.items():
        if key == "config_entries":
            for entry, setting in value.items():
                options.add_session_config_entry(entry, str(int(setting) if setting in (True, False) else setting))
        elif key in NAMED_OPTIONS:
            enum, members = NAMED_OPTIONS[key]
            setattr(options, key, getattr(getattr(ort, enum), members[value]))
        elif key not in NOT_FOR_THE_RUNTIME:
            setattr(options, key, value)
    return options
