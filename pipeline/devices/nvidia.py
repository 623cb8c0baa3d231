"""NVIDIA GPUs as the driver lists them, whichever packages are installed."""

import functools
import subprocess


@functools.cache
def nvidia_gpus() -> list[dict[str, str]]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rpartition(", ") for line in listing.splitlines())
    return [{"name": name, "driver": driver} for name, _, driver in rows]


def nvidia_gpu_name(index: int) -> str:
    """CUDA and nvidia-smi may number cards differently, so a name is sure only where all cards share it."""
    names = {gpu["name"] for gpu in nvidia_gpus()}
    return names.pop() if len(names) == 1 else f"CUDA device {index}"


def no_cuda_because(cause: str, fix: str) -> str:
    """A new package is no fix on a machine with no GPU, so say that first."""
    if nvidia_gpus():
        return f"{cause}. {fix}, or use device=cpu."
    return f"{cause}, and no NVIDIA driver answers here. Use device=cpu. With a GPU: {fix[0].lower()}{fix[1:]}."
