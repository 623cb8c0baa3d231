"""Pinned host memory from NVIDIA's driver, for a runtime that offers none. A card reads it with no further copy."""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.devices.nvidia import cuda_device

#: The driver sends anything smaller along with its command.
FEWEST_BYTES = 1 << 16
#: CU_MEMHOSTALLOC_PORTABLE: pinned for every context.
PORTABLE = 1


class Staging:
    """One input's pinned buffer, which grows as needed."""

    def __init__(self, index: int) -> None:
        self._index = index
        #: None once the driver has refused.
        self._bytes: NDArray[np.uint8] | None = np.empty(0, np.uint8)

    def holding(self, array: NDArray[Any]) -> NDArray[Any]:
        """A pinned copy that is valid until the next call, or else the array itself."""
        if self._bytes is not None and array.nbytes > max(len(self._bytes), FEWEST_BYTES):
            self._bytes = _allocated(1 << (array.nbytes - 1).bit_length(), self._index)
        if self._bytes is None or array.nbytes <= FEWEST_BYTES:
            return array
        copy = self._bytes[: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy


def _allocated(size: int, index: int) -> NDArray[np.uint8] | None:
    """The memory is freed with the last array that uses it."""
    pointer = ctypes.c_void_p()
    with _on_card(index) as cuda:
        if not cuda or cuda.cuMemHostAlloc(ctypes.byref(pointer), ctypes.c_size_t(size), PORTABLE) or not pointer.value:
            return None
    memory = (ctypes.c_uint8 * size).from_address(pointer.value)
    # At the exit the driver may be gone already.
    weakref.finalize(memory, _free, pointer, index).atexit = False
    return np.ctypeslib.as_array(memory)


def _free(pointer: ctypes.c_void_p, index: int) -> None:
    with _on_card(index) as cuda:
        if cuda:
            cuda.cuMemFreeHost(pointer)


@contextmanager
def _on_card(index: int) -> Iterator[Any]:
    """The driver, with the card's context current on this thread. None if there is no such context."""
    cuda, context = _driver_and_context(index)
    if not cuda or cuda.cuCtxPushCurrent_v2(context):
        yield None
        return
    try:
        yield cuda
    finally:
        cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _driver_and_context(index: int) -> tuple[Any, ctypes.c_void_p]:
    """The primary context is the one that every runtime in the process uses."""
    context = ctypes.c_void_p()
    if (found := cuda_device(index)) is None:
        return None, context
    cuda, device = found
    return None if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) else cuda, context
