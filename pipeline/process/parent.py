"""Child processes that report over a pipe and never outlive their parent: the parent's side."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Generic, TypeVar, cast

from pipeline.errors import RunError
from pipeline.process.child import Outcome, Question, ask_parent, own_server, serve, server_from_parent, tell_parent
from pipeline.process.forks import CAN_FORK, EXIT_GRACE_S, Forked, ServerSpec
from pipeline.process.pause import paused
from pipeline.process.program import Program

if TYPE_CHECKING:
    # An exported model imports this module, and has no psutil.
    from pipeline.process.spare import Spare

T = TypeVar("T")


class Capture:
    """A nameless file for a child's output. Unlike a pipe, it needs no reader while a clock is running."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the child
        self._position = 0

    def take(self, everything: bool = False) -> str:
        """What is new, in whole lines unless the child has ended, so that no secret is cut in two."""
        size = os.fstat(self.file.fileno()).st_size
        new = os.pread(self.file.fileno(), size - self._position, self._position)
        new = new if everything else new[: new.rfind(b"\n") + 1]
        self._position += len(new)
        return new.decode(errors="replace")


def server_spec(modules: Sequence[str], env: Mapping[str, str], import_paths: Sequence[str] = ()) -> ServerSpec:
    return ServerSpec(tuple(modules), tuple(sorted(_environment(env, import_paths).items())), os.getcwd())  # noqa: PTH109


def _environment(env: Mapping[str, str], import_paths: Sequence[str]) -> dict[str, str]:
    paths = os.pathsep.join(dict.fromkeys(filter(None, [*sys.path, *import_paths])))
    return {**os.environ, "PYTHONPATH": paths, **env}


class Child(AbstractContextManager["Child"]):
    """`function(*args)` in a new process. Named as "module:function", it is imported only there.

    With `output` the child leads a process group of its own, so Ctrl-C reaches only the parent, and closing
    the child ends everything it started. With `server`, the descriptor of a fork server, it is forked from that,
    which first imports `preload`, for its later children too. A `spare` has its output and environment already.
    """

    def __init__(
        self,
        function: Callable[..., Any] | str,
        *args: Any,
        output: IO[bytes] | None = None,
        env: Mapping[str, str] | None = None,
        import_paths: Sequence[str] = (),
        server: int | None = None,
        preload: Sequence[str] = (),
        spare: "Spare | None" = None,
    ) -> None:
        self._finished = False
        self._process: Forked | Program | Spare
        if spare:
            self._connection, self._process = spare.connection, spare
            self.send((function, args))
            return
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            if server is not None:
                self._process = Forked(server, theirs.fileno(), output.fileno() if output else 2, preload)
            else:
                # -P: a file in the working folder must not shadow the standard library.
                command = [sys.executable, "-Puc", f"from {serve.__module__} import serve; serve({theirs.fileno()})"]
                options: dict[str, Any] = {"pass_fds": [theirs.fileno()], "start_new_session": output is not None}
                self._process = Program(command, output, env=_environment(env or {}, import_paths), **options)
        self.send((function, args))

    def fileno(self) -> int:
        return self._connection.fileno()

    def paused(self, output: IO[bytes]) -> AbstractContextManager[None]:
        """Pause a child that allows it, and is no server's."""
        assert not isinstance(self._process, Forked)
        return paused(self._process.pid, output)

    def send(self, message: Any) -> None:
        # A dead child is reported by the next receive.
        with suppress(ConnectionError):
            self._connection.send(message)

    def send_descriptor(self, descriptor: int) -> None:
        with suppress(ConnectionError):
            send_handle(self._connection, descriptor, 0)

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
        if self._connection.closed:
            return
        try:
            if self._finished:
                # Let it flush its files and run its exit handlers.
                with suppress(TimeoutError):
                    self._process.wait(EXIT_GRACE_S)
        finally:
            self._process.kill()
            self._connection.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(EXIT_GRACE_S)
        except TimeoutError:
            return "The worker closed its pipe without a result."
        if code >= 0:
            return f"The worker exited with code {code} before it had a result."
        if code == -signal.SIGKILL:
            return "The worker was killed (SIGKILL). If memory ran out, lower batch_size."
        return f"The worker crashed with {signal.Signals(-code).name} ({signal.strsignal(-code)})."


class FreshCall(Generic[T]):
    """A call in a new process, whose messages go on up to our own parent.

    With `preload` it is forked from a server that has imported those modules, where the platform allows.
    With `as_sibling` it is forked from the server that this process came from, and so needs none of its own.
    """

    def __init__(
        self,
        function: Callable[..., T],
        *args: Any,
        threads: int,
        spin: bool = True,
        preload: Sequence[str] = (),
        as_sibling: bool = False,
    ) -> None:
        # Native pools size themselves on import, before any API call could tell them.
        env = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        env |= {} if spin else {"OMP_WAIT_POLICY": "PASSIVE"}
        if as_sibling and (ours := own_server()):
            # Where a stage has changed the environment, this names another server.
            server = server_from_parent(server_spec(ours.modules, {}))
            self._child = Child(_call_with, env, threads, pickle.dumps((function, args)), server=server)
        else:
            server = server_from_parent(server_spec(preload, env)) if preload and CAN_FORK else None
            self._child = Child(function, *args, env=env, server=server)
        if server is not None:
            os.close(server)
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
                self._child.send(ask_parent(self._held))
                self._held = None
                self.until_it_asks()
        return cast(T, cast(Outcome, self._held).value)

    def abandon(self) -> None:
        self._child.close()


def _call_with(env: Mapping[str, str], threads: int, call: bytes) -> Any:
    """Make the call as if the process had started under `env`. It comes pickled, since reading it imports libraries."""
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    os.environ.update(env)
    # The server has imported NumPy, whose pool is sized already.
    threadpool_limits(threads)
    function, args = pickle.loads(call)
    return function(*args)


def quietly(function: Callable[..., T] | str, *args: Any, timeout_s: float) -> T:
    """Make a call that may crash, hang or print in a child. Raises its error, RunError if it died, or TimeoutError."""
    with Path(os.devnull).open("wb") as nowhere, Child(function, *args, output=nowhere) as child:
        while not isinstance(message := child.receive(timeout_s), Outcome):
            pass
    if message.error:
        raise message.error
    return cast(T, message.value)


def in_fresh_process(function: Callable[..., T], *args: Any, threads: int, preload: Sequence[str] = ()) -> T:
    return FreshCall(function, *args, threads=threads, preload=preload).result()
