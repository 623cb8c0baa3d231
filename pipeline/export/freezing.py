"""The worker that makes a run's build again, sees that it is the same, and freezes it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from pipeline.data.dataset import Dataset
from pipeline.data.rows import plain_name
from pipeline.errors import RequestError
from pipeline.export.freeze import freeze
from pipeline.export.rebuild import RULES_NAME, Original
from pipeline.files import write_json
from pipeline.jobs.base import Job
from pipeline.jobs.chain.step import PredictStep, StepContext
from pipeline.predictor.context import RunContext
from pipeline.records.run import STEPS_FOLDER, RunRecord, Section
from pipeline.replay.unchanged import require_same_digests
from pipeline.runs.worker import run_in

NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?|true|false|nan", re.IGNORECASE)
Order = Mapping[str, Mapping[str, Any]]


class FreezeJob(Job):
    """Stands in for the run's job. It has the gate take the batches that it took then."""

    def __init__(self, context: RunContext, original: Original, folder: Path) -> None:
        self.exact_batches, self.takes_any_graph = context.job.exact_batches, context.job.takes_any_graph
        self.rows_come_later = "path" in original.run.data
        self._original, self._folder = original, folder

    def check_task(self, context: RunContext) -> None:
        _require_same_model(context, self._original)

    def earlier_int8(self, context: RunContext) -> dict[str, Any] | None:
        return cast(Section | None, self._original.part(context.record).build.get("int8"))

    def run(self, context: RunContext) -> None:
        _require_same_build(context.record, self._original)
        inputs = freeze(context, self._folder).inputs.names
        context.record.data.update(numbers=_of_numbers(context.data, inputs) if len(inputs) > 1 else [])


class FreezeStep(PredictStep):
    """A step that also predicts its rows, since the later steps are gated on those results."""

    freezing: FreezeJob

    def check_task(self, context: RunContext) -> None:
        super().check_task(context)
        self.freezing.check_task(context)

    def earlier_int8(self, context: RunContext) -> dict[str, Any] | None:
        return self.freezing.earlier_int8(context)

    def run(self, context: RunContext) -> None:
        super().run(context)
        self.freezing.run(context)
        write_json(context.folder / RULES_NAME, rules := self._rules(context))
        source = self.chain.data
        context.record.data.numbers.extend(_of_numbers(source, [n for n in rules["where"] if n in source.schema.names]))

    def _rules(self, context: RunContext) -> dict[str, Any]:
        """The fields of its `StepRules`, with each column under its true name."""
        assert context.data is not None
        earlier, read = self.chain.before(self.name), set(context.data.schema.names)
        results = {plain_name(name): name for step in earlier for name in step.columns}
        (asked,) = (step.where for step in self.chain.steps if step.name == self.name)
        where = {self.chain.data.find_column(name) or results[plain_name(name)]: asked[name] for name in asked}
        return {"name": self.name, "where": where, "reads": [step.name for step in earlier if read & {*step.columns}]}


def freeze_run(config: Section, order: Order, record: RunRecord, original: Original, data: Path) -> None:
    context = RunContext(config, record)
    context.job = FreezeJob(context, original, data)
    run_in(context, order)


def freeze_step(
    config: Section, order: Order, record: RunRecord, chain: bytes, shared: None, original: Original, data: Path
) -> None:
    context, job = StepContext(config, record, chain, shared), FreezeStep(**config.job)
    vars(job).update(vars(context.job))
    (data / STEPS_FOLDER).mkdir(parents=True, exist_ok=True)
    job.freezing = FreezeJob(context, original, data / STEPS_FOLDER / job.name)
    context.job = job
    run_in(context, order)


def _of_numbers(data: Dataset | None, names: list[str]) -> list[str]:
    """The columns, such as a group's id, that hold numbers or booleans. In a CSV file those are text."""
    if not (data and data.rows):
        return []
    rows = next(data.windows())
    return [name for name in names if all(NUMBER.fullmatch(str(cell or 0)) for cell in rows.values(name))]


def _require_same_model(context: RunContext, original: Original) -> None:
    record, run = context.record, original.run
    then, now = original.part(record).task.get("name"), record.task.name
    if then not in (None, now):
        raise RequestError(
            f"Run {run.id} had the task {then}, and today's input makes it {now}. Set data.path to rows like the run's."
        )
    step = f"steps.{record.step.name}." if record.step else ""
    require_same_digests(run, {f"{step}model": record.model.sha256}, original.config)
    has_other_files = original.part(record).data.get("files_sha256") != record.data.get("files_sha256")
    if has_other_files and context.config.task.get("json_schema") and f"{step}task.json_schema" not in original.given:
        raise RequestError(
            f"The schema of run {run.id} has changed. Restore it, or name it in {step}task.json_schema=."
        )


def _require_same_build(now: RunRecord, original: Original) -> None:
    then, run = original.part(now), original.run
    if original.is_overridden(now):
        return
    pairs = {
        "engine": [str(each.engine.get("name")) for each in (then, now)],
        "device": [str(each.device.get("resolved")).partition(":")[0] for each in (then, now)],
        "precision": [str(each.engine.get("precision")) for each in (then, now)],
    }
    for key, (had, has) in pairs.items():
        if had != has:
            raise RequestError(
                f"Run {run.id} had the {key} {had}, and here it would be {has}. Choose with {key}={had} or {key}={has}."
            )
    earlier, int8 = (each.build.get("int8", {}) for each in (then, now))
    if any(int8.get(key) != value for key, value in earlier.items() if key != "checksum"):
        raise RequestError(
            f"The int8 build of run {run.id} cannot be made again: it has left the cache, and the rows, the CPU or "
            "a library have changed. To export a new one that passes the gate, add precision=int8."
        )
