"""A user's own pieces. The tests load this folder with --config-dir."""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from pipeline import Encoded, Engine, Session, Task


class ReferenceEngine(Engine):
    """onnx's own evaluator, with a fault that can be set off in the timed process."""

    name = "reference"
    package = "onnx"

    def __init__(self, fault=None):
        self.fault = fault

    def open(self, model, target):
        return ReferenceSession(model, self.fault)


class ReferenceSession(Session):
    def __init__(self, model, fault):
        from onnx.reference import ReferenceEvaluator

        self.evaluator, self.fault = ReferenceEvaluator(str(model.path)), fault

    def run(self, feeds):
        if self.fault:
            misbehave(None, self.fault)
        return dict(zip(self.evaluator.output_names, self.evaluator.run(None, feeds), strict=True))


class Slow(ReferenceEngine):
    """Notes each row it runs, and takes its time."""

    def __init__(self, delay_s=0):
        self.delay_s = delay_s

    def open(self, model, target):
        session = ReferenceSession(model, None)
        evaluate = session.run

        def run(feeds):
            with Path("seen").open("a") as seen:
                seen.writelines(f"{row[0]:.0f}\n" for row in feeds["x"])
            time.sleep(float(os.environ.get("DELAY", self.delay_s)))
            return evaluate(feeds)

        session.run = run
        return session


class Picky(ReferenceEngine):
    """Fails on a negative number, but not before LoadGen has started."""

    def open(self, model, target):
        session = ReferenceSession(model, None)
        evaluate = session.run

        def run(feeds):
            if "_serve" in threading.current_thread().name and (feeds["x"] < 0).any():
                raise ValueError("a negative number")
            return evaluate(feeds)

        session.run = run
        return session


class Exclusive(ReferenceEngine):
    """Like a TPU's runtime: the first process to open it keeps it until it exits."""

    compiles = True

    def is_exclusive(self, device):
        return True

    def open(self, model, target):
        fcntl.lockf(os.open("device.lock", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return super().open(model, target)


class Lengths(Task):
    name = "lengths"

    def prepare(self, model, data):
        self.column = data.schema.names[0]

    def encode(self, rows):
        lengths = np.array([[len(text)] * 4 for text in rows.texts(self.column, 100)], np.float32)
        return Encoded(np.ones(len(rows), int), lambda positions: {"x": lengths[positions]})

    def answer(self, feeds, outputs):
        return {"first": outputs["y"][:, 0]}


def count_inputs(context, scale=1):
    with context.build.open() as graph:
        context.record.metrics["inputs"] = scale * len(graph.inputs)


def list_imports(context):
    context.record.data["imported"] = sorted({"torch", "transformers", "mlflow", "pandas"} & set(sys.modules))


def hold_the_gpu(context):
    start = time.time()
    time.sleep(2)
    context.record.data["held"] = [os.environ["CUDA_VISIBLE_DEVICES"], start, time.time()]


def hold_the_cores(context):
    start = time.time()
    time.sleep(1)
    context.record.data["held"] = [sorted(os.sched_getaffinity(0)), start, time.time()]


def end_the_second_job_once(context):
    """Its whole process, as a scheduler does, once the first job is done."""
    if context.config.seed == 2 and not Path("ended").exists():
        while not list(context.folder.parent.glob(".attempt/*/*.finished")):
            time.sleep(0.05)
        Path("ended").touch()
        next(parent for parent in psutil.Process().parents() if "LokyProcess" in " ".join(parent.cmdline())).kill()


def wait_at(context, seed):
    """For as long as there is a file named `wait`."""
    while context.config.seed == seed and Path("wait").exists():
        Path("waiting").touch()
        time.sleep(0.05)


def leak(context):
    print("connecting with", context.config.tracking.tags.api_token)
    raise ValueError(f"refused {context.config.tracking.tags.api_token}")


def hang_at(context, batch_size):
    """Once only, so that the same command gets through the next time."""
    if context.config.batch_size == batch_size and not Path("hanging").exists():
        misbehave(context, "hang")


def misbehave(context, fault):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    if fault == "raise":
        raise ValueError("the model is on fire")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    Path("hanging").touch()
    time.sleep(300)
