import errno
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import RequestError, RunError
from pipeline.jobs.chain import join
from pipeline.jobs.predict.journal import Journal
from tests.chains import chain
from tests.makers import affine_onnx, photo, predict, save_onnx, write
from tests.voices import voice_file

EXACT = np.arange(12, dtype=np.float32).reshape(4, 3)
SKIP, UPDATE = "job.on_error=skip", "job.update=true"


@pytest.fixture
def steps():
    """A product, its sum's parity, and for the even rows the product doubled."""
    parity = (
        "g (float[N,3] x) => (int64[N] odd) { s = ReduceSum<keepdims=0>(x, axis) i = Cast<to=7>(s) odd = Mod(i, two) }"
    )
    save_onnx("parity.onnx", parity, {"axis": np.array([1]), "two": np.array(2)})
    save_onnx("double.onnx", "g (float[N,3] x) => (float[N,3] z) { z = Add(x, x) }")
    return {
        "times": {"model": {"path": affine_onnx("net.onnx", weight=EXACT)}, "data": {"column": list("abcd")}},
        "sum": {"model": {"path": "parity.onnx"}, "data": {"column": "times_y"}},
        "twice": {"model": {"path": "double.onnx"}, "data": {"column": "times_y"}, "where": {"sum_odd": 0}},
    }


def table(values):
    write("in.csv", "a,b,c,d\n" + "".join(f"{value},0,0,0\n" for value in values))


def right(values):
    products = [None if value == "x" else (EXACT[0] * value).tolist() for value in values]
    odd = [row and int(sum(row)) % 2 for row in products]
    doubled = [[2 * cell for cell in row] if parity == 0 else None for row, parity in zip(products, odd, strict=True)]
    return {"times_y": products, "sum_odd": odd, "twice_z": doubled}


def results(columns):
    return {name: values for name, values in columns.items() if "_" in name}


@pytest.mark.parametrize("seed", range(2))
def test_a_chain_and_its_updates_give_each_row_its_own_results(steps, monkeypatch, seed):
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", 6 + seed)
    monkeypatch.setattr(join, "SLICE_BYTES", 2000)
    draw, known = np.random.default_rng(seed), set()
    for _ in range(2):
        table(values := [value if value % 9 else "x" for value in draw.integers(1, 40, 30).tolist()])
        columns, record, metrics = chain(steps, "in.csv", SKIP, UPDATE)
        assert list(columns) == [*"abcd", "times_y", "sum_odd", "twice_z", "error"]
        assert results(columns) == right(values)
        assert [bool(error and error.startswith("step times: ")) for error in columns["error"]] == [
            value == "x" for value in values
        ]
        assert (record.metrics.rows_failed, record.metrics.rows_reused) == (
            values.count("x"),
            sum(value in known for value in values),
        )
        assert metrics.twice.rows_computed == len(
            {value for value in values if value != "x" and value % 2 == 0} - known
        )
        known = set(values) - {"x"}
    assert not Path(".out.parquet.partial").exists()


def test_a_changed_step_runs_again_and_those_before_it_do_not(steps, caplog):
    table(range(1, 7))
    chain(steps, "in.csv", output="out.npy")
    save_onnx("double.onnx", "g (float[N,3] x) => (float[N,3] z) { z = Neg(x) }")
    _, record, metrics = chain(steps, "in.csv", UPDATE, output="out.npy")
    assert [each.rows_reused for each in metrics.values()] == [6, 6, 0] and "model was" in caplog.text
    assert (record.metrics.rows_reused, record.metrics.rows_computed) == (3, 3)
    found = np.load("out.npy")
    np.testing.assert_array_equal(found["twice_z"][1::2], -found["times_y"][1::2])
    assert np.isnan(found["twice_z"][::2]).all() and found["times_y"].tolist() == right(range(1, 7))["times_y"]


def test_a_row_that_fails_later_keeps_its_earlier_results(steps):
    write("in.csv", "a,b,c,d,e\n" + "".join(f"{n},0,0,0,{'x' if n == 4 else n}\n" for n in range(1, 7)))
    steps["twice"]["data"]["column"] = ["a", "b", "e"]
    steps["last"] = steps["sum"]
    with pytest.raises(RequestError, match=r"Step 'twice': Row 4 of .*in\.csv"):
        chain(steps, "in.csv")
    columns, record, metrics = chain(steps, "in.csv", SKIP)
    assert (metrics.times.rows_resumed, metrics.sum.rows_resumed, metrics.times.rows_computed) == (6, 6, 0)
    assert columns["sum_odd"] == [1, 0] * 3 and columns["last_odd"] == [1, 0, 1, None, 1, 0]
    assert [error and error[:22] for error in columns["error"]] == [None] * 3 + ["step twice: column 'e'", None, None]
    assert json.loads((record.folder / "failures.json").read_text())[0]["row"] == 4


