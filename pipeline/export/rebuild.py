"""From a run's record to its frozen builds, by way of an untracked run that freezes in place of executing."""

import glob
import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config.bundled import bundled_options
from pipeline.config.overrides import key_in
from pipeline.config.schema import PredictConfig
from pipeline.config.steps import merged, steps_in
from pipeline.config.targets import stage_order
from pipeline.errors import PipelineError, RequestError
from pipeline.files import is_uri, read_json, user_path
from pipeline.records.run import PREDICTIONS_NAME, RunRecord, Section, sections
from pipeline.records.steps import step_records, step_summaries
from pipeline.replay.restore import restore
from pipeline.runs.chain import ChainSupervisor
from pipeline.runs.launch import Launch
from pipeline.runs.supervisor import RunRequest, Supervisor

log = logging.getLogger(__name__)

#: In the folder of a step's run: which rows the step takes.
RULES_NAME = "rules.json"
#: A chain is run on its first rows: as many as the gate takes, and enough for each step to get a few.
CHAIN_ROWS, STEP_ROWS = 200, 32


@dataclass(frozen=True)
class Original:
    """The run that is exported."""

    run: RunRecord
    steps: Mapping[str, RunRecord]
    #: The config that builds it again, and the keys in it that this command has set.
    config: dict[str, Any]
    given: frozenset[str]

    def part(self, new: RunRecord) -> RunRecord:
        """What the run recorded where `new` stands now."""
        return self.steps[new.step.name] if new.step else self.run

    def is_overridden(self, new: RunRecord) -> bool:
        """Whether the command asks for another build than the run's."""
        step = f"steps.{new.step.get('name')}."
        return any(key.removeprefix(step).split(".")[0] in ("engine", "device", "precision") for key in self.given)


@dataclass(frozen=True)
class Rebuilt:
    #: The record of each build: by step, or under "" for one model.
    builds: dict[str, RunRecord]
    rules: list[dict[str, Any]]
    warnings: list[str]

    @property
    def numbers(self) -> list[str]:
        """The inputs in which the run's rows have numbers, though perhaps as text."""
        return [name for build in self.builds.values() for name in build.data.numbers]


@dataclass(frozen=True)
class FreezeRequest(RunRequest):
    arguments: tuple[Any, ...] = ()

    def call(self, config: Section, order: Mapping[str, Any], record: RunRecord) -> tuple[Any, ...]:
        return "pipeline.export.freezing:freeze_run", config, order, record, *self.arguments


def original_of(run: RunRecord, launch: Launch, trust: bool) -> Original:
    given, asked = frozenset(map(key_in, launch.overrides)), run
    if "job.on_error" in given and "on_error" not in run.config.get("job", {}):
        # A benchmark, such as a tuning's winner, has no such key.
        asked = replace(run, config=sections(run.config | {"job": asdict(PredictConfig())}))
    # Its digests are checked once the model is loaded. The input only feeds the gate, so it may have changed.
    config = restore(asked, launch, trust, check_digests=False).config
    steps = step_summaries(run) | step_records(run)
    _require_input(run, config, given)
    config["tracking"] = config["tracking"] | {"enabled": False}
    config["timeout_s"] = config["timeout_s"] if "timeout_s" in given else None
    if steps_in(config):
        config["job"] |= {"executor": "local", "address": None, "update": False, "profile": False}
        config["data"]["limit"] = config["data"]["limit"] if "data.limit" in given else _rows_for_chain(run, steps)
        for name, step in config["steps"].items():
            step["stages"] = _until_execute(merged(config["stages"], step.get("stages", {})), f"steps.{name}.")
    else:
        config["stages"] = _until_execute(config["stages"], "")
    return Original(run, steps, config, given)


def rebuild(original: Original, launch: Launch, data: Path) -> Rebuilt:
    """Freeze the run's build, or each step's, into `data`. The folder around that is for scratch."""
    config, scratch = original.config, data.parent
    supervisor: Supervisor
    if steps_in(config):
        config = config | {"job": config["job"] | {"output": str(scratch / PREDICTIONS_NAME)}}
        supervisor = chain = ChainSupervisor(RunRequest(config, scratch), launch.helpers)
        chain.step_call = ("pipeline.export.freezing:freeze_step", original, data)
    else:
        supervisor = Supervisor(FreezeRequest(config, scratch, arguments=(original, data)), launch.helpers)
    try:
        record = supervisor.run()
    except PipelineError as error:
        # Its log goes with the scratch folder.
        error.record = None
        raise
    steps, warnings = step_records(record), list(record.warnings)
    if record.data.get("sha256") not in (None, original.run.data.get("sha256")):
        warnings.append(f"The input is not the one that run {original.run.id} had, so the gate judged today's rows.")
    return Rebuilt(steps or {"": record}, [read_json(step.folder / RULES_NAME) for step in steps.values()], warnings)


def _require_input(run: RunRecord, config: dict[str, Any], given: frozenset[str]) -> None:
    path = config["data"]["path"]
    if not path:
        config["data"]["label"] = None
    elif "data.path" not in given and not is_uri(path):
        place = user_path(path)
        if not (place.exists() or next(glob.iglob(str(place), recursive=True), None)):  # noqa: PTH207
            built_in = "" if steps_in(config) else ", or use the task's built-in rows with data.path=null"
            raise RequestError(
                f"The input of run {run.id}, {path}, is gone. It names the model's columns, and the gate checks its "
                f"rows. Name any file with the same columns in data.path=FILE{built_in}."
            )


def _rows_for_chain(run: RunRecord, steps: Mapping[str, RunRecord]) -> int:
    total = int(run.data.rows)
    fewest = min(filter(None, (step.metrics.get("rows") for step in steps.values())), default=total)
    return min(total, max(CHAIN_ROWS, math.ceil(STEP_ROWS * total / fewest)))


def _until_execute(stages: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The stages, with those after `execute` turned off: they act on a job's output, which a model does not have."""
    order, ours = stage_order(stages), bundled_options("stages")
    names = list(order)
    last = next((name for name in names if ours.get(order[name]["_target_"]) == "execute"), None)
    if last is None:
        raise RequestError(f"The run's {prefix}stages lack `execute`, so it ran no job of ours. Export one that did.")
    later = names[names.index(last) + 1 :]
    for name in later:
        log.warning("warning: The stage %sstages.%s comes after the job, and is no part of the model.", prefix, name)
    return {**stages, **dict.fromkeys(later)}
