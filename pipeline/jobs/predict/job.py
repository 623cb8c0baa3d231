"""The predict job: a user's data in, one row of results out for each row."""

import logging
from dataclasses import replace
from pathlib import Path

from pipeline.build.build import Build
from pipeline.build.inputs import fixed_batch_of
from pipeline.build.text_build import TextBuild
from pipeline.cache.store import key_of
from pipeline.cluster.request import Wanted, check_cluster
from pipeline.config.schema import PredictConfig
from pipeline.errors import RequestError, RunError
from pipeline.files import is_uri, user_path, write_json
from pipeline.jobs.answers import keep_answers
from pipeline.jobs.base import Job
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.output import check_output
from pipeline.jobs.predict.plan import PredictPlan
from pipeline.jobs.predict.quality import read_labels
from pipeline.jobs.predict.session import predict
from pipeline.jobs.profile import add_profile, refuse_to_profile_text, require_profiler
from pipeline.runs.context import RunContext
from pipeline.runs.process import FreshCall
from pipeline.runs.record import PREDICTIONS_NAME, sections
from pipeline.tasks.batches import Batching

log = logging.getLogger(__name__)

# With fewer rows than this for each stream, one wide stream finishes sooner.
ROWS_PER_STREAM = 16
PROFILED_ROWS = 128
WARM_UP_ROWS = 16


class Predict(PredictConfig, Job):
    exact_batches = False
    _built: Build | None = None

    def check(self, context: RunContext) -> None:
        if context.data is None:
            raise RequestError("job=predict needs data. Set data.path to a file, a folder or a glob.")
        if self.executor == "ray":
            check_cluster(self.address)
        elif self.address:
            raise RequestError("job.address names a Ray cluster. Add job.executor=ray, or remove it.")
        check_output(self._output(context), context.data, self.overwrite)

    def check_task(self, context: RunContext) -> None:
        refuse_to_profile_text(context, self.profile)

    def get_ready(self, context: RunContext) -> None:
        """The model opens in a process of its own, where no conversion has touched the memory peak."""
        if self.profile:
            require_profiler(context.build.engine)
        self._plan = plan = self._make_plan(context)
        self._built = context.build
        target = plan.build.target
        if self.executor == "ray":
            from pipeline.cluster.driver import predict_on_ray

            wanted = Wanted(self.address, context.number("threads"), context.number("streams"))
            self._call = FreshCall(predict_on_ray, plan, wanted, threads=1)
        else:
            self._call = FreshCall(predict, plan, threads=target.threads // plan.streams or 1, spin=target.spin)
        self._call.until_it_asks()

    def run(self, context: RunContext) -> None:
        # A user's stage may have made or replaced the build.
        if self._built is not context.build:
            if self._built:
                self._call.abandon()
            self.get_ready(context)
        context.wait_for_quiet()
        try:
            plan, predicted, record = self._plan, self._call.result(), context.record
        except RunError as error:
            # Ray ends the process that has lost its cluster.
            if self.executor == "ray" and str(error).startswith("The worker exited"):
                raise RunError(f"{error} Is the cluster's head still up? Finished rows are kept.") from error
            raise
        record.metrics.update(predicted.metrics)
        record.engine.update(predicted.engine, copies_timed=True)
        record.data.update(output=plan.upload_to or str(plan.output), output_sha256=predicted.output_sha256)
        record.workers = sections(predicted.workers)
        keep_answers(record, predicted.answers)
        if self.profile:
            add_profile(context, context.samples.checks(PROFILED_ROWS, plan.build.target.device, calibrated=False))
        if failed := predicted.metrics["rows_failed"]:
            write_json(context.folder / "failures.json", predicted.failures)
            first = predicted.failures[0]
            log.warning(
                "Failed rows: %d, with no result. The first is row %s: %s.", failed, first["row"], first["error"]
            )
        if truncated := predicted.metrics.get("rows_truncated"):
            log.warning("Rows cut to the length limit: %d. Split long texts to use all of them.", truncated)
        if unfinished := predicted.metrics.get("rows_unfinished"):
            log.warning(
                "Replies that ran out of tokens: %d. Raise task.max_new_tokens, as far as the context allows.",
                unfinished,
            )

    def _make_plan(self, context: RunContext) -> PredictPlan:
        build, data, task, output = context.build, context.data, context.prepared_task, self._output(context)
        assert data is not None
        skip_errors = self.on_error == "skip"
        key = key_of(build.identity(), task.identity(), data.identity(), data.label_column)
        # With no job.output the file goes in the run's own folder, where a later run could not look.
        home = user_path(context.config.output_dir) / ".partial" / key[:32]
        if isinstance(output, str):
            home = home.with_name(key_of(output)[:32])
        elif self.output:
            home = output.with_name(f".{output.name}.partial")
        ceiling, device = context.number("batch_size"), build.target.device
        # Decoding is bound by memory, so a batch helps it and a second stream does not. Its threads meet at every
        # operator, and have no other work to starve.
        generates = isinstance(build, TextBuild)
        parallel = 1 if generates else build.engine.best_streams(build.model, build.target)
        return PredictPlan(
            build=replace(build, target=replace(build.target, spin=generates)),
            task=task,
            data=data,
            batching=Batching.for_generation(device, ceiling)
            if generates
            else Batching.for_model(context.model.weights, device, ceiling, fixed_batch_of(build.inputs)),
            streams=context.number("streams") or (parallel if data.rows >= ROWS_PER_STREAM * parallel else 1),
            journal=Journal(home, key),
            warm_up=context.samples.checks(WARM_UP_ROWS, device, False)
            if build.prepares_each_shape and not generates
            else [],
            output=output if isinstance(output, Path) else home / f"output{Path(output).suffix}",
            upload_to=output if isinstance(output, str) else None,
            overwrite=self.overwrite,
            skip_errors=skip_errors,
            escape_formulas=self.escape_formulas,
            classes=read_labels(data, task.class_names(), skip_errors),
        )

    def _output(self, context: RunContext) -> Path | str:
        if self.output and is_uri(self.output):
            return self.output
        return user_path(self.output) if self.output else context.folder / PREDICTIONS_NAME
