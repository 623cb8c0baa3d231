"""The parent's side of one run: it owns the folder, the record and the MLflow run, however the worker ends."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from pipeline.config.schema import BufferConfig
from pipeline.config.secrets import Secrets
from pipeline.config.targets import stage_order
from pipeline.errors import PipelineError, RunError, UnsupportedError
from pipeline.runs.environment import describe_environment
from pipeline.runs.log import Capture, RunLog
from pipeline.runs.messages import Findings, Progress, QuietWanted, StageStarted
from pipeline.runs.process import Child, Note, Outcome
from pipeline.runs.record import LOG_NAME, RunRecord, sections
from pipeline.tracking.store import Destination
from pipeline.tracking.tracker import Tracker, TrackingError

log = logging.getLogger(__name__)

WORKER_SECTIONS = ("device", "engine", "model", "task", "data", "build", "stages", "metrics", "profile")


@dataclass(frozen=True)
class RunRequest:
    config: dict[str, Any]
    #: The run's folder is made inside this one.
    parent_folder: Path
    overrides: Sequence[str] = ()
    import_paths: Sequence[str] = ()
    sweep_id: str | None = None
    number: int | None = None


def folder_lock(folder: Path) -> FileLock:
    """Held while a command works on the run, which is how `sync` tells a live run from an abandoned one."""
    return FileLock(folder / ".lock")


def timestamped(name: str) -> str:
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"


class Supervisor:
    def __init__(self, request: RunRequest, tracker: Tracker) -> None:
        self._request, self._tracker = request, tracker
        self._secrets = Secrets.found_in(request.config)
        self._destination = Destination.from_config(request.config)
        self._order = stage_order(request.config["stages"])
        self._stage, self._stage_began = next(iter(self._order), "load"), time.perf_counter()
        self.record = record = RunRecord(
            sweep_id=request.sweep_id,
            overrides=list(request.overrides),
            config=sections(self._secrets.mask_config(request.config)),
        )
        name = timestamped(record.id) if request.number is None else f"{request.number:03}_{record.id}"
        record.folder = request.parent_folder / name
        self._log = RunLog(record.folder / LOG_NAME, self._secrets)

    def run(self) -> RunRecord:
        """Return a finished record, or raise the run's error with the record on it."""
        record = self.record
        record.folder.mkdir(parents=True)
        with folder_lock(record.folder):
            try:
                self._begin()
                self._supervise()
                record.end("finished")
            except PipelineError as error:
                skipped = isinstance(error, UnsupportedError) and record.sweep_id
                failure = type(error)(self._secrets.mask_text(str(error)))
                failure.record = record
                record.end("skipped" if skipped else "failed", self._stage, str(failure))
                raise failure from None
            except KeyboardInterrupt as interrupt:
                record.end("killed", self._stage, f"Interrupted by {str(interrupt) or 'Ctrl-C'}.")
                raise
            except Exception as error:
                record.end("failed", self._stage, self._secrets.mask_text(f"{type(error).__name__}: {error}"))
                raise
            finally:
                self._finish()
        return record

    def _begin(self) -> None:
        record = self.record
        record.environment = sections(describe_environment())
        if self._destination:
            record.tracking.update(uri=self._secrets.mask_text(self._destination.uri))
        config_text = yaml.safe_dump(record.to_dict()["config"], sort_keys=False, allow_unicode=True)
        (record.folder / "config.yaml").write_text(config_text, encoding="utf-8")
        record.save()
        if self._destination:
            self._tracker.open(record, self._destination)
        else:
            self._tracker.stop()

    def _supervise(self) -> None:
        config, capture = sections(self._request.config), Capture()
        if config.model._target_ == BufferConfig._target_ and config.model.path is None:
            from pipeline.sources.local import store_standard_input

            config.model["path"] = str(store_standard_input())
        worker = Child(
            "pipeline.runs.worker:run_stages",
            config,
            self._order,
            self.record,
            output=capture.file,
            import_paths=self._request.import_paths,
        )
        with capture.file:
            try:
                with worker:
                    self._listen(worker, capture, config.timeout_s)
            finally:
                self._log.write(capture.take(everything=True))

    def _listen(self, worker: Child, capture: Capture, timeout_s: float | None) -> None:
        deadline = time.monotonic() + (timeout_s or 0)
        while True:
            try:
                message = worker.receive(max(0, deadline - time.monotonic()) if timeout_s else None)
            except TimeoutError:
                raise RunError(f"Timed out: the run passed timeout_s={timeout_s:g}. Raise it, or do less.") from None
            self._log.write(capture.take())
            match message:
                case StageStarted(name):
                    self._stage, self._stage_began = name, time.perf_counter()
                    self._log.write(f"== {name}\n")
                case Note(level, text):
                    self._note(level, text)
                case Progress():
                    log.info("%d of %d rows", message.done, message.total, extra={"progress": message})
                case Findings(found):
                    for section in WORKER_SECTIONS:
                        getattr(self.record, section).update(sections(self._secrets.mask_config(found[section])))
                    self.record.save()
                case QuietWanted():
                    asked = time.monotonic()
                    self._tracker.settle()
                    deadline += time.monotonic() - asked
                    worker.send(None)
                case Outcome(error=error):
                    if error:
                        raise error
                    return

    def _note(self, level: int, text: str) -> None:
        text = self._secrets.mask_text(text)
        self._log.write(f"{text}\n")
        if level < logging.WARNING:
            log.info("%s: %s", self._stage, text)
        elif text not in self.record.warnings:
            self.record.warnings.append(text)

    def _finish(self) -> None:
        record = self.record
        if record.error:
            record.stages.setdefault(self._stage, sections({"seconds": time.perf_counter() - self._stage_began}))
            self._log.write(f"{record.status} in {self._stage}: {record.error.message}\n")
        record.save()
        if self._destination:
            try:
                record.run_id = self._tracker.upload(record, self._destination)
            except TrackingError as error:
                self._note(
                    logging.WARNING,
                    f"Not in MLflow yet. {error} The run is safe on disk: upload it with `pipeline sync`.",
                )
            self._log.write(self._tracker.take_output())
            record.save()
