"""A chain's unfinished work. Each step has a journal, and when it has finished, a result file and a note on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.cache.store import key_of
from pipeline.jobs.predict.progress_folder import progress_folder


@dataclass(frozen=True)
class ChainFolder:
    home: Path

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """With no job.output, a command that is run again finds its folder by the input and the steps."""
        key = key_of(config["data"], config["steps"], config["precision"], config["engine"], config["device"])
        return cls(progress_folder(config["job"]["output"], config["output_dir"], key))

    def journal(self, step: str) -> Path:
        return self.home / "steps" / step

    def results(self, step: str) -> Path:
        return self.home / "results" / f"{step}.arrows"

    def note(self, step: str) -> Path:
        return self.results(step).with_suffix(".json")
