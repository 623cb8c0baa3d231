"""A benchmark whose calls may fail without ending it. Each timed process imports this, so it stays light."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from pipeline.tasks.workload import LoopWorkload

#: Present in the answer to a request that failed.
FAILED = ":failed"


class Failures(NamedTuple):
    """What became of one process's requests to a server."""

    timed: int
    failed: int
    failed_in_warm_up: int
    first_error: str | None


class FallibleWorkload(LoopWorkload, ABC):
    @abstractmethod
    def failures(self, calls: int) -> Failures:
        """Those among the last `calls`, and before them. Raises if none of the `calls` was answered."""

    @abstractmethod
    def latencies_ns(self, calls: int) -> list[int]:
        """Of those among the last `calls` that were answered."""
