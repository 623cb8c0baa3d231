"""Fresh processes without fresh imports: a server imports a runtime once, runs nothing, and forks on request."""

import importlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

# macOS's system libraries, Metal among them, do not survive a fork.
CAN_FORK = sys.platform == "linux"
EXIT_GRACE_S = 5.0
LONGEST_REQUEST_BYTES = 4096


@dataclass(frozen=True)
class ServerSpec:
    """Everything that a server's children inherit. Runs that differ in any of it get different servers."""

    modules: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]
    folder: str


class Forked:
    """A server's child, handled like a `Program`. Its monitor reports the exit code, and kills it when we leave."""

    def __init__(self, server: int, connection: int, output: int, preload: Sequence[str] = ()) -> None:
        self._monitor, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = os.pipe()
        self._code: int | None = None
        # A dead server shows as a dead child.
        with theirs, socket.socket(fileno=os.dup(server)) as requests, suppress(ConnectionError):
            socket.send_fds(
                requests, [" ".join(["", *preload, ""]).encode()], [theirs.fileno(), connection, lifeline, output]
            )
        os.close(lifeline)

    def wait(self, timeout: float) -> int:
        if self._code is None:
            if not self._monitor.poll(timeout):
                raise TimeoutError
            try:
                self._code = int(self._monitor.recv())
            except (EOFError, OSError):
                self._code = -signal.SIGKILL
        return self._code

    def kill(self) -> None:
        with suppress(OSError):
            self._monitor.send(None)
        with suppress(TimeoutError):
            self.wait(EXIT_GRACE_S)
        self._monitor.close()
        os.close(self._lifeline)


def fork_on_request(requests: int, spec: ServerSpec) -> int:
    """The server. It returns only in a child, with the descriptor of that child's connection."""
    os.chdir(spec.folder)
    # A spare was forked before the user's folders were known.
    os.environ.update(spec.environment)
    sys.path += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path not in sys.path]
    _import(spec.modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(requests)) as listener:
        while (request := socket.recv_fds(listener, LONGEST_REQUEST_BYTES, 4))[1]:
            descriptors = request[1]
            _import(request[0].decode().split())
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    monitor, connection, lifeline, output = descriptors
    if child := os.fork():
        for descriptor in (connection, lifeline, output):
            os.close(descriptor)
        _monitor(child, Connection(monitor))
    os.setpgid(0, 0)
    for theirs, standard in ((lifeline, 0), (output, 1), (output, 2)):
        os.dup2(theirs, standard)
    for descriptor in (monitor, lifeline, output):
        os.close(descriptor)
    return connection


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        # The child that needs it meets the same error, and reports it.
        with suppress(Exception):
            importlib.import_module(module)


def _monitor(child: int, owner: Connection) -> None:
    def end_group() -> None:
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)

    def watch() -> None:
        owner.poll(None)
        end_group()

    try:
        # Both sides make the group, so that it exists whichever runs first.
        with suppress(OSError):
            os.setpgid(child, child)
        threading.Thread(target=watch, daemon=True).start()
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        end_group()
        owner.send(code)
    finally:
        os._exit(0)
