"""A child process's side of its pipe, and the messages that it sends."""

import atexit
import faulthandler
import gc
import logging
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from pipeline.errors import PipelineError, RunError, brief
from pipeline.process.forks import ServerSpec, fork_on_request
from pipeline.process.garbage import USUAL_THRESHOLDS, collect_rarely


@dataclass(frozen=True)
class Note:
    """A line that the child logged."""

    level: int
    text: str


class Question:
    """A message whose sender waits for an answer."""


@dataclass(frozen=True)
class Outcome:
    """The child's last message."""

    value: Any = None
    error: PipelineError | None = None


@dataclass(frozen=True)
class ServerWanted:
    """A child's request for a fork server. The answer is its descriptor."""

    spec: ServerSpec


_parent: Connection | None = None
_sending = threading.Lock()
_waited_s = 0.0
_forked_from: ServerSpec | None = None


def tell_parent(message: Any) -> None:
    if _parent is not None:
        with _sending:
            _parent.send(message)


def hear_parent() -> Any:
    return _parent.recv() if _parent is not None else None


def ask_parent(question: Question) -> Any:
    global _waited_s
    start = time.perf_counter()
    tell_parent(question)
    answer = hear_parent()
    _waited_s += time.perf_counter() - start
    return answer


def working_clock() -> float:
    """Seconds, on a clock that stands still while we wait for the parent's answer."""
    return time.perf_counter() - _waited_s


def server_from_parent(spec: ServerSpec) -> int | None:
    tell_parent(ServerWanted(spec))
    return recv_handle(_parent) if _parent is not None else None


def own_server() -> ServerSpec | None:
    """The server that this process was forked from."""
    return _forked_from


def as_pipeline_error(error: BaseException) -> PipelineError:
    """Print the traceback, which goes to the run's log, and keep what is safe to pickle and short to read."""
    traceback.print_exception(error)
    if isinstance(error, PipelineError):
        # A subclass from elsewhere may not be importable in the parent.
        return next(kind for kind in type(error).__mro__ if kind.__module__ == PipelineError.__module__)(str(error))  # type: ignore[no-any-return]
    return RunError(f"{type(error).__name__}: {brief(error)}")


class _LogToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell_parent(Note(record.levelno, record.getMessage()))


def serve(descriptor: int) -> None:
    """The child's entry point."""
    global _parent
    _parent = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=_drop_parent)
    faulthandler.enable()
    collect_rarely()
    _die_with_parent()
    ours = logging.getLogger("pipeline")
    ours.setLevel(logging.INFO)
    ours.handlers = [_LogToParent()]
    ours.propagate = False
    try:
        function, args = _parent.recv()
        if function is serve_forks:
            return serve(serve_forks(*args))
        function = pkgutil.resolve_name(function) if isinstance(function, str) else function
        tell_parent(Outcome(value=function(*args)))
    except BaseException as error:
        tell_parent(Outcome(error=as_pipeline_error(error)))
    _leave()


def _leave() -> None:
    """Exit soon, since the parent is waiting. Taking the interpreter apart takes half a second once torch is in it."""
    import psutil

    # Python itself waits for a thread, and flushes a file that was left open.
    if all(each.daemon for each in threading.enumerate() if each is not threading.main_thread()):
        atexit._run_exitfuncs()
        if all(getattr(file, "mode", None) == "r" for file in psutil.Process().open_files()):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
    gc.unfreeze()


def serve_forks(spec: ServerSpec) -> int:
    global _forked_from
    assert _parent is not None
    _forked_from = spec
    return fork_on_request(_parent.fileno(), spec)


def end_start_up() -> None:
    """Collect as usual from here on, but never again over the objects that imports left behind."""
    gc.freeze()
    gc.set_threshold(*USUAL_THRESHOLDS)


def _drop_parent() -> None:
    """Close the pipe in a forked copy, which would hide this process's death by holding it open."""
    global _parent
    if _parent is not None:
        _parent.close()
        _parent = None


def _die_with_parent() -> None:
    """Kill this process when standard input closes: the parent never writes to it, and it closes however that ends."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


@dataclass(frozen=True)
class StageStarted:
    name: str


@dataclass(frozen=True)
class Findings:
    """The worker's copy of the record, as plain data."""

    record: dict[str, Any]


@dataclass(frozen=True)
class QuietWanted(Question):
    """The worker is about to start a clock, and waits for the answer first."""

    #: How long it expects to time. For that long, not even a sign of life goes to MLflow.
    seconds: float = 0
    #: Whether the work is the user's own, which should start at once: the tracker may be paused, not waited for.
    is_urgent: bool = False


@dataclass(frozen=True)
class RepeatWanted(Question):
    """A paced benchmark asks whether to start another process."""

    #: The figures of the process that has just ended.
    figures: dict[str, float] | None


@dataclass(frozen=True)
class SliceWanted(Question):
    """A paced benchmark asks for its next turn on the cores, and is idle until then."""


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    #: Rows a second, not counting rows that an earlier attempt did.
    rate: float


def wait_for_quiet(seconds: float = 0, is_urgent: bool = False) -> None:
    """Return once the parent and MLflow leave the cores alone."""
    ask_parent(QuietWanted(seconds, is_urgent))
