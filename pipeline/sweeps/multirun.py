"""A sweep, through Hydra's own multirun."""

import logging
import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.analysis.figures import higher_is_better, worst_value
from pipeline.analysis.text import one_line
from pipeline.cli.progress import status_lines
from pipeline.config.check import checked
from pipeline.config.rules import check_fields
from pipeline.config.schema import SweepConfig
from pipeline.config.sweep_loader import CASE, shared_value
from pipeline.errors import PipelineError, RequestError, suggest
from pipeline.runs.helpers import Helpers
from pipeline.runs.launch import Launch, job_overrides
from pipeline.runs.record import RunRecord, find_records
from pipeline.runs.supervisor import RunRequest, Supervisor
from pipeline.sweeps.gpus import own_gpu
from pipeline.sweeps.resume import Earlier, sweep_to_resume
from pipeline.sweeps.sweep import Sweep

log = logging.getLogger(__name__)

#: Holds an empty file `ID.STATUS` for each run that this attempt counts.
ATTEMPT = ".attempt"


def multirun(launch: Launch) -> Sweep:
    master = launch.compose(RunMode.MULTIRUN)
    _check_direction(master)
    sweep, helpers, earlier = _new_or_resumed(launch, master), launch.helpers, Earlier()
    launch.loader.sweep_name = sweep.folder.name
    cases = [f"{CASE}range({len(master.sweep.cases)})"] if master.sweep.cases else []
    trials = OmegaConf.select(master, "hydra.sweeper.n_trials")
    runner = JobRunner(sweep, earlier, launch.loader.shown, trials, helpers.import_paths, helpers)
    with sweep.held(helpers.tracker):
        shutil.rmtree(attempt := sweep.folder / ATTEMPT, ignore_errors=True)
        earlier.take_over(sweep, helpers)
        overrides = [*cases, *launch.overrides, "hydra.mode=MULTIRUN"]
        launch.hydra.multirun(launch.config_name, runner, overrides, with_log_configuration=False)
        counted = {marker.stem for marker in attempt.glob("*")}
        ids = [RunRecord.load(folder).id for folder in find_records(sweep.folder)]
        sweep.record.superseded = [our_id for our_id in ids if our_id not in counted]
        if (left := runner.total - len(counted)) > 0 and master.sweep.fail_fast:
            sweep.record.warnings.append(f"Jobs not run after the failure: {left}. Go on with sweep.resume=true.")
    return sweep


def _new_or_resumed(launch: Launch, master: DictConfig) -> Sweep:
    root, resume = Path(master.hydra.sweep.dir), master.sweep.resume
    check_fields(SweepConfig, {"resume": resume}, "sweep.")
    tracking = {key: shared_value(master, f"tracking.{key}") for key in ("enabled", "uri", "experiment", "timeout_s")}
    # A name or tag that follows a swept value belongs to the jobs alone.
    given: Any = OmegaConf.to_container(master.tracking)
    tracking["tags"] = {key: value for key, value in given.get("tags", {}).items() if "${" not in str(value)}
    tracking["run_name"] = None if "${" in str(given.get("run_name")) else given.get("run_name")
    named = [f"--config-name={launch.config_name}"] if launch.config_name != "config" else []
    command = [*named, *launch.overrides]
    sweep = Sweep.new("sweep", root, command, {"tracking": tracking, "output_dir": master.output_dir})
    if old := sweep_to_resume(root, command, resume):
        log.info("Resuming %s. For a new sweep, add sweep.resume=false.", old.folder.name)
        record = sweep.record
        record.id, record.folder, record.started, record.superseded = old.id, old.folder, old.started, old.superseded
        if old.status == "running":
            old.status = "killed"
            old.save()
    elif resume is True:
        log.info("No sweep like this one is in %s, so a new one starts.", root)
    return sweep


def _check_direction(master: DictConfig) -> None:
    """An optimising sweeper that faces the wrong way would seek out the failures."""
    direction = OmegaConf.select(master, "hydra.sweeper.direction")
    wanted = "maximize" if higher_is_better(master.objective) else "minimize"
    if direction is not None and getattr(direction, "name", direction) != wanted:
        raise RequestError(f"objective={master.objective} needs hydra.sweeper.direction={wanted}. Add that.")


@dataclass
class JobRunner:
    """Hydra's task function. It never raises a run's error, so one bad job does not end a sweep."""

    sweep: Sweep
    earlier: Earlier
    shown: Collection[object]
    trials: int | None
    import_paths: Sequence[str]
    helpers: Helpers | None
    _seconds: list[float] = field(default_factory=list)
    _launched: int = 0
    _shows_progress: bool = field(default_factory=lambda: log.isEnabledFor(logging.INFO))

    def __getstate__(self) -> dict[str, Any]:
        # A launcher may move the job to another process, which then starts its own helpers.
        return {**vars(self), "helpers": None}

    @property
    def total(self) -> int:
        return self.trials or len(self.shown) - self._launched

    def __call__(self, composed: DictConfig) -> float:
        self._launched += 1
        config, attempt = checked(composed), self.sweep.folder / ATTEMPT
        worst = worst_value(config["objective"])
        if config["sweep"]["fail_fast"] and any(attempt.glob("*.failed")):
            return worst
        with ExitStack() as stack:
            if self._shows_progress and not self.helpers:
                stack.enter_context(status_lines())
            if not self.helpers:
                stack.enter_context(own_gpu(config, job_overrides()))
            helpers = self.helpers or stack.enter_context(Helpers())
            helpers.import_paths = self.import_paths
            self.sweep.begin(helpers.tracker)
            record = self._reuse_or_run(config, helpers)
        attempt.mkdir(exist_ok=True)
        (attempt / f"{record.id}.{record.status}").touch()
        return float(record.metrics.get(config["objective"], worst)) if record.status == "finished" else worst

    def _reuse_or_run(self, config: dict[str, Any], helpers: Helpers) -> RunRecord:
        hydra, overrides = HydraConfig.get(), job_overrides()
        number, total = hydra.job.num, max(self.total, hydra.job.num + 1)
        own = " ".join(text.lstrip("+") for text in overrides if text not in self.sweep.record.overrides)
        if record := self.earlier.claim(config, helpers):
            log.info("[%d/%d] %s: already done", number + 1, total, own)
            return record
        log.info("[%d/%d] %s%s", number + 1, total, own, self._time_left(total - number))
        folder, start = Path(hydra.runtime.output_dir), time.monotonic()
        request = RunRequest(config, folder, overrides, self.sweep.record.id, number, on_finished=_check_objective)
        supervisor = Supervisor(request, helpers)
        try:
            supervisor.run()
            self._seconds.append(time.monotonic() - start)
        except PipelineError:
            pass
        log.info("  %s", one_line(supervisor.record))
        return supervisor.record

    def _time_left(self, jobs: int) -> str:
        if not self._seconds:
            return ""
        # The median, since a job that had to build says little about the rest.
        typical = sorted(self._seconds)[(len(self._seconds) - 1) // 2]
        return f" (about {timedelta(seconds=round(typical * jobs))} left)"


def _check_objective(record: RunRecord) -> None:
    if (objective := record.config.objective) not in record.metrics:
        record.warnings.append(f"The objective '{objective}' was not measured. {suggest(objective, record.metrics)}")
