"""Calls that are sure to meet in a predictor's queue, and a record of the batches that they ran in."""

import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from pipeline.predictor.merging import Batch

PATIENCE_S = 60


def started(function, *arguments):
    """A future of the call. Its thread is a daemon, so that a hang fails one test and not the whole run."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.0005)


def in_queue(predictor):
    return len(predictor._streams._tickets)


def queued(predictor, function, *arguments):
    """A future of the call, once it has joined the queue or ended."""
    before, future = in_queue(predictor), started(function, *arguments)
    until(lambda: in_queue(predictor) > before or future.done())
    return future


@contextmanager
def busy(predictor, streams=None):
    """That many streams, or all, are taken until the block ends."""
    gate = threading.Event()
    task = SimpleNamespace(infer=lambda *_: gate.wait(PATIENCE_S))
    count = streams or len(predictor.graphs)
    holders = [queued(predictor, predictor._streams.answer, Batch(task, {})) for _ in range(count)]
    try:
        yield
    finally:
        gate.set()
    for holder in holders:
        holder.result(PATIENCE_S)


def outcome(future):
    """The table, or the error's type and message."""
    error = future.exception(PATIENCE_S)
    return future.result() if error is None else (type(error), str(error))


def alone(predictor, calls):
    return [outcome(started(predictor.predict, rows)) for rows in calls]


def together(predictor, calls):
    with busy(predictor):
        futures = [queued(predictor, predictor.predict, rows) for rows in calls]
    return list(map(outcome, futures))


@contextmanager
def watched(predictor, before=lambda feeds: None):
    """The feeds of each batch that the task is given. `before` sees them first, on the thread that runs them."""
    seen, infer = [], type(predictor.task).infer

    def noting(task, graph, feeds):
        seen.append(feeds)
        before(feeds)
        return infer(task, graph, feeds)

    with mock.patch.object(type(predictor.task), "infer", noting):
        yield seen


def sizes(seen):
    return [len(next(iter(feeds.values()))) for feeds in seen]
