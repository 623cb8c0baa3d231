"""The queue of a predictor: who runs when, and that nobody is left waiting."""

import itertools
import random
import signal
import sys
import threading

import numpy as np
import pytest

from pipeline import Predictor, RequestError, RowError
from pipeline.predictor import streams
from tests.makers import WEIGHT, save_onnx
from tests.predictor.gates import PATIENCE_S, busy, in_queue, outcome, queued, sizes, started, until, watched
from tests.predictor.test_merging import LOOKUP
from tests.predictor.test_predictor import opened


@pytest.fixture
def lookup():
    """Opens a model that gives row x of WEIGHT, and fails past its end."""

    def open_one(*overrides):
        # So that no batch is run again to check it.
        predictor = opened(save_onnx("net.onnx", LOOKUP, {"w": WEIGHT}), *overrides, merge_calls=True)
        predictor.predict([0, 1])
        return predictor

    return open_one


def assert_answered(future, ids):
    assert future.result(PATIENCE_S)["y"].to_pylist() == WEIGHT[ids].tolist()


def test_a_call_that_finds_a_free_stream_runs_at_once_on_its_own_thread(lookup):
    def note(_):
        threads.append(threading.current_thread())

    threads = []
    with lookup("streams=2", "threads=2") as predictor, watched(predictor, note):
        predictor.predict([1])
        with busy(predictor, streams=1):
            predictor.predict([2])
    assert threads == [threading.current_thread()] * 2


def test_calls_are_taken_in_their_order_of_arrival(lookup):
    with lookup("batch_size=2") as predictor, watched(predictor) as seen:
        with busy(predictor):
            futures = [queued(predictor, predictor.predict, [number]) for number in (3, 0, 2, 1, -1)]
        list(map(outcome, futures))
    assert [feeds["x"].tolist() for feeds in seen] == [[3, 0], [2, 1], [-1]]


def test_a_small_call_runs_between_the_batches_of_a_large_one(lookup):
    small = []

    def arrive(_):
        if not small:
            small.append(queued(predictor, predictor.predict, [3]))

    with lookup("batch_size=2", "threads=1") as predictor, watched(predictor, arrive) as seen:
        assert_answered(started(predictor.predict, [0] * 40), [0] * 40)
        assert_answered(small[0], [3])
    assert sizes(seen) == [2, 1, *[2] * 19]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, MemoryError, ValueError])
def test_whatever_is_raised_in_a_merged_batch_the_other_callers_get_their_answers(lookup, error):
    def fail(feeds):
        if 0 in feeds["x"]:
            raise error

    with lookup() as predictor, watched(predictor, fail) as seen:
        with busy(predictor):
            leader, *others = [queued(predictor, predictor.predict, [number]) for number in range(4)]
        assert outcome(leader)[0] is error
        for number, future in enumerate(others, 1):
            assert_answered(future, [number])
    assert sizes(seen)[0] == 4


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "follower"])
def test_ctrl_c_at_any_step_of_the_queue_leaves_nobody_waiting(lookup, victim):
    """Python looks for signals as a function starts and as a built-in one returns."""

    def interrupted(step, rows):
        steps = itertools.count()

        def interrupt(frame, event, _):
            if frame.f_code.co_filename == streams.__file__ and event in ("call", "c_return") and next(steps) == step:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            return predictor.predict(rows)
        finally:
            sys.setprofile(None)

    with lookup() as predictor:
        for step in itertools.count():
            with busy(predictor):
                futures = [queued(predictor, interrupted, step if n == victim else None, [n]) for n in range(3)]
            for number in {0, 1, 2} - {victim}:
                assert_answered(futures[number], [number])
            was_interrupted = futures[victim].exception(PATIENCE_S)
            assert in_queue(predictor) == 0
            if not was_interrupted:
                break
    assert step > 8


def test_a_real_ctrl_c_ends_the_wait_of_its_caller_only(lookup):
    def press():
        until(lambda: in_queue(predictor) == 2)
        other = queued(predictor, predictor.predict, [2])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return other

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with lookup() as predictor:
            with busy(predictor):
                pressing = started(press)
                with pytest.raises(KeyboardInterrupt):
                    predictor.predict([1])
            assert_answered(pressing.result(PATIENCE_S), [2])
    finally:
        signal.signal(signal.SIGINT, before)


def test_closing_answers_the_calls_in_the_queue_and_refuses_the_rest(lookup):
    predictor = lookup("batch_size=2", "threads=1")
    with busy(predictor):
        small, large = (queued(predictor, predictor.predict, ids) for ids in ([1], [2] * 6))
        closing = started(predictor.close)
        until(lambda: predictor._streams.is_closed)
        assert outcome(started(predictor.predict, [0])) == (RequestError, streams.CLOSED)
        assert not closing.done()
    assert_answered(small, [1])
    assert outcome(large) == (RequestError, streams.CLOSED)
    closing.result(PATIENCE_S)


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 2)])
def test_under_stress_each_caller_gets_its_own_rows_and_no_graph_runs_twice_at_once(lookup, seed, count):
    def client(predictor: Predictor, chance):
        for _ in range(25):
            ids = chance.choices([0, 1, 2, 3, 9], [9, 9, 9, 9, 1], k=chance.choice([1, 1, 1, 2, 3, 20]))
            if 9 in ids:
                with pytest.raises(RowError, match=f"Row {ids.index(9) + 1} of"):
                    predictor.predict(ids)
            else:
                np.testing.assert_array_equal(predictor.predict(ids)["y"].to_pylist(), WEIGHT[ids])

    def exclusive(run, lock):
        def guarded(feeds):
            if not lock.acquire(blocking=False):
                overlaps.append(feeds)
                return run(feeds)
            try:
                return run(feeds)
            finally:
                lock.release()

        return guarded

    overlaps, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with lookup(f"streams={count}", f"threads={count}", "batch_size=8") as predictor:
            for graph in predictor.graphs:
                graph.run = exclusive(graph.run, threading.Lock())
            clients = [started(client, predictor, random.Random(100 * seed + number)) for number in range(8)]
            for each in clients:
                each.result(PATIENCE_S)
    finally:
        sys.setswitchinterval(interval)
    assert (overlaps, in_queue(predictor)) == ([], 0)
