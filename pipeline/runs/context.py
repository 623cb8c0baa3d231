"""What a stage is given."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.build.build import Build
from pipeline.build.inputs import InputHints
from pipeline.config.targets import instantiate
from pipeline.errors import RequestError
from pipeline.models.model import Model
from pipeline.runs.messages import QuietWanted
from pipeline.runs.process import hear_parent, tell_parent
from pipeline.runs.record import RunRecord, Section

if TYPE_CHECKING:
    from pipeline.jobs.base import Job


@dataclass
class RunContext:
    #: Fully resolved, secrets included; keys also read as attributes.
    config: Section
    record: RunRecord
    #: Time spent waiting for the parent, which no stage is charged for.
    waited_s: float = 0.0

    if TYPE_CHECKING:
        #: Set by the load stage.
        model: Model = NotImplemented
        #: Set by the build stage; `build.open()` gives the Graph.
        build: Build = NotImplemented

    def __getattr__(self, name: str) -> Any:
        if stage := {"model": "load", "build": "build"}.get(name):
            raise RequestError(f"This stage needs the {stage} stage to run before it. Check the order of `stages`.")
        raise AttributeError(name)

    @property
    def folder(self) -> Path:
        return self.record.folder

    @property
    def hints(self) -> InputHints:
        data = self.config.data
        return InputHints(data.shapes, data.dtypes, data.sequence_length)

    @cached_property
    def job(self) -> "Job":
        job: Job = instantiate(self.config.job, "job")
        return job

    def number(self, key: str) -> int | None:
        """A top-level setting that is a number or `auto`."""
        return None if self.config[key] == "auto" else int(self.config[key])

    def wait_for_quiet(self) -> None:
        """Return once the parent and MLflow have nothing left to do. Call it before timing anything."""
        start = time.perf_counter()
        tell_parent(QuietWanted())
        hear_parent()
        self.waited_s += time.perf_counter() - start
