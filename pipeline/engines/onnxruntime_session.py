"""An open ONNX Runtime session."""

from collections import Counter
from typing import Any

from pipeline.devices.device import Device
from pipeline.engines.base import Session
from pipeline.models.model import Arrays, Model
from pipeline.models.onnx_file import describe_onnx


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
        self.cpu_operators = {kind for provider, kind in nodes if provider == "CPUExecutionProvider"}

    def run(self, feeds: Arrays) -> Arrays:
        return dict(zip(self._names, self._runtime.run(self._names, feeds), strict=True))

    def close(self) -> None:
        self._runtime = None


class BoundSession(OnnxRuntimeSession):
    """I/O binding: each input keeps its buffer on the device for as long as its shape stays the same."""

    def __init__(self, runtime: Any, model: Model, device: Device) -> None:
        super().__init__(runtime, model)
        self._binding = runtime.io_binding()
        self._where = (str(device.type), device.index)
        self._buffers: dict[str, Any] = {}

    def run(self, feeds: Arrays) -> Arrays:
        from onnxruntime import OrtValue

        for name, array in feeds.items():
            if name not in self._buffers or tuple(self._buffers[name].shape()) != array.shape:
                self._buffers[name] = OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, *self._where)
            self._buffers[name].update_inplace(array)
            # Bound on every call: for an input that a CPU node reads, binding is when it is copied.
            self._binding.bind_ortvalue_input(name, self._buffers[name])
        # Bound afresh, since an output's shape may change with the values.
        for name in self._names:
            self._binding.bind_output(name, *self._where)
        self._binding.synchronize_inputs()
        self._runtime.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return dict(zip(self._names, self._binding.copy_outputs_to_cpu(), strict=True))

    def close(self) -> None:
        self._binding, self._buffers = None, {}
        super().close()
