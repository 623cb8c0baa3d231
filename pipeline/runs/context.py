"""What a stage is given."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.build.build import Build
from pipeline.build.inputs import InputHints, batch_size_of, complete_specs, fixed_batch_of
from pipeline.build.samples import Samples, SyntheticSamples
from pipeline.config.schema import DataConfig
from pipeline.config.targets import instantiate
from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.model import Model
from pipeline.runs.messages import wait_for_quiet
from pipeline.runs.record import RunRecord, Section
from pipeline.tasks.base import Task
from pipeline.tasks.samples import TaskSamples

if TYPE_CHECKING:
    from pipeline.jobs.base import Job

MADE_BY = {"model": "load", "task": "load", "build": "build"}


@dataclass
class RunContext:
    #: Fully resolved, secrets included; keys also read as attributes.
    config: Section
    record: RunRecord
    #: The parent decides when a benchmark times and how often, so that it can take turns with others.
    paced: bool = False

    if TYPE_CHECKING:
        model: Model = NotImplemented
        task: Task = NotImplemented
        #: `build.open()` gives the Graph.
        build: Build = NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name in MADE_BY:
            raise RequestError(f"This stage needs the {MADE_BY[name]} stage before it. Check the order of `stages`.")
        return object.__getattribute__(self, name)

    @property
    def folder(self) -> Path:
        return self.record.folder

    @cached_property
    def job(self) -> Job:
        job: Job = instantiate(self.config.job, "job")
        return job

    @cached_property
    def data(self) -> Dataset | None:
        return Dataset(DataConfig(**self.config.data)) if self.config.data.path else None

    @cached_property
    def prepared_task(self) -> Task:
        """Preparing can mean building a tokenizer, which a run on synthetic inputs may never need."""
        self.task.prepare(self.model, self.data)
        return self.task

    @cached_property
    def hints(self) -> InputHints:
        given = InputHints(self.config.data.shapes, self.config.data.dtypes, self.config.data.sequence_length)
        return self.prepared_task.hints(given) if self.data else given

    @cached_property
    def samples(self) -> Samples:
        """The user's rows, else the task's own, else noise."""
        inputs, asked = complete_specs(self.model, self.hints), self.number("batch_size")
        exact = batch_size_of(inputs, self.hints, asked) if self.job.exact_batches else None
        try:
            if self.data or self.prepared_task.natural_rows() is not None:
                return TaskSamples(
                    self.prepared_task, self.data, exact, asked, fixed_batch_of(inputs), self.model.weights
                )
        except UnsupportedError:
            # With no data, a model whose text or images we cannot prepare can still be timed.
            if self.data:
                raise
        return SyntheticSamples(inputs, self.hints, asked)

    def number(self, key: str) -> int | None:
        """A top-level setting that is a number or `auto`."""
        return None if self.config[key] == "auto" else int(self.config[key])

    def wait_for_quiet(self, seconds: float = 0) -> None:
        """Return once the parent and MLflow have nothing left to do. Call it before timing for `seconds`."""
        wait_for_quiet(seconds)
