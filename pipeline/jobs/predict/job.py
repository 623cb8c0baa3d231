"""The predict job: a user's data in, one row of results out for each row."""

import logging
import sys
import tempfile
from pathlib import Path

from pipeline.build.graph import Graph
from pipeline.build.inputs import fixed_batch_of
from pipeline.cache.store import key_of
from pipeline.config.schema import PredictConfig
from pipeline.data.writers import writer_for
from pipeline.errors import RequestError
from pipeline.files import user_path, write_json
from pipeline.jobs.base import Job
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.quality import read_labels
from pipeline.jobs.predict.session import PredictPlan, predict, refuse_to_replace
from pipeline.runs.context import RunContext
from pipeline.runs.process import in_fresh_process
from pipeline.runs.record import PREDICTIONS_NAME
from pipeline.tasks.batches import Batching

log = logging.getLogger(__name__)

# With fewer rows than this for each stream, one wide stream finishes sooner.
ROWS_PER_STREAM = 16


class Predict(PredictConfig, Job):
    exact_batches = False

    def check(self, context: RunContext) -> None:
        output = self._output(context)
        writer_for(output)
        if context.data is None:
            raise RequestError("job=predict needs data. Set data.path to a file, a folder or a glob.")
        if output.exists() and any(output.samefile(file) for file in context.data.files):
            raise RequestError(f"job.output {output} is the input. Choose another name.")
        if output.is_dir():
            raise RequestError(f"job.output {output} is a folder. Name a file.")
        refuse_to_replace(output, self.overwrite)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output.parent).close()
        except OSError as error:
            raise RequestError(f"Cannot write to {output.parent}: {error.strerror}. Change job.output.") from error

    def run(self, context: RunContext) -> None:
        plan, record = self._plan(context), context.record
        # Only a worker that has converted or verified nothing has a memory peak that is the model's own.
        if Graph.ever_opened or "torch" in sys.modules:
            predicted = in_fresh_process(predict, plan, threads=plan.build.target.threads // plan.streams)
        else:
            predicted = predict(plan)
        context.waited_s += predicted.waited_s
        record.metrics.update(predicted.metrics)
        record.engine.update(predicted.engine)
        record.data.update(output=str(plan.output))
        if failed := predicted.metrics["rows_failed"]:
            write_json(context.folder / "failures.json", predicted.failures)
            first = predicted.failures[0]
            log.warning(
                "Failed rows: %d, with no result. The first is row %s: %s.", failed, first["row"], first["error"]
            )
        if truncated := predicted.metrics.get("rows_truncated"):
            log.warning("Rows cut to the length limit: %d. Split long texts to use all of them.", truncated)

    def _plan(self, context: RunContext) -> PredictPlan:
        build, data, task, output = context.build, context.data, context.prepared_task, self._output(context)
        assert data is not None
        skip_errors = self.on_error == "skip"
        key = key_of(build.identity(), task.identity(), data.identity(), data.label_column)
        # With no job.output the file goes in the run's own folder, where a later run could not look.
        home = user_path(context.config.output_dir) / ".partial" / key[:32]
        if self.output:
            home = output.with_name(f".{output.name}.partial")
        parallel = build.engine.best_streams(build.target)
        return PredictPlan(
            build=build,
            task=task,
            data=data,
            batching=Batching.for_device(
                build.target.device, context.number("batch_size"), fixed_batch_of(build.inputs)
            ),
            streams=context.number("streams") or (parallel if data.rows >= ROWS_PER_STREAM * parallel else 1),
            journal=Journal(home, key),
            output=output,
            overwrite=self.overwrite,
            skip_errors=skip_errors,
            escape_formulas=self.escape_formulas,
            classes=read_labels(data, task.class_names(), skip_errors),
        )

    def _output(self, context: RunContext) -> Path:
        return user_path(self.output) if self.output else context.folder / PREDICTIONS_NAME
