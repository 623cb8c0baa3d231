"""Keeping a device fed: reading ahead, batches that grow, and batches that are halved when memory runs out."""

import math
import threading
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from pipeline import Predictor
from pipeline.data.ahead import one_ahead
from pipeline.devices.nvidia import cards
from pipeline.devices.pinned import Staging
from pipeline.errors import NoMemoryError
from pipeline.predictor.growth import best_growth
from pipeline.predictor.room import TRY_AGAIN_AFTER, Room
from pipeline.tasks.batches import Batching, Encoded
from tests.makers import save_onnx

#: More floats than a process can address.
TOO_MANY = 1 << 50
#: It doubles its input, and asks for that much memory once the input adds up to more than 10.
GREEDY = f"""net (float[N,1] x) => (float[N,1] y) {{
    total = ReduceSum<keepdims=0>(x)
    limit = Constant<value_float=10.0>()
    is_over = Greater(total, limit)
    huge = Constant<value_ints=[{TOO_MANY}]>()
    one = Constant<value_ints=[1]>()
    size = Where(is_over, huge, one)
    many = Expand(total, size)
    most = ReduceMax<keepdims=0>(many)
    nothing = Sub(most, total)
    twice = Add(x, x)
    y = Add(twice, nothing)
}}"""


class Greedy(torch.nn.Module):
    def forward(self, x):
        return {"y": 2 * x + torch.zeros(TOO_MANY if x.sum() > 10 else 1)[0]}


@pytest.fixture(params=["onnxruntime", "torch"])
def predictor(request):
    models = {
        "onnxruntime": ["model=files", f"model.path={save_onnx('greedy.onnx', GREEDY)}"],
        "torch": ["model=python", f"model.factory={__name__}.Greedy", "data.shapes.x=[1,1]"],
    }
    settings = [f"engine={request.param}", "device=cpu", "threads=1", "batch_size=32", "job.on_error=skip"]
    with Predictor.open([*models[request.param], *settings]) as opened:
        yield opened


def test_batches_are_halved_until_they_fit_and_stay_so(predictor, caplog):
    values = 1 + np.arange(320, dtype=np.float32)[:, None] / 4096
    run, sizes = predictor.graphs[0].run, []
    predictor.graphs[0].run = lambda feeds: sizes.append(len(feeds["x"])) or run(feeds)
    columns = predictor.predict({"x": values.tolist()}).to_pydict()
    assert (columns["y"], set(columns["error"])) == ((2 * values).tolist(), {None})
    assert [size for size in sizes if size > 8] == [32, 16]
    assert predictor.largest_batch == 8
    assert caplog.text.count("ran out of memory") == 1


def test_a_row_is_not_marked_bad_for_memory_that_something_else_took(predictor):
    assert predictor.predict({"x": [[1.0], [1.0]]})["y"].to_pylist() == [[2.0], [2.0]]
    run = predictor.graphs[0].run
    predictor.graphs[0].run = lambda feeds: run({"x": feeds["x"] + 10})
    with pytest.raises(NoMemoryError, match="something else holds the memory"):
        predictor.predict({"x": [[1.0], [1.0]]})


@pytest.mark.parametrize("at", [0, 40])
def test_a_row_that_alone_needs_too_much_is_a_bad_row_and_slows_no_other(predictor, at):
    values = [[11.0 if row == at else row / 1024] for row in range(128)]
    run, sizes = predictor.graphs[0].run, []
    predictor.graphs[0].run = lambda feeds: sizes.append(len(feeds["x"])) or run(feeds)
    columns = predictor.predict({"x": values}).to_pydict()
    assert columns["y"] == [None if row == at else [2 * x] for row, (x,) in enumerate(values)]
    assert "alloc" in columns["error"][at]
    assert sizes[-1] == 32


def test_a_larger_batch_is_tried_again_in_time():
    room = Room()
    room.note_too_large(80, 8)
    for _ in range(TRY_AGAIN_AFTER):
        assert room.may_hold(40) and not room.may_hold(41)
        room.note_ran(list)
    assert room.may_hold(80) and not room.may_hold(81)


@pytest.mark.parametrize(
    ("seconds_at", "growth"),
    [
        (lambda growth: 0.002 * growth, 1),
        (lambda growth: max(0.004, 0.001 * growth), 4),
        (lambda growth: 0.004, 16),
        (lambda growth: 0.004 if growth < 4 else math.inf, 2),
        (lambda growth: 0.2, 1),
        (lambda growth: math.inf, 1),
    ],
)
def test_batches_grow_while_that_pays_and_they_fit(seconds_at, growth):
    assert best_growth(seconds_at) == growth


@given(st.lists(st.integers(1, 60), max_size=200), st.integers(1, 300))
def test_grown_batches_hold_each_row_once_with_bounded_padding(lengths, most_padding):
    costs = np.array(lengths, np.int64)
    batches = list(Batching(2000, most_padding=most_padding).split(Encoded(costs, dict), range(len(costs))))
    assert sorted(at for batch in batches for at in batch) == list(range(len(costs)))
    assert all(len(batch) * costs[batch].max() <= min(2000, costs[batch].sum() + most_padding) for batch in batches)


def test_the_next_item_is_made_while_this_one_is_used_and_closing_ends_its_source():
    made, ended = [threading.Event() for _ in range(4)], []

    def items():
        try:
            for number in count():
                made[number].set()
                yield number
        finally:
            ended.append(True)

    ahead = one_ahead(items())
    assert next(ahead) == 0
    assert made[1].wait(30)
    ahead.close()
    assert ended and not made[2].is_set()


def test_an_error_comes_after_the_items_before_it():
    ahead = one_ahead(1 // (2 - number) for number in count())
    assert [next(ahead), next(ahead)] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(ahead)


@pytest.mark.skipif(bool(cards()), reason="there is a driver")
def test_with_no_driver_nothing_is_pinned():
    array = np.ones(1 << 20)
    assert Staging(0).holding(array) is array
