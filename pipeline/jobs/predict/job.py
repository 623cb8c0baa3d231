"""The predict job: a user's data in, one row of results out for each row."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pipeline.analysis.intervals import intervals_of
from pipeline.analysis.jackknife import with_costly_values
from pipeline.build.build import Build
from pipeline.cache.digest import as_values
from pipeline.cache.store import key_of
from pipeline.config.schema import PredictConfig
from pipeline.data.dataset import Dataset
from pipeline.data.subtitles import is_subtitles
from pipeline.errors import RequestError, RunError
from pipeline.files import write_json
from pipeline.jobs.base import Job
from pipeline.jobs.predict.delivery import Delivery, ToOutput
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.output import OutputFile
from pipeline.jobs.predict.parts.attempt import FolderPlan
from pipeline.jobs.predict.parts.folder import OutputFolder
from pipeline.jobs.predict.plan import Predicted, PredictPlan
from pipeline.jobs.predict.progress_folder import has_saved_rows, progress_folder
from pipeline.jobs.predict.row_files import FileJournal, check_folder
from pipeline.jobs.predict.row_index import WHOLE_JOB
from pipeline.jobs.predict.session import predict
from pipeline.jobs.predict.settings import deciding_settings
from pipeline.jobs.profile import add_profile, check_profile, require_profiler
from pipeline.jobs.ray.cluster import ClusterRequest, check_cluster
from pipeline.predictor.context import RunContext
from pipeline.process.parent import FreshCall
from pipeline.records.answers import keep_answers
from pipeline.records.parts import names_a_folder
from pipeline.records.row_scores import RowScores
from pipeline.records.run import ROW_SCORES_NAME, RunRecord, sections
from pipeline.tasks.base import Task
from pipeline.tasks.released import released_identity

log = logging.getLogger(__name__)

PROFILED_ROWS = 128
WARM_UP_ROWS = 16
# Hidden, so that names from the user's folder are not sent to a tracking server.
INPUT_FILES_NAME = ".input_files.json"


class Predict(PredictConfig, Job):
    exact_batches, takes_any_graph = False, True
    _built: Build | None = None

    @property
    def leaves_reading_to_workers(self) -> bool:
        return names_a_folder(self.output)

    def check(self, context: RunContext) -> None:
        if context.data is None:
            raise RequestError("job=predict needs data. Set data.path to a file, a folder or a glob.")
        if self.executor == "ray":
            check_cluster(self.address)
        elif self.address:
            raise RequestError("job.address names a Ray cluster. Add job.executor=ray, or remove it.")
        (self._output_folder(context) or self.output_file(context)).check(context.data)

    def check_task(self, context: RunContext) -> None:
        check_profile(context, self.profile)
        if folder := self._output_folder(context):
            folder.check_task(context.task)
        elif is_subtitles(self.output) and not context.task.gives_segments:
            raise RequestError(
                f"Subtitles come from the task transcribe, and this is {context.task.name}. "
                "End job.output with .parquet, .jsonl or .csv."
            )
        if files := context.task.file_column:
            check_folder(self.output_file(context).place, files[0])

    def earlier_int8(self, context: RunContext) -> dict[str, Any] | None:
        if not (self.update and context.config.precision == "int8"):
            return None
        if folder := self._output_folder(context):
            return marker.int8 if (marker := folder.marker()) else None
        with tempfile.TemporaryDirectory() as scratch:
            stored = self.output_file(context).earlier(Path(scratch), is_first_look=False)
        own = stored.get(context.record.step.get("name", WHOLE_JOB))
        return own.int8 if own else None

    def saved_rows(self, context: RunContext) -> Callable[[Build], bool] | None:
        home = progress_folder(self.output, context.config.output_dir, "")
        if context.config.precision != "int8" or context.record.step or not has_saved_rows(home):
            return None
        return lambda build: self._journal_of(context, context.prepared_task, build).has_rows()

    def get_ready(self, context: RunContext) -> None:
        """Open the model in a process of its own, where no conversion has touched the memory peak."""
        if self.profile:
            require_profiler(context.build.engine)
        self._keep_former_task(context)
        self._plan = plan = self._make_plan(context)
        self._built = context.build
        target = plan.build.target
        if self.executor == "ray":
            from pipeline.jobs.ray.driver import predict_on_ray

            request = ClusterRequest(self.address, context.number("threads"), context.number("streams"))
            self._call = FreshCall(predict_on_ray, plan, request, threads=1)
        else:
            threads = target.threads // plan.streams or 1
            self._call = FreshCall(predict, plan, threads=threads, spin=target.spin, as_sibling=True)
        self._call.until_it_asks()

    def run(self, context: RunContext) -> None:
        # A user's stage may have made or replaced the build.
        if self._built is not context.build:
            if self._built:
                self._call.abandon()
            self.get_ready(context)
        if not context.record.step:
            list_input_files(context.record, self._plan.data)
        try:
            plan, predicted, record = self._plan, self._call.result(), context.record
        except RunError as error:
            # Ray ends the process that has lost its cluster.
            if self.executor == "ray" and str(error).startswith("The worker exited"):
                raise RunError(f"{error} Is the cluster's head still up? Finished rows are kept.") from error
            raise
        record.engine.update(predicted.engine, copies_timed=True)
        if (plan.build.is_accelerated or plan.build.other_devices) and predicted.metrics["rows_computed"]:
            record.metrics.update(device_busy=_busy_share(predicted))
        record_results(record, predicted, plan.output if isinstance(plan, FolderPlan) else plan.delivery.output)
        if self.profile:
            add_profile(context, context.samples.checks(PROFILED_ROWS, plan.build.target.device, calibrated=False))
        warn_of_totals(plan.task, predicted)

    def output_file(self, context: RunContext) -> OutputFile:
        return OutputFile(self._settings, context.folder, context.number("threads"))

    def _output_folder(self, context: RunContext) -> OutputFolder | None:
        return OutputFolder(self._settings, context.folder) if names_a_folder(self.output) else None

    @property
    def _settings(self) -> PredictConfig:
        return PredictConfig(**{field.name: getattr(self, field.name) for field in fields(PredictConfig)})

    def _keep_former_task(self, context: RunContext) -> None:
        """A job that `task=auto` began as another task ends with that one's columns, and loses no rows."""
        if (former := context.prepared_task.former_task()) is None:
            return
        try:
            former.prepare(context.model, context.data)
        except RequestError:
            return
        if self._journal_of(context, former, context.build).has_rows():
            reason = f"This job's saved rows are those of the task {former.name}, so it goes on with that"
            log.warning("%s. To start afresh, set task=%s.", reason, context.task.name)
            context.task = context.prepared_task = former
            context.record.task.update(name=former.name, reason=reason)

    def _journal_of(self, context: RunContext, task: Task, build: Build) -> Journal:
        assert context.data is not None
        parts = [build.identity(), task.identity(), context.data.identity(), context.data.label_column]
        former = key_of(parts[0], released_identity(task), *parts[2:])
        return self._new_journal(context, task, key_of(as_values(parts)), former)

    def _make_plan(self, context: RunContext) -> PredictPlan | FolderPlan:
        build, data, task = context.build, context.data, context.prepared_task
        assert data is not None
        batching, device, skip_errors = context.batching, build.target.device, self.on_error == "skip"
        scorer = task.scorer(data, skip_errors) if data.label_column else None
        # Whole rows, such as recordings, all differ in length, and may take hours.
        warms_up = build.prepares_each_shape and not task.times_whole_rows
        warm_up = context.samples.checks(WARM_UP_ROWS, device, False) if warms_up else []
        journal, settings = self._journal_of(context, task, build), deciding_settings(context, task, scorer)
        build = replace(build, target=replace(build.target, spin=batching.is_slow))
        shared = build, task, batching, warm_up, skip_errors, scorer, data, context.streams_for(data.rows)
        if folder := self._output_folder(context):
            home = progress_folder(str(folder.place), context.config.output_dir, journal.key)
            return FolderPlan(*shared, folder, journal.key, settings, build.notes.get("int8"), home)
        return PredictPlan(*shared, self._delivery(context, journal, settings))

    def _delivery(self, context: RunContext, journal: Journal, settings: dict[str, str]) -> Delivery:
        return ToOutput(self.output_file(context), journal, settings, context.build.notes.get("int8"))

    def _new_journal(self, context: RunContext, task: Task, key: str, former: str) -> Journal:
        """`former` is the key that the first release gave the same job."""
        home, former_home = (progress_folder(self.output, context.config.output_dir, each) for each in (key, former))
        if task.file_column:
            return FileJournal(home, key, self.output_file(context).place, *task.file_column)
        return Journal(home, key, Journal(former_home, former))


