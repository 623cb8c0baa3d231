"""A fork of the command from before it has done anything, so that a child need not import again what both use."""

import ctypes
import gc
import io
import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, ClassVar

import psutil

from pipeline.process.child import serve

C_UNBUFFERED = 2


class Spare:
    """It waits for its work, and is handled like a `Program`.

    It leaves by `SystemExit`, so make it outside any `with` block, in a process of ours that has no other thread.
    """

    _made: ClassVar[list["Spare"]] = []

    def __init__(self, output: IO[bytes]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        self._environment = dict(os.environ)
        Spare._made.append(self)
        # Collecting the command's objects would copy the pages that they lie on.
        gc.freeze()
        if pid := os.fork():
            self.pid, self._process = pid, psutil.Process(pid)
            theirs.close()
            lifeline.close()
            return
        os.setsid()
        # Held open here, they would hide the command's death.
        for spare in Spare._made:
            spare.connection.close()
            spare._lifeline.close()
        _as_if_started(lifeline.fileno(), output.fileno())
        descriptor = os.dup(theirs.fileno())
        theirs.close()
        serve(descriptor)
        sys.exit(0)

    def can_stand_for(self, environment: Mapping[str, str]) -> bool:
        """Some variables, such as LD_LIBRARY_PATH, count only at a program's start. Import paths can be added later."""
        return {**environment, "PYTHONPATH": ""} == {**self._environment, "PYTHONPATH": ""}

    def wait(self, timeout_s: float | None = None) -> int:
        """The exit code, or minus the signal that ended it. Raises TimeoutError."""
        try:
            return int(self._process.wait(timeout_s) or 0)
        except psutil.TimeoutExpired:
            raise TimeoutError from None

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        # It may not lead its group yet.
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self.wait()
        self._lifeline.close()


def _as_if_started(lifeline: int, output: int) -> None:
    """The streams and arguments of `python -uc`. With a buffer, a crash would lose the last lines of the log."""
    for theirs, standard in ((lifeline, 0), (output, 1), (output, 2)):
        os.dup2(theirs, standard)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), errors="backslashreplace", write_through=True)
        for number in (1, 2)
    )
    libc = ctypes.CDLL(None)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, C_UNBUFFERED, ctypes.c_size_t(0))
    sys.argv[:] = ["-c"]
