"""What a stage is given."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.build.build import Build
from pipeline.build.inputs import InputHints, batch_size_of, complete_specs, fixed_batch_of
from pipeline.build.samples import Samples, SyntheticSamples
from pipeline.config.schema import DataConfig
from pipeline.config.targets import instantiate, instantiate_stage, stage_order
from pipeline.data.dataset import Dataset
from pipeline.data.listing import Listing, Wants
from pipeline.errors import RequestError, UnsupportedError
from pipeline.files import user_path
from pipeline.models.model import Model
from pipeline.models.processing import PixelScaling, Postprocess
from pipeline.predictor.growth import grown
from pipeline.predictor.predictor import answer_with
from pipeline.process.child import wait_for_quiet
from pipeline.records.run import RunRecord, Section, sections
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching
from pipeline.tasks.samples import TaskSamples
from pipeline.tasks.workload import LoopWorkload, Workload, WorkloadRequest

MADE_BY = {"model": "load", "task": "load", "build": "build"}


class JobHooks:
    """What the load and build stages ask of a job. On its own it stands in where no job is to run."""

    #: Whether `batch_size` is the size of every batch, rather than a ceiling.
    exact_batches = True
    #: Whether it can run a decoder too. If not, `task=auto` gives it one forward pass of a language model.
    takes_any_graph = False
    #: Whether a caller will give rows to the open predictor, though the config names no data.
    rows_come_later = False

    @property
    def leaves_reading_to_workers(self) -> bool:
        return False

    def check(self, context: "RunContext") -> None:
        """Refuse a wrong request before any model is loaded."""

    def check_task(self, context: "RunContext") -> None:
        """Refuse what does not fit the model or the task, before anything is built."""

    def earlier_int8(self, context: "RunContext") -> dict[str, Any] | None:
        """The record's `build.int8` of the job whose results this one would keep."""
        return None

    def saved_rows(self, context: "RunContext") -> Callable[[Build], bool] | None:
        """If the job may have been interrupted, a test of whether a build made the rows that it saved."""
        return None

    def get_ready(self, context: "RunContext") -> None:
        """The last step of the build stage. What is done here overlaps MLflow's start-up."""


@dataclass
class RunContext:
    #: Fully resolved, secrets included; keys also read as attributes.
    config: Section
    record: RunRecord
    #: The parent decides when a benchmark times and how often, so that it can take turns with others.
    paced: bool = False
    #: Which files the task reads. The load stage sets it before it first uses `data`.
    wants: Wants = field(default=None, init=False)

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
    def job(self) -> JobHooks:
        job: JobHooks = instantiate(self.config.job, "job")
        return job

    @property
    def data_config(self) -> DataConfig:
        return DataConfig(**self.config.data)

    @cached_property
    def listing(self) -> Listing | None:
        return Listing(self.data_config, user_path(self.config.output_dir)) if self.config.data.path else None

    @cached_property
    def data(self) -> Dataset | None:
        return Dataset(self.data_config, self.wants, self.listing) if self.listing else None

    @cached_property
    def prepared_task(self) -> Task:
        """The task, prepared on first use. That can mean building a tokenizer, which noise does not need."""
        self.task.prepare(self.model, self.data)
        return self.task

    @cached_property
    def hints(self) -> InputHints:
        given = InputHints(self.config.data.shapes, self.config.data.dtypes, self.config.data.sequence_length)
        return self.prepared_task.hints(given) if self.data else given

    @cached_property
    def samples(self) -> Samples:
        """The user's rows, else the task's own, else noise. A step of a chain may be left with no rows."""
        return self.samples_from(self.data if self.data and self.data.rows else None)

    def samples_from(self, data: Dataset | None) -> Samples:
        inputs, asked = complete_specs(self.model, self.hints), self.number("batch_size")
        exact = batch_size_of(inputs, self.hints, asked) if self.job.exact_batches else None
        try:
            if data or self.prepared_task.natural_rows() is not None:
                task, fixed = self.prepared_task, fixed_batch_of(inputs)
                answer, skims = partial(answer_with, task), self.job.leaves_reading_to_workers
                return TaskSamples(task, data, exact, asked, fixed, self.model.weights, answer, skims)
        except UnsupportedError:
            # With no data, a model whose text or images we cannot prepare can still be timed.
            if self.data:
                raise
        return SyntheticSamples(inputs, self.hints, asked)

    def processing(self) -> tuple[PixelScaling | None, Postprocess | None]:
        """The parts of the task that are to run with the model. Noise is no image, so it needs no scaling."""
        if not (task := self.task).has_processing:
            return None, None
        # What the task refuses, it refuses again when it meets a row.
        with suppress(RequestError):
            if self.data:
                task = self.prepared_task
            elif self.job.rows_come_later:
                (task := copy.copy(task)).prepare(self.model, None)
            else:
                return None, task.postprocess(self.model)
            return task.pixel_scaling(), task.postprocess(self.model)
        return None, None

    @property
    def batching(self) -> Batching:
        """How the task cuts rows into batches for this build."""
        device, fixed = self.build.target.device, fixed_batch_of(self.build.inputs)
        usual = self.task.batching(self.model.weights, device, self.number("batch_size"), fixed)
        samples = self.samples if self.build.is_accelerated and self.data else None
        return grown(usual, self.build, samples) if isinstance(samples, TaskSamples) else usual

    def streams_for(self, rows: int) -> int:
        """The streams on which to predict so many rows: those asked for, else as many as the rows keep busy."""
        parallel = self.task.kind.best_streams(self.build.engine, self.build.model, self.build.target)
        return self.number("streams") or (parallel if rows >= self.batching.rows_per_stream * parallel else 1)

    def workload(self, batch_size: int, under_load: bool) -> Workload:
        """What the task has a benchmark time, noted in the record."""
        samples = self.samples if self.data or self.build.parts else None
        rows = samples.timed if isinstance(samples, TaskSamples) else None
        request = WorkloadRequest(batch_size, self.hints, self.config.seed, self.data, rows, under_load)
        workload = self.task.workload(self.build, request)
        self.record.data.update(workload.facts)
        self.record.engine.update(batch_size=batch_size)
        # A task would bring Arrow into the timed process.
        needs_task = under_load or self.build.parts or isinstance(workload, LoopWorkload)
        return workload if needs_task else replace(workload, task=None)

    def number(self, key: str) -> int | None:
        """A top-level setting that is a number or `auto`."""
        return None if self.config[key] == "auto" else int(self.config[key])

    def wait_for_quiet(self, seconds: float = 0) -> None:
        """Return once the parent and MLflow have nothing left to do. Call it before timing for `seconds`."""
        wait_for_quiet(seconds)


def context_with(
    part: str, config: dict[str, Any], for_callers_rows: bool = False, overrides: Sequence[str] = ()
) -> RunContext:
    """Run the config's stages, with no job, until the context has its `model` or its `build`."""
    context, job = RunContext(sections(config), RunRecord(overrides=list(overrides))), JobHooks()
    job.exact_batches = not for_callers_rows and context.job.exact_batches
    job.rows_come_later = for_callers_rows
    job.takes_any_graph, context.job = True, job
    for name, settings in stage_order(config["stages"]).items():
        if part not in vars(context):
            instantiate_stage(settings, f"stages.{name}")(context)
    return context
