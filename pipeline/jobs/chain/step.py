"""One step of a chain: a predict job that reads the earlier steps' results, and leaves its own to the later ones."""

import pickle
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.build.samples import Samples
from pipeline.config.steps import Step
from pipeline.data.dataset import Dataset
from pipeline.data.rows import plain_name
from pipeline.errors import RequestError
from pipeline.files import read_json, replacing, write_json
from pipeline.jobs.chain.finished import FinishedStep
from pipeline.jobs.chain.folder import ChainFolder
from pipeline.jobs.chain.step_data import StepData
from pipeline.jobs.predict.assembly import Assembly
from pipeline.jobs.predict.delivery import Delivery
from pipeline.jobs.predict.job import Predict
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.output import OutputFile
from pipeline.jobs.predict.result_file import writing
from pipeline.jobs.predict.row_files import FileJournal
from pipeline.jobs.predict.row_index import StoredResults
from pipeline.jobs.predict.settings import why_not_reusable
from pipeline.predictor.context import RunContext
from pipeline.records.run import RunRecord, Section
from pipeline.tasks.base import Task
from pipeline.tasks.samples import TaskSamples

FEW_ROWS = 16


@dataclass(frozen=True)
class Chain:
    """What all the steps of one run have in common."""

    data: Dataset
    output: OutputFile
    folder: ChainFolder
    steps: Sequence[Step]

    def before(self, name: str | None) -> list[FinishedStep]:
        """The steps before that one, or with None all of them."""
        names = [step.name for step in self.steps]
        return [
            FinishedStep(each, self.folder, self.output.place) for each in names[: names.index(name) if name else None]
        ]


@dataclass(frozen=True)
class ToLaterSteps(Delivery):
    chain: Chain
    name: str
    #: Where the jobs of a sweep that have this very step leave its results for each other.
    shared: Path | None

    def earlier(self) -> StoredResults | None:
        stored = self.output.earlier(self.chain.folder.home, is_first_look=not self.chain.before(self.name))
        if self.shared and (note := self.shared.with_suffix(".json")).is_file():
            theirs = read_json(note)
            if not why_not_reusable(theirs["settings"], self.settings):
                return StoredResults(self.shared, theirs["settings"], files=theirs["files"])
        return self._alike(stored, self.name)

    def needs_a_result(self, data: Dataset) -> bool:
        return data.rows == self.chain.data.rows

    def deliver(self, assembly: Assembly, data: Dataset) -> str:
        self._refuse_clashes(assembly.made)
        (file := self.chain.folder.results(self.name)).parent.mkdir(exist_ok=True)
        with replacing(file, drafts=self.journal.home) as draft, writing(draft) as keep:
            for _, stored in assembly.slices():
                keep(stored)
        journal = self.journal if isinstance(self.journal, FileJournal) else None
        files = journal and {"key": journal.key, "column": journal.column, "suffix": journal.suffix}
        note = {"settings": self.settings, "rows": data.rows, "made": assembly.made, "as_saved": assembly.as_saved}
        write_json(self.chain.folder.note(self.name), note | {"files": files, "int8": self.int8})
        if self.shared and not (theirs := self.shared.with_suffix(".json")).exists():
            with replacing(self.shared) as draft:
                shutil.copyfile(file, draft)
            write_json(theirs, {"settings": self.settings, "files": journal and journal.files})
        return ""

    def _refuse_clashes(self, made: list[str]) -> None:
        """The chain's check has done so already, unless only running the model shows its columns."""
        others = [
            *self.chain.data.schema.names,
            *(name for step in self.chain.before(self.name) for name in step.columns),
        ]
        for column in (f"{self.name}_{column}" for column in made):
            if plain_name(column) in map(plain_name, others):
                raise RequestError(f"There is already a column '{column}'. Rename it, or the step.")


class PredictStep(Predict):
    chain: Chain
    name: str
    shared: Path | None

    def check(self, context: RunContext) -> None:
        """The chain's output and cluster were checked before its first step."""

    def check_task(self, context: RunContext) -> None:
        super().check_task(context)
        source, output = self.chain.data, self.chain.output.place
        if context.task.file_column and source.media and not source.is_one_file and source.is_beside(output):
            raise RequestError("Its files would lie among the input's, and be read next time. Move job.output.")
        if context.data and not context.data.rows and context.task.wants() == "images":
            # int8 would want rows to calibrate on, and the build is needed only for the columns' types.
            context.config["precision"] = "auto"

    def output_file(self, context: RunContext) -> OutputFile:
        return self.chain.output

    def _keep_former_task(self, context: RunContext) -> None:
        """No release that chose another task had steps."""

    def _new_journal(self, context: RunContext, task: Task, key: str, former: str) -> Journal:
        home = self.chain.folder.journal(self.name)
        if task.file_column:
            return FileJournal(home, key, self.chain.output.place, *task.file_column, prefix=f"{self.name}_")
        return Journal(home, key)

    def _delivery(self, context: RunContext, journal: Journal, settings: dict[str, str]) -> Delivery:
        int8 = context.build.notes.get("int8")
        return ToLaterSteps(self.chain.output, journal, settings, int8, self.chain, self.name, self.shared)


class StepContext(RunContext):
    def __init__(self, config: Section, record: RunRecord, packed: bytes, shared: Path | None) -> None:
        """`packed` is the pickled `Chain`, from the worker that opened it."""
        super().__init__(config, record)
        self._chain: Chain = pickle.loads(packed)
        job = PredictStep(**config.job)
        job.chain, job.name, job.shared = self._chain, record.step.name, shared
        # The input is not listed again, so every step has the same rows.
        self.job, self.listing = job, None

    @cached_property
    def samples(self) -> Samples:
        """The task's own rows stand in where the step took only a few, and will mark all of those as bad."""
        samples, data = super().samples, self.data
        is_few = data.rows <= FEW_ROWS and data.rows < self._chain.data.rows and self.config.job.on_error == "skip"
        if is_few and isinstance(samples, TaskSamples) and samples.data and not samples.first_usable(FEW_ROWS):
            return self.samples_from(None)
        return samples

    @cached_property
    def data(self) -> Dataset:
        (step,) = (step for step in self._chain.steps if step.name == self.record.step.name)
        return StepData(self._chain.data, step, self._chain.before(step.name))
