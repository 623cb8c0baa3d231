"""Calls that run together get what each would have got alone."""

import logging
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st
from sentence_transformers import SentenceTransformer

from pipeline import Batching, Predictor, RequestError, RowError
from pipeline.data.rows import json_column, json_field
from tests.makers import WEIGHT, affine_onnx, save_onnx, write
from tests.predictor.gates import alone, sizes, together, watched
from tests.predictor.test_predictor import opened
from tests.task_cases import CASES

# Abs hides the size of the table, so that a bad id gets as far as the model.
LOOKUP = "net (int64[N] x) => (float[N,3] y) { i = Abs(x) y = Gather(w, i) }"
NUMBERING_TASK = """
import numpy as np
from pipeline import Encoded, Task

class Numbering(Task):
    name = "numbering"

    def prepare(self, model, data):
        pass

    def encode(self, rows):
        x = np.repeat(rows.first + np.arange(len(rows), dtype=np.float32), 4).reshape(-1, 4)
        return Encoded(np.ones(len(rows), int), lambda positions: {"x": x[positions]})

    def answer(self, feeds, outputs):
        return {"number": feeds["x"][:, 0]}
"""


def assert_same(found, expected):
    if isinstance(expected, pa.Table):
        assert found.schema.equals(expected.schema, check_metadata=True)
        assert_same(found.to_pylist(), expected.to_pylist())
    elif isinstance(expected, list | dict):
        assert len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(found[key], expected[key])
    else:
        assert found == (pytest.approx(expected, rel=1e-4, abs=2e-5) if isinstance(expected, float) else expected)


@pytest.fixture(scope="module")
def encoder(bert):
    with opened(bert) as predictor:
        yield predictor


def test_waiting_texts_run_as_one_batch_and_get_sentence_transformers_vectors(encoder, bert):
    calls = [["a cat sat"], ["x"], ["no", "hello there"], ["it rained"]]
    with watched(encoder) as seen:
        tables = together(encoder, calls)
    assert sizes(seen) == [5]
    assert [table["text"].to_pylist() for table in tables] == calls
    expected = SentenceTransformer(str(bert)).encode([text for call in calls for text in call])
    np.testing.assert_allclose(pa.concat_tables(tables)["embedding"].to_pylist(), expected, atol=2e-5)


TEXTS = st.lists(st.sampled_from([None, "", "x", "a cat", "the dog ran, far", "word " * 40]), max_size=5)
TABLES = [
    lambda texts: {"text": pa.array(texts, pa.string())},
    lambda texts: {"id": pa.array(range(len(texts)), pa.int64()), "text": pa.array(texts, pa.string())},
    lambda texts: {"embedding": pa.array(texts, pa.string()), "sentence": pa.array(texts, pa.large_string())},
    lambda texts: pa.table([json_column(texts)], pa.schema([json_field("text")])),
]
CALLS = st.lists(st.builds(lambda make, texts: make(texts), st.sampled_from(TABLES), TEXTS), min_size=2, max_size=7)


@pytest.mark.slow
@given(CALLS, st.booleans(), st.sampled_from([Batching(4096), Batching(256), Batching(4096, 3)]))
def test_any_calls_get_their_own_tables_errors_and_warnings_within_the_budget(encoder, calls, skips, batching):
    predictor = Predictor(encoder.task, encoder.graphs, batching, skips, tables=encoder.tables)
    warnings = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.Logger, "warning", lambda _, *message: warnings.append(message))
        expected, expected_warnings = alone(predictor, calls), sorted(warnings)
        warnings.clear()
        with watched(predictor) as seen:
            assert_same(together(predictor, calls), expected)
    assert sorted(warnings) == expected_warnings
    for feeds in seen:
        assert feeds["input_ids"].size <= batching.budget
        assert len(feeds["input_ids"]) <= (batching.max_rows or 99)


def test_a_short_text_is_not_padded_to_a_long_one(encoder):
    predictor = Predictor(encoder.task, encoder.graphs, Batching(256), tables=encoder.tables)
    with watched(predictor) as seen:
        together(predictor, [["a" * length] for length in (3, 50, 4, 48, 2)])
    assert [feeds["input_ids"].shape for feeds in seen] == [(3, 6), (2, 52)]


def test_first_calls_that_arrive_together_share_one_prepared_task(net, monkeypatch):
    with opened(net) as predictor:
        prepare, others = type(predictor.task).prepare, []

        def overtaken(task, model, data):
            monkeypatch.setattr(type(task), "prepare", prepare)
            others.append(predictor.tables.read([[1, 2, 3, 4]])[1])
            prepare(task, model, data)

        monkeypatch.setattr(type(predictor.task), "prepare", overtaken)
        assert predictor.tables.read([[5, 6, 7, 8]])[1] is others[0]


