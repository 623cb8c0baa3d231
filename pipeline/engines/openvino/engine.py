"""OpenVINO on the CPU."""

import functools
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.devices.device import Device
from pipeline.engines.base import Engine, OperatorTime, Session, Target
from pipeline.errors import RequestError, RunError, UnsupportedError, brief, suggest
from pipeline.files import write_json
from pipeline.models.model import Arrays, Model
from pipeline.models.onnx_file import describe_onnx

# The type that floating-point work is done in. An int8 graph says for itself what is int8.
FLOAT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16", "int8": "f32", "int4": "f32"}
# Activations are rounded to int8 in groups of this many.
INT8_GROUP = 128
MANAGED_PROPERTIES = ("INFERENCE_PRECISION_HINT", "INFERENCE_NUM_THREADS", "NUM_STREAMS", "EXECUTION_MODE_HINT")
# The bindings drop the GIL inside a C++ static's initialiser, so two first calls at once can deadlock.
FIRST_CALL = threading.Lock()


class OpenVinoEngine(Engine):
    name = package = extra = "openvino"
    compiles = True
    int8_recipe = "weights"

    def precisions(self, device: Device) -> Sequence[str]:
        has = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return [precision for precision in ("fp32", "fp16", "bf16", "int8") if precision.upper() in has]

    def runs_processing(self, target: Target) -> bool:
        # Its precision is one setting for the whole graph, and 16 bits cannot even count a long row's tokens.
        return FLOAT_TYPES.get(target.precision) == "f32"

    def check_options(self) -> None:
        super().check_options()
        for key in self.options:
            properties = _core().get_property("CPU", "SUPPORTED_PROPERTIES")
            known = [name for name, access in properties.items() if access != "RO" and name not in MANAGED_PROPERTIES]
            if key in MANAGED_PROPERTIES:
                raise RequestError(f"openvino's {key} follows from precision, threads and streams. Set those.")
            if key not in known:
                raise RequestError(f"openvino has no option '{key}'. {suggest(key, known)}")

    def open(self, model: Model, target: Target) -> Session:
        return self.open_streams(model, target, 1)[0]

    def open_streams(self, model: Model, target: Target, count: int) -> list[Session]:
        start = time.perf_counter()
        compiled = self._compile(model, target, count)
        seconds = time.perf_counter() - start
        return [OpenVinoSession(compiled, model, count, seconds / count) for _ in range(count)]

    def imports(self, model: Model) -> Sequence[str]:
        return (__name__, "openvino")

    def best_streams(self, model: Model, target: Target) -> int:
        return target.threads

    def profile(self, model: Model, target: Target, batches: Sequence[Arrays], trace: Path) -> list[OperatorTime]:
        """Time each node by OpenVINO's counters. They give no trace, so the nodes are laid end to end."""
        events: list[dict[str, Any]] = []
        clock = 0.0
        compiled = self._compile(model, target, 1, PERF_COUNT=True)
        request = compiled.create_infer_request()
        for feeds in batches:
            request.infer(feeds)
        # The counters are means over all calls so far.
        for node in request.profiling_info:
            if microseconds := node.real_time.total_seconds() * 1e6:
                details = {"node": node.node_name, "kernel": node.exec_type}
                events.append({"name": node.node_type, "ph": "X", "ts": clock, "dur": microseconds, "args": details})
                clock += microseconds
        write_json(trace, [{**event, "pid": 1, "tid": 1} for event in events], indent=None)
        return [OperatorTime(event["name"], event["dur"] * len(batches) / 1000, len(batches)) for event in events]

    def _compile(self, model: Model, target: Target, streams: int, **extra: Any) -> Any:
        wanted = FLOAT_TYPES.get(target.precision)
        if wanted is None:
            raise UnsupportedError(f"openvino cannot run {model.name} at {target.precision}. Use engine=onnxruntime.")
        settings = {
            # Left alone, OpenVINO takes bf16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": wanted,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": INT8_GROUP if target.precision.startswith("int") else 0,
            "INFERENCE_NUM_THREADS": target.threads * streams,
            "NUM_STREAMS": streams,
            "ENABLE_HYPER_THREADING": True,
            # Pinned, two jobs on one machine would both take the first cores.
            "ENABLE_CPU_PINNING": False,
        }
        try:
            compiled = _core().compile_model(os.fspath(model.path), "CPU", {**settings, **self.options, **extra})
        except RuntimeError as error:
            cause = brief(RuntimeError(str(error).strip().splitlines()[-1]))
            raise UnsupportedError(f"openvino cannot open {model.name}: {cause}. Use engine=onnxruntime.") from error
        if (found := compiled.get_property("INFERENCE_PRECISION_HINT").to_string()) != wanted:
            raise UnsupportedError(f"openvino would run {found} in place of {wanted} on this CPU. Use precision=fp32.")
        if (granted := int(compiled.get_property("NUM_STREAMS"))) != streams:
            raise RunError(f"openvino grants {granted} streams, not {streams}. Lower streams and threads.")
        return compiled


class OpenVinoSession(Session):
    def __init__(self, compiled: Any, model: Model, streams: int, compile_s: float) -> None:
        self._request = compiled.create_infer_request()
        self.outputs = describe_onnx(model.path).outputs
        self._ports = {spec.name: compiled.output(number) for number, spec in enumerate(self.outputs)}
        # It drops inputs that the graph never reads.
        self._inputs = {name for port in compiled.inputs for name in port.get_names()}
        self.threads = int(compiled.get_property("INFERENCE_NUM_THREADS")) // streams
        self.placement = {"CPU": len(compiled.get_runtime_model().get_ops())}
        self.compile_s = compile_s
        self._has_run = False

    def run(self, feeds: Arrays) -> Arrays:
        if self._has_run:
            return self._infer(feeds)
        with FIRST_CALL:
            outputs = self._infer(feeds)
        self._has_run = True
        return outputs

    def _infer(self, feeds: Arrays) -> Arrays:
        results = self._request.infer({name: array for name, array in feeds.items() if name in self._inputs})
        return {name: results[port] for name, port in self._ports.items()}

    def close(self) -> None:
        self._request, self._ports = None, {}


@functools.cache
def _core() -> Any:
    import openvino

    return openvino.Core()
