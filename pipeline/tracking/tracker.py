"""MLflow, kept in a helper process: it starts while the model loads, and a dead server cannot hold us."""

from dataclasses import dataclass
from typing import Self

from pipeline.errors import PipelineError, RunError
from pipeline.runs.log import Capture
from pipeline.runs.process import Child, Outcome
from pipeline.runs.record import RunRecord
from pipeline.tracking.store import Destination

# For importing MLflow, and for waiting on a local database that other commands are using.
LOCAL_PATIENCE_S = 180.0


class TrackingError(PipelineError):
    pass


@dataclass(frozen=True)
class Working:
    """The helper's next step may take this long."""

    limit_s: float


@dataclass(frozen=True)
class Reply:
    run_id: str = ""
    problem: str | None = None


class Tracker:
    """One helper serves every run of a command."""

    def __init__(self) -> None:
        self._helper: Child | None = None
        self._capture = Capture()
        self._awaited = False
        self._timed_out: Reply | None = None

    def open(self, record: RunRecord, destination: Destination) -> None:
        """Start the MLflow run, without waiting for it."""
        self._timed_out = None
        self._send(record, destination)

    def settle(self) -> Reply:
        """Wait until the helper is idle."""
        limit_s, reply = LOCAL_PATIENCE_S, Reply()
        while self._awaited and self._helper:
            try:
                message = self._helper.receive(limit_s)
            except TimeoutError:
                message = self._timed_out = Reply(problem=f"no answer in {limit_s:g} s (tracking.timeout_s)")
                self._stop()
            except RunError as death:
                message = Outcome(error=death)
            match message:
                case Working():
                    limit_s = message.limit_s
                case Reply():
                    reply, self._awaited = message, False
                case Outcome(error=error):
                    reply = Reply(problem=str(error).rstrip("."))
                    self._stop()
        return reply

    def upload(self, record: RunRecord, destination: Destination) -> str:
        """Fill and close the MLflow run, and return its id."""
        self.settle()
        # A server that has already kept this run waiting gets no second wait.
        reply, self._timed_out = self._timed_out, None
        if reply is None:
            self._send(record, destination)
            reply, self._timed_out = self.settle(), None
        if reply.problem:
            raise TrackingError(f"Tracking at {destination.uri} failed: {reply.problem}.")
        return reply.run_id

    def take_output(self) -> str:
        return self._capture.take()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._capture.file.close()

    def _send(self, record: RunRecord, destination: Destination) -> None:
        if self._helper is None:
            self._helper = Child("pipeline.tracking.upload:serve_uploads", output=self._capture.file)
        self._helper.send((record, destination))
        self._awaited = True

    def _stop(self) -> None:
        if self._helper:
            self._helper.close()
        self._helper, self._awaited = None, False
