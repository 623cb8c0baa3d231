"""Whether a runtime's error means that it ran out of memory. Most have no class of their own for that."""

import re

#: As torch, ONNX Runtime, XLA, OpenVINO, cuBLAS and cuDNN put it.
NO_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|can't allocate memory|failed to allocate|is smaller than requested bytes|bad_alloc"
    r"|failed to find a free memory block|resource_exhausted|_alloc(ation)?_failed",
    re.IGNORECASE,
)


def ran_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(NO_MEMORY.search(f"{type(error).__name__} {error}"))
