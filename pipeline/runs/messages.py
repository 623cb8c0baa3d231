"""What the worker tells the parent while the stages run."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StageStarted:
    name: str


@dataclass(frozen=True)
class Findings:
    """The worker's copy of the record, as plain data."""

    record: dict[str, Any]


@dataclass(frozen=True)
class QuietWanted:
    """The worker waits for an answer before it starts a clock."""
