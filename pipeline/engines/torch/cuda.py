"""Calls on a CUDA GPU: a stream for each caller, pinned copies, and CUDA graphs."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pipeline.engines.buckets import shapes_of
from pipeline.engines.torch.arrays import host_type, selected, to_tensor
from pipeline.engines.torch.device import set_tf32
from pipeline.errors import ConversionError, brief
from pipeline.models.model import Arrays
from pipeline.models.torch_module import Tensors

T = TypeVar("T")
Forward = Callable[[Tensors], Tensors]

#: The most CUDA graphs that a stream keeps. Past this, the oldest is dropped.
MOST_GRAPHS = 64
# Libraries choose their kernels and take their workspaces on the first calls, which cannot be captured.
CALLS_BEFORE_CAPTURE = 2
_ONE_CAPTURE = threading.Lock()
# torch never frees the cuBLAS workspace of a stream, 32 MB on an H100, so a closed graph hands its streams on.
_SPARE_STREAMS: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


@dataclass(frozen=True)
class CudaOptions:
    tf32: bool = False
    pin_memory: bool = True
    cuda_graphs: bool = False
    buckets: bool = True


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class _CallerStream:
    """A stream and its graphs, for one caller at a time. The graphs share scratch memory, since they never overlap."""

    def __init__(self, device: torch.device) -> None:
        try:
            self.stream = _SPARE_STREAMS[device].pop()
        except IndexError:
            self.stream = torch.cuda.Stream(device)
        # The weights were put there on the default stream.
        self.stream.wait_stream(torch.cuda.default_stream(device))
        self.graphs: dict[Any, _CapturedGraph] = {}


class CudaRunner:
    def __init__(self, device: torch.device, options: CudaOptions) -> None:
        self._device, self._options = device, options
        self._idle: list[_CallerStream] = []
        self.capture_s = 0.0 if options.cuda_graphs else None

    def run(self, forward: Forward, feeds: Arrays, names: Sequence[str] | None) -> Arrays:
        """The outputs of these names, or all. The others stay on the device."""
        set_tf32(self._options.tf32)
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = _CallerStream(self._device)
        try:
            with torch.cuda.stream(caller.stream):
                staged = {name: self._staged(array) for name, array in feeds.items()}
                if self._options.cuda_graphs:
                    outputs = self._replay(forward, staged, caller, shapes_of(feeds))
                else:
                    outputs = forward(self._on_device(staged))
                outputs = selected(outputs, names)
                # A copy that does not block goes to pinned memory, which is the caller's from here on.
                pinned = self._options.pin_memory
                host = {name: each.to(host_type(each)).to("cpu", non_blocking=pinned) for name, each in outputs.items()}
            caller.stream.synchronize()
        finally:
            self._idle.append(caller)
        # An output that never left the CPU may be the module's own buffer.
        return {name: (each.clone() if outputs[name].is_cpu else each).detach().numpy() for name, each in host.items()}

    def close(self) -> None:
        _SPARE_STREAMS[self._device] += [caller.stream for caller in self._idle]
        self._idle.clear()

    def _staged(self, array: Any) -> torch.Tensor:
        return to_tensor(array).pin_memory() if self._options.pin_memory else to_tensor(array)

    def _on_device(self, staged: Tensors) -> Tensors:
        return {name: tensor.to(self._device, non_blocking=True) for name, tensor in staged.items()}

    def _replay(self, forward: Forward, staged: Tensors, caller: _CallerStream, key: Any) -> Tensors:
        if key not in caller.graphs:
            caller.graphs[key] = self._capture(forward, staged, caller)
            if len(caller.graphs) > MOST_GRAPHS:
                del caller.graphs[next(iter(caller.graphs))]
        captured = caller.graphs[key]
        for name, tensor in staged.items():
            captured.inputs[name].copy_(tensor, non_blocking=True)
        captured.graph.replay()
        return captured.outputs

    def _capture(self, forward: Forward, staged: Tensors, caller: _CallerStream) -> _CapturedGraph:
        for _ in range(CALLS_BEFORE_CAPTURE):
            forward(self._on_device(staged))
        inputs, start = self._on_device(staged), time.perf_counter()
        graph, outputs = _captured(lambda: forward(inputs), (other.graph for other in caller.graphs.values()))
        self.capture_s = (self.capture_s or 0) + time.perf_counter() - start
        if on_cpu := [name for name, tensor in outputs.items() if tensor.is_cpu]:
            raise ConversionError(f"A CUDA graph cannot make '{on_cpu[0]}' on the CPU. Run it without CUDA graphs.")
        return _CapturedGraph(graph, inputs, outputs)


class CudaRecorder:
    """Records calls as CUDA graphs. They are replayed on the caller's stream, and so in turn with its eager work."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._graphs = device, list[torch.cuda.CUDAGraph]()
        # The default stream cannot capture. The graphs use this one's cuBLAS workspace, so it is not shared.
        self._stream = _CallerStream(device).stream

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        own, usual = self._stream, torch.cuda.current_stream(self._device)
        own.wait_stream(usual)
        try:
            with torch.cuda.stream(own):
                for _ in range(CALLS_BEFORE_CAPTURE):
                    step()
                graph, outputs = _captured(step, self._graphs)
        finally:
            usual.wait_stream(own)
        self._graphs.append(graph)

        def replay() -> T:
            graph.replay()
            return outputs

        return replay

    def forget(self) -> None:
        self._graphs.clear()

    def close(self) -> None:
        self.forget()
        _SPARE_STREAMS[self._device].append(self._stream)


def _captured(call: Callable[[], T], others: Iterable[torch.cuda.CUDAGraph]) -> tuple[torch.cuda.CUDAGraph, T]:
    """Capture on the current stream. The graph shares scratch memory with the `others`, so they must never overlap."""
    graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in others), None)
    with _ONE_CAPTURE:
        # During a capture, torch cannot give up the blocks that it keeps for other work.
        torch.cuda.empty_cache()
        try:
            # Other streams go on with their own work meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, call()
            finally:
                graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ConversionError(
                f"This model cannot be captured as a CUDA graph: {brief(error.__context__ or error)}. Code that "
                "reads a tensor's values on the CPU is the usual cause. Set engine.options.cuda_graphs=false."
            ) from error
