"""Between NumPy's arrays and torch's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.models.model import Arrays
from pipeline.models.torch_module import Tensors

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def to_tensors(feeds: Arrays, device: torch.device | None = None) -> Tensors:
    # A copy, since a module may write into its input.
    return {name: to_tensor(array.copy()).to(device) for name, array in feeds.items()}


def to_arrays(outputs: Tensors) -> Arrays:
    # A tensor from outside inference mode is a weight or a buffer, and may change.
    return {
        name: tensor.detach().to("cpu", host_type(tensor), copy=not tensor.is_inference()).numpy()
        for name, tensor in outputs.items()
    }


def selected(tensors: Tensors, names: Sequence[str] | None) -> Tensors:
    return tensors if names is None else {name: tensors[name] for name in names}


def recast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """The array as a tensor, which may share its memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def host_type(tensor: torch.Tensor) -> torch.dtype:
    """The type that the tensor has as an array, since NumPy has no bfloat16."""
    return torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
