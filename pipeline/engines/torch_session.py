"""A torch module on a device, fed and read as NumPy arrays."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.devices.device import DeviceType
from pipeline.engines.base import Session, Target
from pipeline.models.model import Arrays, Model
from pipeline.models.torch_module import Tensors, load_module

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class TorchSession(Session):
    def __init__(self, model: Model, target: Target) -> None:
        torch.set_num_threads(target.threads)
        self.threads = torch.get_num_threads()
        self._device = target.device.to_torch()
        self._module = load_module(model)
        if target.device.type is not DeviceType.CPU:
            self._module.move_to(self._device)
        self._dtype = HALF_TYPES.get(target.precision) if target.precision != model.precision else None
        if self._dtype:
            self._module.module.to(self._dtype)
        if target.device.type is DeviceType.CUDA:
            # cuDNN's default is TF32, which keeps 10 bits of mantissa and is not fp32.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False

    def run(self, feeds: Arrays) -> Arrays:
        with torch.inference_mode():
            tensors = to_tensors(feeds, self._device)
            if self._dtype:
                outputs = _recast(self._call(_recast(tensors, self._dtype)), torch.float32)
            else:
                outputs = self._call(tensors)
            # The copy to the host waits for the device, so a timed call covers all of the work.
            return to_arrays(outputs)

    def _call(self, tensors: Tensors) -> Tensors:
        return self._module(tensors)

    def close(self) -> None:
        # Streams may share this session, and each of them closes it.
        vars(self).pop("_module", None)
        if self._device.type != "cpu":
            getattr(torch, self._device.type).empty_cache()


def to_tensors(feeds: Arrays, device: torch.device | None = None) -> Tensors:
    # A copy, since a module may write into its input.
    return {name: _to_tensor(array).to(device) for name, array in feeds.items()}


def to_arrays(outputs: Tensors) -> Arrays:
    return {name: _to_array(tensor) for name, tensor in outputs.items()}


def _recast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def _to_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def _to_array(tensor: torch.Tensor) -> NDArray[Any]:
    # NumPy has no bfloat16. A tensor from outside inference mode is a weight or a buffer, and may change.
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=not tensor.is_inference()).numpy()
