"""NVIDIA GPUs as the driver lists them, whichever runtimes are installed."""

import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

#: The variable that, at 0, makes NVIDIA's libraries use no TF32, whatever they are asked.
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"


@dataclass(frozen=True)
class Card:
    """One GPU, through NVML. A reading that the card or a container withholds is None."""

    handle: Any

    @property
    def name(self) -> str | None:
        return _ask(lambda nvml: str(nvml.nvmlDeviceGetName(self.handle)))

    @property
    def uuid(self) -> str | None:
        return _ask(lambda nvml: str(nvml.nvmlDeviceGetUUID(self.handle)))

    def energy_mj(self) -> int | None:
        """The energy that the whole card has used since the driver loaded."""
        return _ask(lambda nvml: int(nvml.nvmlDeviceGetTotalEnergyConsumption(self.handle)))

    def used_bytes(self) -> int | None:
        return _ask(lambda nvml: int(nvml.nvmlDeviceGetMemoryInfo(self.handle).used))

    def own_bytes(self) -> int | None:
        """The memory that this process holds. In a container, the driver may list the process under another id."""
        processes = _ask(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(self.handle)) or []
        ours = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
        return ours[0] if len(ours) == 1 else None


def cards() -> list[Card]:
    return _ask(lambda nvml: [Card(nvml.nvmlDeviceGetHandleByIndex(n)) for n in range(nvml.nvmlDeviceGetCount())]) or []


def card_at(index: int) -> Card | None:
    """The card behind cuda:`index`. CUDA and NVML number cards differently, so it is found by its bus address."""
    if not cards() or (found := cuda_device(index)) is None:
        return None
    cuda, device = found
    if cuda.cuDeviceGetPCIBusId(address := ctypes.create_string_buffer(32), 32, device):
        return None
    return _ask(lambda nvml: Card(nvml.nvmlDeviceGetHandleByPciBusId(address.value)))


def cuda_device(index: int) -> tuple[ctypes.CDLL, ctypes.c_int] | None:
    """The driver's library and its handle for cuda:`index`, if there are both."""
    try:
        cuda, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    return None if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), index) else (cuda, device)


def driver_version() -> str | None:
    return _ask(lambda nvml: str(nvml.nvmlSystemGetDriverVersion()))


def nvidia_gpus() -> list[dict[str, str]]:
    return [{"name": card.name or "NVIDIA GPU", "driver": driver_version() or "unknown"} for card in cards()]


def nvidia_gpu_name(index: int) -> str:
    card = card_at(index)
    return (card and card.name) or f"CUDA device {index}"


def no_cuda_because(cause: str, fix: str) -> str:
    """The message for missing CUDA. A new package is no fix on a machine with no GPU, so it says that first."""
    if cards():
        return f"{cause}. {fix}, or use device=cpu."
    return f"{cause}, and no NVIDIA driver answers here. Use device=cpu. With a GPU: {fix[0].lower()}{fix[1:]}."


def _ask(question: Callable[[Any], T]) -> T | None:
    if (nvml := _nvml()) is None:
        return None
    try:
        return question(nvml)
    except nvml.NVMLError:
        return None


@functools.cache
def _nvml() -> Any:
    try:
        # Most machines have no driver, and can skip the import.
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
