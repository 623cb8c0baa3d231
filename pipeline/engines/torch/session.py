"""A torch module on a device, fed and read as NumPy arrays."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.devices.device import DeviceType
from pipeline.engines.base import Session, Target
from pipeline.engines.buckets import Buckets, Call
from pipeline.engines.placement import Placement
from pipeline.engines.torch.arrays import HALF_TYPES, recast, selected, to_arrays, to_tensors
from pipeline.engines.torch.cuda import CudaOptions, CudaRunner
from pipeline.engines.torch.device import held_bytes, release_memory, set_tf32
from pipeline.engines.torch.processing import TorchProcessing
from pipeline.errors import UnsupportedError
from pipeline.models.model import Arrays, Model
from pipeline.models.torch_module import Tensors, load_module

log = logging.getLogger(__name__)

# All threads write into one command buffer, and two at once abort the process.
_ONE_METAL_CALLER = threading.Lock()


class TorchSession(Session):
    def __init__(self, model: Model, target: Target, cuda: CudaOptions = CudaOptions()) -> None:
        torch.set_num_threads(target.threads)
        self.threads = torch.get_num_threads()
        self._device = target.device.to_torch()
        needs_float64 = model.precision == "fp64" or any(spec.dtype == "float64" for spec in model.inputs)
        if self._device.type == "mps" and needs_float64:
            raise UnsupportedError(f"Metal has no float64, which {model.name} needs. Use device=cpu.")
        self._module = load_module(model)
        self._dtype = HALF_TYPES.get(target.precision) if target.precision != model.precision else None
        if target.device.type is not DeviceType.CPU:
            self._module.move_to(self._device)
        if self._dtype:
            self._module.module.to(self._dtype)
        self._processing = TorchProcessing(model.processing).to(self._device)
        self._cuda = CudaRunner(self._device, cuda) if target.device.type is DeviceType.CUDA else None
        self._tf32 = cuda.tf32
        pads = self._cuda and cuda.cuda_graphs and cuda.buckets
        eagerly = self._run_eagerly
        self._buckets = Buckets(model.fed_inputs, eagerly, target.precision, _on_cpu(model)) if pads else None
        if target.device.type is DeviceType.METAL and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") == "1":
            log.warning("With PYTORCH_ENABLE_MPS_FALLBACK=1, operators may run on the CPU unseen. Unset it to be sure.")

    @property
    def compile_s(self) -> float | None:  # type: ignore[override]
        return self._cuda.capture_s if self._cuda else None

    def run(self, feeds: Arrays) -> Arrays:
        return self.fetch(feeds, None)

    def fetch(self, feeds: Arrays, names: Sequence[str] | None) -> Arrays:
        call = functools.partial(self._run, names)
        return self._buckets.run(call, feeds) if self._buckets else call(feeds)

    def operators(self, feeds: Arrays) -> Placement:
        with torch.inference_mode():
            tensors = self._processing.before(to_tensors(feeds, self._device))
            tensors = recast(tensors, self._dtype) if self._dtype else tensors
            with _OperatorRecorder() as seen:
                self._module(tensors)
        return Placement.of(seen.on_device, seen.on_cpu)

    def device_bytes(self) -> int | None:
        return held_bytes(self._device)

    def close(self) -> None:
        # Streams may share this session, and each of them closes it.
        vars(self).pop("_module", None)
        self._buckets = None
        if self._cuda:
            self._cuda.close()
        release_memory(self._device)

    def _run(self, names: Sequence[str] | None, feeds: Arrays) -> Arrays:
        with torch.inference_mode():
            if self._cuda:
                return self._cuda.run(self._forward, feeds, names)
            if self._device.type != "mps":
                return to_arrays(selected(self._forward(to_tensors(feeds, self._device)), names))
            with _ONE_METAL_CALLER:
                outputs = self._forward(to_tensors(feeds, self._device))
                # The copy below waits only for the work that the outputs depend on.
                torch.mps.synchronize()
                return to_arrays(selected(outputs, names))

    def _run_eagerly(self, feeds: Arrays) -> Arrays:
        set_tf32(self._tf32)
        with torch.inference_mode():
            return to_arrays(self._forward(to_tensors(feeds, self._device), self._module))

    def _forward(self, tensors: Tensors, call: Callable[[Tensors], Tensors] | None = None) -> Tensors:
        call, tensors = call or self._call, self._processing.before(tensors)
        outputs = recast(call(recast(tensors, self._dtype)), torch.float32) if self._dtype else call(tensors)
        return self._processing.after(tensors, outputs)

    def _call(self, tensors: Tensors) -> Tensors:
        return self._module(tensors)


def _on_cpu(model: Model) -> Call:
    """A call on a second copy of the module, on the CPU, which is loaded only if it is called."""
    module = functools.cache(lambda: load_module(model))
    return lambda feeds: to_arrays(module()(to_tensors(feeds)))


class _OperatorRecorder(TorchDispatchMode):
    """Notes where each operator runs: on the CPU if all of its tensors are there."""

    # Such as torch.cond, which counts as one.
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.on_device: list[str] = []
        self.on_cpu: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if tensors and not getattr(func, "is_view", False):
            side = self.on_cpu if all(tensor.is_cpu for tensor in tensors) else self.on_device
            side.append(getattr(func, "overloadpacket", func).__name__)
        return result