def test_a_row_that_the_model_refuses_fails_its_own_call_under_its_own_number():
    with opened(save_onnx("net.onnx", LOOKUP, {"w": WEIGHT})) as predictor, watched(predictor) as seen:
        first, bad, last = together(predictor, [[0], [1, 9], [2, 3]])
    assert sizes(seen)[0] == 5
    assert (bad[0], bad[1][:19]) == (RowError, "Row 2 of the input:")
    assert first["y"].to_pylist() + last["y"].to_pylist() == WEIGHT[[0, 2, 3]].tolist()


@pytest.mark.parametrize("batch", ["N", 4])
def test_rows_of_tensors_share_a_batch_of_any_or_a_fixed_size(batch):
    rows = np.arange(24.0).reshape(6, 4)
    with opened(affine_onnx("net.onnx", batch)) as predictor, watched(predictor) as seen:
        tables = together(predictor, [rows[:1], rows[1:3], rows[3:4], rows[4:5], rows[5:]])
    assert seen[0]["x"].tolist() == rows[: 4 if batch == 4 else 6].tolist()
    np.testing.assert_allclose(pa.concat_tables(tables)["y"].to_pylist(), rows @ WEIGHT, rtol=1e-6)


def test_one_calls_decimal_mark_does_not_decide_anothers(net):
    with opened(net) as predictor, watched(predictor) as seen:
        tables = together(predictor, [{name: [cell] for name in "abcd"} for cell in ("1,5", "1.250", "2,5")])
    assert seen[0]["x"][:, 0].tolist() == [1.5, 2.5]
    assert_same([table["y"][0].as_py() for table in tables], np.outer([1.5, 1.25, 2.5], WEIGHT.sum(axis=0)).tolist())


@pytest.mark.parametrize(
    "graph",
    [
        "(float[N,2] y) { y = Softmax<axis=0>(x) }",
        "(float[N,2] y) { a = Constant<value_int=0>() y = CumSum<reverse=1>(x, a) }",
        "(float[1,2] y) { a = Constant<value_ints=[0]>() y = ReduceSum(x, a) }",
    ],
)
def test_a_graph_that_mixes_its_rows_is_not_merged(graph, caplog):
    calls = [[[1.0, 2]], [[3.0, 1]], [[0.5, 4]]]
    with opened(save_onnx("net.onnx", f"net (float[N,2] x) => {graph}")) as predictor:
        expected = alone(predictor, calls)
        assert_same(together(predictor, calls), expected)
        with watched(predictor) as seen:
            together(predictor, calls)
    assert (sizes(seen), caplog.text.count("no longer merged")) == ([1, 1, 1], 1)


def test_a_users_task_is_merged_and_counts_each_calls_rows_from_its_start(net, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    write("conf/numbering.py", NUMBERING_TASK)
    write("conf/task/numbering.yaml", "_target_: numbering.Numbering")
    with opened(net, "task=numbering", config_dir="conf") as predictor, watched(predictor) as seen:
        tables = together(predictor, [["a"], ["b", "c"], ["d"]])
    assert (sizes(seen), [table["number"].to_pylist() for table in tables]) == ([4], [[0], [0, 1], [0]])


def test_merging_can_be_turned_off(net):
    with opened(net, merge_calls=False) as predictor, watched(predictor) as seen:
        together(predictor, [[[1, 2, 3, 4]]] * 3)
    assert sizes(seen) == [1, 1, 1]
    with pytest.raises(RequestError, match="merge_calls cannot be 'false'"):
        opened(net, merge_calls="false")


@pytest.mark.slow
def test_dynamic_int8_is_merged_only_on_request_since_other_rows_move_its_answers(bert):
    calls, int8 = (
        [["a cat"], ["the dog ran"], ["x y"]],
        ["precision=int8", "engine=onnxruntime", "parity.min_cosine=0.9"],
    )
    with opened(bert, *int8) as predictor:
        expected = alone(predictor, calls)
        assert together(predictor, calls) == expected
    with opened(bert, *int8, merge_calls=True) as predictor:
        assert together(predictor, calls) != expected


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "speak"])
def test_every_task_answers_merged_calls_as_it_does_lone_ones(name):
    case = CASES[name]
    model = case.make(Path("model"))
    calls = [[case.row(seed) for seed in seeds] for seeds in ([0], [1, 2], [3], [0], [4, 5])]
    overrides = [f"task={case.task}", "stages.build.reference=false", "threads=1", *case.overrides]
    with opened(model, *overrides) as predictor:
        expected = alone(predictor, calls)
        with watched(predictor) as seen:
            assert_same(together(predictor, calls), expected)
    assert all(isinstance(table, pa.Table) for table in expected), expected
    assert len(seen) < len(calls) or predictor.batching.max_rows == 1