def test_a_step_that_dies_goes_on_where_it_was(steps, monkeypatch):
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", 4)
    monkeypatch.setattr("pipeline.jobs.predict.checkpoints.COMMIT_EVERY_S", 0)
    table(range(20))

    def fill_up(self, window, results, commit=Journal.commit):
        if self.home.name == "twice" and window >= 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        commit(self, window, results)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(Journal, "commit", fill_up)
        chain(steps, "in.csv")
    columns, _, metrics = chain(steps, "in.csv")
    assert [each.rows_resumed for each in metrics.values()] == [20, 20, 4] and results(columns) == right(range(20))


def test_a_step_with_no_rows_still_has_its_columns(steps, caplog):
    table([1, 3])
    steps["after"] = {"model": {"path": "parity.onnx"}, "data": {"column": "twice_z"}}
    columns, _, metrics = chain(steps, "in.csv")
    assert columns["twice_z"] == columns["after_odd"] == [None, None] and "No row is left where" in caplog.text
    assert pq.read_schema("out.parquet").field("twice_z").type == pa.list_(pa.float32())
    table([1, 2])
    columns, _, metrics = chain(steps, "in.csv", UPDATE)
    assert columns["after_odd"] == [None, 0] and metrics.after.rows == 1


def test_text_steps_give_what_the_jobs_give_in_turn(sentiment, bert):
    texts = ["a fine film", "dull", "so very, very long", "x", "10 of 10", "no", "quite good", "zzz"]
    write("in.csv", "review\n" + "".join(f'"{text}"\n' for text in texts))
    moods, _ = predict(sentiment, "in.csv", "engine=torch", output="moods.parquet")
    vectors, _ = predict(bert, "in.csv", "engine=torch", output="vectors.parquet")
    label = moods["prediction"][0]
    unseen = min({"NEGATIVE", "NEUTRAL", "POSITIVE"} - {*moods["prediction"]})
    steps = {"mood": {"model": {"path": sentiment}}}
    steps["vector"] = {"model": {"path": bert}, "where": {"mood_prediction": label, "review": texts[:5]}}
    steps["none"] = {"model": {"path": sentiment}, "where": {"mood_prediction": unseen}}
    columns, _, _ = chain(steps, "in.csv", "engine=torch")
    assert (columns["mood_prediction"], columns["none_prediction"]) == (moods["prediction"], [None] * 8)
    is_picked = [found == label and row < 5 for row, found in enumerate(moods["prediction"])]
    pairs = zip(vectors["embedding"], is_picked, strict=True)
    assert columns["vector_embedding"] == [pytest.approx(row, abs=1e-6) if picked else None for row, picked in pairs]


@pytest.mark.slow
def test_a_step_whose_only_row_is_bad_marks_it_and_a_view_column_passes_the_gate(sentiment):
    texts = pa.array(["fine", None, "dull"], pa.string_view())
    pq.write_table(pa.table({"text": texts, "kind": [0, 1, 0]}), "in.parquet")
    steps = {name: {"model": {"path": sentiment}, "where": {"kind": kind}} for kind, name in enumerate(["good", "bad"])}
    columns, _, _ = chain(steps, "in.parquet", SKIP, "engine=onnxruntime")
    assert [error and error[:8] for error in columns["error"]] == [None, "step bad", None]
    assert list(map(bool, columns["good_prediction"])) == [True, False, True]


def test_whole_numbers_that_a_step_left_out_of_an_array_are_named(steps, caplog):
    table([1, 2])
    steps["sum"]["where"] = {"a": 1}
    chain(steps, "in.csv", output="out.npy")
    assert "they hold 0 in sum_odd" in caplog.text


@pytest.mark.slow
def test_one_step_hears_the_files_that_another_makes(whisper, tmp_path):
    voice = voice_file(tmp_path / "voice")
    steps = {"said": {"model": {"path": voice}}}
    steps["heard"] = {"model": {"path": whisper}, "engine": "torch", "data": {"column": "said_audio"}}
    write("lines.txt", "one two three\nfour five six seven\n")
    chain(steps, "lines.txt", UPDATE)
    write("lines.txt", "eight nine ten\none two three\nfour five six seven\n")
    columns, _, metrics = chain(steps, "lines.txt", UPDATE)
    assert (metrics.said.rows_computed, metrics.heard.rows_computed) == (1, 1)
    assert sorted(map(str, Path("out_parquet_said_audio").iterdir())) == columns["said_audio"]
    alone, _ = predict(whisper, "out_parquet_said_audio", "engine=torch", output="alone.parquet")
    assert columns["heard_prediction"] == alone["prediction"]


@pytest.mark.slow
def test_an_int8_image_step_may_get_no_row(resnet):
    Path("photos").mkdir()
    photo(0).save("photos/a.png")
    steps = {"seen": {"model": {"path": resnet}, "precision": "int8", "where": {"image": "b.png"}}}
    assert chain(steps, "photos")[0] == {"image": ["a.png"], "seen_prediction": [None], "seen_score": [None]}
