"""Child processes that report over a pipe and never outlive their parent."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any, Generic, Self, TypeVar, cast

from pipeline.errors import PipelineError, RunError, brief

T = TypeVar("T")

EXIT_GRACE_S = 5.0
# Collecting garbage at the usual rate takes up to a third of the time of importing MLflow or transformers.
START_UP_GC_THRESHOLD = 1_000_000
_USUAL_GC_THRESHOLDS = gc.get_threshold()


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


class Child:
    """`function(*args)` in a new interpreter. Named as "module:function", it is imported only there.

    With `output` the child leads a process group of its own, so Ctrl-C reaches only the parent, and closing
    the child ends everything it started.
    """

    def __init__(
        self,
        function: Callable[..., Any] | str,
        *args: Any,
        output: IO[bytes] | None = None,
        env: Mapping[str, str] | None = None,
        import_paths: Sequence[str] = (),
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._leads_group = output is not None
        self._finished = False
        paths = os.pathsep.join(dict.fromkeys(filter(None, [*sys.path, *import_paths])))
        with theirs:
            self._process = subprocess.Popen(
                # -P: a file in the working folder must not shadow the standard library.
                [sys.executable, "-Puc", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=self._leads_group,
                env={**os.environ, **(env or {}), "PYTHONPATH": paths},
            )
        self.send((function, args))

    def send(self, message: Any) -> None:
        # A dead child is reported by the next receive.
        with suppress(ConnectionError):
            self._connection.send(message)

    def receive(self, timeout_s: float | None = None) -> Any:
        """Sleep until the next message. Raises TimeoutError, or RunError if the child died."""
        if not self._connection.poll(timeout_s):
            raise TimeoutError
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise RunError(self._cause_of_death()) from None
        self._finished = isinstance(message, Outcome)
        return message

    def close(self) -> None:
        try:
            if self._finished:
                # Let it flush its files and run its exit handlers.
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(EXIT_GRACE_S)
        finally:
            if self._leads_group:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.communicate()
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(EXIT_GRACE_S)
        except subprocess.TimeoutExpired:
            return "The worker closed its pipe without a result."
        if code >= 0:
            return f"The worker exited with code {code} before it had a result."
        if code == -signal.SIGKILL:
            return "The worker was killed (SIGKILL). If memory ran out, lower batch_size."
        return f"The worker crashed with {signal.Signals(-code).name} ({signal.strsignal(-code)})."


class FreshCall(Generic[T]):
    """A call in a new process, whose messages go on up to our own parent."""

    def __init__(self, function: Callable[..., T], *args: Any, threads: int, spin: bool = True) -> None:
        # Native pools size themselves on import, before any API call could tell them.
        env = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        self._child = Child(function, *args, env=env if spin else {**env, "OMP_WAIT_POLICY": "PASSIVE"})
        self._held: Question | Outcome | None = None

    def until_it_asks(self) -> None:
        """Let it run as far as its first question, and leave that unanswered."""
        while self._held is None:
            message = self._child.receive()
            if isinstance(message, Question | Outcome):
                self._held = message
            else:
                tell_parent(message)
        if isinstance(self._held, Outcome) and self._held.error:
            raise self._held.error

    def result(self) -> T:
        with self._child:
            self.until_it_asks()
            while isinstance(self._held, Question):
                tell_parent(self._held)
                self._child.send(hear_parent())
                self._held = None
                self.until_it_asks()
        return cast(T, cast(Outcome, self._held).value)

    def abandon(self) -> None:
        self._child.close()


def in_fresh_process(function: Callable[..., T], *args: Any, threads: int) -> T:
    return FreshCall(function, *args, threads=threads).result()


_parent: Connection | None = None
_sending = threading.Lock()


def tell_parent(message: Any) -> None:
    if _parent is not None:
        with _sending:
            _parent.send(message)


def hear_parent() -> Any:
    return _parent.recv() if _parent is not None else None


def as_pipeline_error(error: BaseException) -> PipelineError:
    """Print the traceback, which goes to the run's log, and keep what is safe to pickle and short to read."""
    traceback.print_exception(error)
    if isinstance(error, PipelineError):
        # A subclass from elsewhere may not be importable in the parent.
        return next(kind for kind in type(error).__mro__ if kind.__module__ == PipelineError.__module__)(str(error))  # type: ignore[no-any-return]
    return RunError(f"{type(error).__name__}: {brief(error)}")


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell_parent(Note(record.levelno, record.getMessage()))


def serve(descriptor: int) -> None:
    """The child's entry point."""
    global _parent
    _parent = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=_drop_parent)
    faulthandler.enable()
    gc.set_threshold(START_UP_GC_THRESHOLD)
    _die_with_parent()
    ours = logging.getLogger("pipeline")
    ours.setLevel(logging.INFO)
    ours.addHandler(_Forward())
    ours.propagate = False
    try:
        function, args = _parent.recv()
        function = pkgutil.resolve_name(function) if isinstance(function, str) else function
        tell_parent(Outcome(value=function(*args)))
    except BaseException as error:
        tell_parent(Outcome(error=as_pipeline_error(error)))
    # The parent is waiting for the exit, most of which would be one last collection.
    gc.freeze()


def end_start_up() -> None:
    """Collect as usual from here on, but never again over the objects that imports left behind."""
    gc.freeze()
    gc.set_threshold(*_USUAL_GC_THRESHOLDS)


def _drop_parent() -> None:
    """A forked copy that held the pipe open would hide this process's death."""
    global _parent
    if _parent is not None:
        _parent.close()
        _parent = None


def _die_with_parent() -> None:
    """Standard input is a pipe that the parent never writes to. It closes however the parent ends."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