def _busy_share(predicted: Predicted) -> float:
    """The share of the job's time that its streams spent in calls of the model. Otherwise they waited for the host."""
    metrics = predicted.metrics
    return float(min(1, metrics["infer_s"] / predicted.engine["streams"] / metrics["predict_s"]))


def list_input_files(record: RunRecord, data: Dataset) -> None:
    if not data.is_one_file:
        taken = list(map(data.selection.name_of, data.files))
        write_json(record.folder / INPUT_FILES_NAME, {"taken": taken, "left_out": data.selection.left_out})


def warn_of_totals(task: Task, predicted: Predicted) -> None:
    for total in task.totals.values():
        if total.warning and (count := predicted.metrics.get(total.metric)):
            log.warning(total.warning, count)


def keep_row_scores(record: RunRecord, rows: RowScores | None) -> None:
    if rows is not None and (intervals := intervals_of(rows := with_costly_values(rows), record.metrics)):
        rows.save(record.folder / ROW_SCORES_NAME)
        record.intervals.update(intervals)


def record_results(record: RunRecord, predicted: Predicted, output: OutputFile | OutputFolder) -> None:
    record.metrics.update(predicted.metrics)
    if predicted.output_sha256:
        record.data.update(output=str(output.place), output_sha256=predicted.output_sha256)
    record.workers, record.label_counts = sections(predicted.workers), sections(predicted.label_counts)
    keep_answers(record, predicted.answers)
    keep_row_scores(record, predicted.row_scores)
    if failed := predicted.metrics["rows_failed"]:
        write_json(record.folder / "failures.json", predicted.failures)
        first = "row {row}: {error}".format_map(predicted.failures[0])
        log.warning("Failed rows: %d, with no result. The first is %s.", failed, first)
