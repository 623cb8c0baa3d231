"""Finding the sweep to go on with, and the jobs of it that need not run again."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import Timeout

from pipeline.cache.store import key_of
from pipeline.config.secrets import Secrets
from pipeline.config.settings import settings_of
from pipeline.errors import PipelineError
from pipeline.files import is_uri
from pipeline.records.run import RunRecord, SweepRecord, find_records, folder_lock, hardware_of
from pipeline.records.steps import digests_of
from pipeline.runs.cost import add_cost
from pipeline.runs.environment import describe_environment
from pipeline.runs.helpers import Helpers
from pipeline.runs.supervisor import for_worker
from pipeline.sweeps.sweep import Sweep
from pipeline.tracking.sync import close_if_abandoned, is_pending, upload_late
from pipeline.tracking.tracker import TrackingError

log = logging.getLogger(__name__)

PRICE = "price_per_hour"
INTERRUPTED = ("running", "killed")
NOT_DEFINING = ("sweep.resume", "sweep.fail_fast", "sweep.max_jobs", "timeout_s", PRICE)


def sweep_to_resume(root: Path, command: Sequence[str], resume: bool | str) -> SweepRecord | None:
    """The sweep to resume. `auto` takes the same command's last, if it was interrupted; True also a changed grid."""
    if not resume:
        return None
    earlier = []
    for file in root.glob(f"*/{SweepRecord.FILE}"):
        with suppress(PipelineError, Timeout), folder_lock(file.parent).acquire(blocking=False):
            earlier.append(SweepRecord.load(file))
    earlier = sorted((record for record in earlier if record.kind == "sweep"), key=lambda r: r.started, reverse=True)
    same = next((record for record in earlier if _defining(record.overrides) == _defining(command)), None)
    if resume == "auto":
        return same if same and same.status in INTERRUPTED else None
    return same or next((record for record in earlier if _keys(record.overrides) == _keys(command)), None)


def _defining(overrides: Sequence[str]) -> set[str]:
    return {text for text in overrides if not text.startswith(NOT_DEFINING)}


def _keys(overrides: Sequence[str]) -> set[str]:
    return {text.partition("=")[0] for text in _defining(overrides)}


@dataclass
class EarlierRuns:
    """The finished runs of earlier attempts."""

    runs: dict[str, list[RunRecord]] = field(default_factory=dict)
    _digests: dict[str, dict[str, str | None] | None] = field(default_factory=dict)

    def take_over(self, sweep: Sweep, helpers: Helpers) -> None:
        """Close and upload what a killed command left open."""
        destination = sweep.destination
        for record in map(_once_ended, find_records(sweep.folder)):
            close_if_abandoned(record)
            if destination and is_pending(record):
                try:
                    upload_late(record, destination, helpers.tracker)
                except TrackingError:
                    destination = None
            if record.status == "finished":
                self.runs.setdefault(_job_key(record.config), []).append(record)

    def claim(self, config: dict[str, Any], helpers: Helpers, here: dict[str, Any] | None = None) -> RunRecord | None:
        """A finished run that can stand for this job. `here` is its environment, on a cluster not the command's."""
        candidates = self.runs.get(_job_key(Secrets.found_in(config).mask_config(config)), [])
        # In a sweep over prices, each job takes its own run.
        for record in sorted(candidates, key=lambda run: run.config.get(PRICE) != config[PRICE]):
            is_current = _is_unchanged(record.environment, here or describe_environment()) and _has_output(record)
            if is_current and digests_of(record) == self._digests_now(config, helpers):
                candidates.remove(record)
                return _judged_anew(record, config)
        return None

    def _digests_now(self, config: dict[str, Any], helpers: Helpers) -> dict[str, str | None] | None:
        key = key_of([config.get(part) for part in ("model", "task", "data", "stages", "steps")])
        if key not in self._digests:
            try:
                # A wrong guess only runs the job again.
                self._digests[key] = helpers.call("pipeline.runs.worker:digests", for_worker(config), True)
            except PipelineError:
                # The job runs, and records the error as its own.
                return None
        return self._digests[key]


def _judged_anew(record: RunRecord, config: dict[str, Any]) -> RunRecord:
    """The run under this command's price and objective, which change none of its work."""
    if changed := {key: config[key] for key in (PRICE, "objective") if record.config.get(key) != config[key]}:
        record.config.update(changed)
        add_cost(record)
        record.save()
    return record


def _once_ended(folder: Path) -> RunRecord:
    """The run's record, once it has ended: a scheduler's job outlives the command that submitted it."""
    lock = folder_lock(folder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for %s, which is still running.", folder.name)
        lock.acquire()
    lock.release()
    return RunRecord.load(folder)


def _has_output(record: RunRecord) -> bool:
    if (output := record.data.get("output")) and "parts" in record.metrics:
        from pipeline.jobs.predict.parts.folder import is_whole
        from pipeline.jobs.predict.parts.place import Place

        with suppress(PipelineError):
            return is_whole(Place(output if is_uri(output) else Path(output)))
        return False
    if is_uri(output):
        from pipeline.data.objects import exists

        with suppress(PipelineError):
            return exists(str(output))
    return output is None or Path(output).exists()


def _job_key(config: dict[str, Any]) -> str:
    return key_of(settings_of({**config, PRICE: None}), config["job"].get("output"))


def _is_unchanged(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether hardware and packages are the same. A package that the run did not list is one that it did not use."""
    return hardware_of(then) == hardware_of(now) and bool(then.get("packages", {}).items() <= now["packages"].items())
