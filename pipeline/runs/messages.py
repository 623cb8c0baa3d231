"""What the worker tells the parent while the stages run."""

import time
from dataclasses import dataclass
from typing import Any

from pipeline.runs.process import Question, hear_parent, tell_parent


@dataclass(frozen=True)
class StageStarted:
    name: str


@dataclass(frozen=True)
class Findings:
    """The worker's copy of the record, as plain data."""

    record: dict[str, Any]


@dataclass(frozen=True)
class QuietWanted(Question):
    """The worker waits for an answer before it starts a clock."""


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    #: Rows a second, not counting rows that an earlier attempt did.
    rate: float


def wait_for_quiet() -> float:
    """Return, with the seconds it took, once the parent and MLflow have nothing left to do."""
    start = time.perf_counter()
    tell_parent(QuietWanted())
    hear_parent()
    return time.perf_counter() - start
