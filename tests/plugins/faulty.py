"""ONNX Runtime with faults that a test can set off. A cluster's other hosts have this file only if it is sent."""

import os
import signal
import socket
import time
from pathlib import Path

from pipeline.engines.onnxruntime import OnnxRuntimeEngine


class Stalling(OnnxRuntimeEngine):
    """A Ray worker stops after `calls`, for as long as `flags` holds HOST.stall, and says so there."""

    def __init__(self, flags, calls=40):
        super().__init__()
        self.flags, self.calls = flags, calls

    def open_streams(self, model, target, count):
        (session,) = super().open_streams(model, target, count)
        flag, run, left = Path(self.flags, socket.gethostname()), session.run, [self.calls]

        def stalling(feeds):
            left[0] -= 1
            while left[0] < 0 and flag.with_suffix(".stall").exists():
                flag.with_suffix(".stalled").touch()
                time.sleep(0.05)
            return run(feeds)

        session.run = stalling
        return [session]


class Crashing(OnnxRuntimeEngine):
    """Dies of a negative number: always, or only if `once` names a file that is not there yet."""

    def __init__(self, once=None):
        super().__init__()
        self.once = once

    def open_streams(self, model, target, count):
        (session,) = super().open_streams(model, target, count)
        run = session.run

        def crashing(feeds):
            if (feeds["x"] < 0).any() and not (self.once and Path(self.once).exists()):
                Path(self.once or os.devnull).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return run(feeds)

        session.run = crashing
        return [session]
