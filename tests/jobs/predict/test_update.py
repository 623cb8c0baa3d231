import csv
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest

from pipeline import RequestError, RunError
from pipeline.jobs.predict import copier, matching, output, reuse, row_index
from tests.data.test_objects import s3  # noqa: F401 - a fixture
from tests.jobs.ray.test_parts import in_parts
from tests.makers import WEIGHT, affine_onnx, photo, predict, save_onnx, write
from tests.voices import voice_file

UPDATE = ("job.update=true", "job.overwrite=false", "job.on_error=skip")
# Small whole numbers multiply exactly, in any batch.
EXACT = np.arange(12, dtype=np.float32).reshape(4, 3)
COLUMNS = "data.column=[a,b,c,d]"


def table(values):
    write("in.csv", "note,a,b,c,d\n" + "".join(f"n{row},{value},1,2,3\n" for row, value in enumerate(values)))


def counts(record):
    return [record.metrics[f"rows_{kind}"] for kind in ("reused", "repeated", "computed")]


def edited(values, draw):
    values = [draw.choice([draw.randrange(60), "x"]) if draw.random() < 0.1 else value for value in values]
    values = [value for value in values if draw.random() > 0.15]
    for _ in range(draw.randint(1, 15)):
        values.insert(draw.randint(0, len(values)), draw.randrange(60))
    return draw.sample(values, len(values)) if draw.random() < 0.5 else values


@pytest.mark.parametrize(("seed", "suffix"), enumerate([".parquet", ".npy", ".csv", ".jsonl"]))
@pytest.mark.slow
def test_every_update_equals_a_fresh_run(monkeypatch, seed, suffix):
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", 7 + seed)
    monkeypatch.setattr(matching, "KEYS_AT_ONCE", 16)
    monkeypatch.setattr(copier, "BUFFER_BYTES", 100)
    monkeypatch.setattr(row_index, "BLOCK_BYTES", 200)
    net, draw, values, known = affine_onnx(Path("net.onnx"), weight=EXACT), random.Random(seed), [*range(25)], set()
    for _ in range(4):
        table(values := edited(values, draw))
        _, record = predict(net, "in.csv", COLUMNS, *UPDATE, output=f"out{suffix}")
        good = [value for value in values if value != "x"]
        reused, computed = sum(value in known for value in good), len(set(good) - known) + values.count("x")
        assert counts(record) == [reused, len(values) - reused - computed, computed]
        known = set(good)
        right = [None if value == "x" else (np.float32([value, 1, 2, 3]) @ EXACT).tolist() for value in values]
        assert results_in(Path(f"out{suffix}")) == right
    predict(net, "in.csv", COLUMNS, "job.on_error=skip", output=f"fresh{suffix}")
    assert Path(f"out{suffix}").read_bytes() == Path(f"fresh{suffix}").read_bytes()
    assert len(list(Path(f".out{suffix}.rows").iterdir())) == 2


def results_in(file):
    if file.suffix == ".parquet":
        return pyarrow.parquet.read_table(file)["y"].to_pylist()
    if file.suffix == ".npy":
        return [None if np.isnan(row).all() else row.tolist() for row in np.load(file)]
    lines = file.read_text().splitlines()
    if file.suffix == ".csv":
        return [json.loads(row["y"] or "null") for row in csv.DictReader(lines)]
    return [json.loads(line)["y"] for line in lines]


def test_a_plain_job_s_output_can_be_updated_though_nothing_lies_beside_it(net, empty_cache):
    table([1, 2, 3])
    predict(net, "in.csv", COLUMNS, output="results/out.parquet")
    assert [file.name for file in Path("results").iterdir()] == ["out.parquet"]
    table([0, 1, 2, 3])
    assert counts(predict(net, "in.csv", COLUMNS, *UPDATE, output="results/out.parquet")[1]) == [3, 0, 1]
    # From then on, the output and its index can move together.
    shutil.rmtree(empty_cache)
    Path("results").rename("moved")
    _, record = predict(net, "in.csv", COLUMNS, *UPDATE, output="moved/out.parquet")
    assert counts(record) == [4, 0, 0] and "throughput_per_s" not in record.metrics


def test_large_results_are_not_kept_twice():
    net = affine_onnx(Path("net.onnx"))
    np.save("in.npy", np.arange(4000, dtype=np.float32).reshape(-1, 4))
    columns, _ = predict(net, "in.npy", *UPDATE)
    (index,) = Path(".out.parquet.rows").glob("*.arrows")
    assert np.float32(columns["y"][500]).tobytes() not in index.read_bytes()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("edited", "edited, or written by an earlier release"),
        ("no index", "edited, or written by an earlier release"),
        ("damaged index", "damaged"),
        ("newer index", "format 2, from a newer release"),
        ("model", "model was"),
        ("engine", "engine.options.graph_optimization_level was unset, and is none"),
    ],
)
def test_what_cannot_be_trusted_is_computed_afresh(net, caplog, change, reason):
    table([1, 2, 3])
    predict(net, "in.csv", COLUMNS, *UPDATE, output="out.csv")
    (manifest,), (index,) = (Path(".out.csv.rows").glob(pattern) for pattern in ("*.json", "*.arrows"))
    if change == "edited":
        write("out.csv", Path("out.csv").read_text().replace("n1", "mine"))
    elif change == "no index":
        shutil.rmtree(".out.csv.rows")
    elif change == "damaged index":
        index.write_bytes(index.read_bytes()[:-30] + bytes(30))
    elif change == "newer index":
        write(manifest, json.dumps({"format": 2}))
    weight, before = WEIGHT * (2 if change == "model" else 1), Path("out.csv").read_bytes()
    overrides = ["engine.options.graph_optimization_level=none"] * (change == "engine")
    _, record = predict(affine_onnx(net, weight=weight), "in.csv", COLUMNS, *UPDATE, *overrides, output="out.csv")
    assert counts(record) == [0, 0, 3] and reason in caplog.text
    np.testing.assert_allclose(results_in(Path("out.csv")), [[n, 1, 2, 3] for n in (1, 2, 3)] @ weight, rtol=1e-6)
    if change not in ("model", "engine"):
        assert Path(".replaced/out.csv").read_bytes() == before


@pytest.mark.parametrize("moment", ["writer_for", "write_index", "after the index", "prune_index"])
def test_an_update_that_dies_leaves_an_output_that_can_be_updated(net, monkeypatch, moment):
    table([1, 2, 3])
    old, _ = predict(net, "in.csv", COLUMNS, *UPDATE)
    table([4, 3, 2, 1])

    def die(*arguments):
        if moment == "after the index":
            row_index.write_index(*arguments)
        raise RunError("killed")

    with monkeypatch.context() as patch, pytest.raises(RunError):
        name = "write_index" if moment == "after the index" else moment
        patch.setattr(output, name, (lambda _: die) if moment == "writer_for" else die)
        predict(net, "in.csv", COLUMNS, *UPDATE)
    assert len(results_in(Path("out.parquet"))) == (4 if moment == "prune_index" else 3)
    # Other rows again, so that the saved progress is of no use.
    table([3, 2, 1, 5])
    new, record = predict(net, "in.csv", COLUMNS, *UPDATE)
    assert counts(record) == [3, 0, 1] and new["y"][:3] == old["y"][::-1]
    assert len(list(Path(".out.parquet.rows").iterdir())) == 2


@pytest.mark.parametrize("task", ["tensors", "speak"])
def test_an_interrupted_update_keeps_its_rows_when_the_input_grows(net, tmp_path, monkeypatch, task):
    model, job = (net, [COLUMNS]) if task == "tensors" else (voice_file(tmp_path / "voice"), ["data.column=a"])
    for night in (3, 4):
        table([f"{n}e0" for n in reversed(range(night))])
        with monkeypatch.context() as patch, pytest.raises(RunError):
            patch.setattr(output.OutputFile, "publish", mock.Mock(side_effect=RunError("killed")))
            predict(model, "in.csv", *job, *UPDATE)
    assert len(list(Path(".out.parquet.partial").glob("v1-*"))) == 1
    table([f"{n}e0" for n in range(5)])
    columns, record = predict(model, "in.csv", *job, *UPDATE)
    assert (record.metrics.rows_resumed, record.metrics.rows_computed) == (4, 1)
    assert columns == predict(model, "in.csv", *job, "job.on_error=skip", output="fresh/out.parquet")[0]


def test_a_graph_that_samples_gives_equal_rows_their_own_draws():
    noisy = save_onnx(Path("noisy.onnx"), "g (float[N,4] x) => (float[N,4] y) { y = RandomNormalLike(x) }")
    table([1, 1, 1])
    first, _ = predict(noisy, "in.csv", COLUMNS, *UPDATE)
    again, record = predict(noisy, "in.csv", COLUMNS, *UPDATE)
    assert len({*map(tuple, first["y"])}) == 3 and again == first and counts(record) == [3, 0, 0]


def test_a_cache_that_takes_no_index_fails_no_plain_job(net, empty_cache, caplog):
    write(empty_cache / "indexes", "a file is in the way")
    table([1])
    assert predict(net, "in.csv", COLUMNS)[1].metrics.rows == 1 and "will compute every row" in caplog.text


def test_a_named_file_that_changes_during_the_job_spoils_no_other_row(resnet, monkeypatch):
    for name in "ab":
        photo(0).save(f"{name}.png")
    write("in.csv", "image\na.png\nb.png\n")
    take_from = reuse.Reuse.take_from
    monkeypatch.setattr(reuse.Reuse, "take_from", lambda *given: take_from(*given) or photo(1).save("a.png"))
    with pytest.raises(RequestError, match="names changed during the job"):
        predict(resnet, "in.csv", "engine=torch", *UPDATE)
    assert not Path("out.parquet").exists() and not Path(".out.parquet.partial").exists()


def test_an_update_needs_an_output(net):
    table([1])
    with pytest.raises(RequestError, match=r"Name it in job\.output"):
        predict(net, "in.csv", COLUMNS, *UPDATE, "job.output=null")


def test_on_a_cluster_only_the_new_rows_are_sent(net):
    table(range(20))
    predict(net, "in.csv", COLUMNS, *UPDATE)
    table(values := [30, *range(20), 30, 31])
    with in_parts(4):
        columns, record = predict(net, "in.csv", COLUMNS, *UPDATE)
    assert counts(record) == [20, 1, 2]
    np.testing.assert_allclose(columns["y"], [[n, 1, 2, 3] for n in values] @ WEIGHT, rtol=1e-6)


@pytest.mark.slow
def test_an_object_is_updated_with_its_index(s3, net, caplog):  # noqa: F811
    def update(values):
        table(values)
        _, record = predict(net, "in.csv", COLUMNS, *UPDATE, "job.output=s3://data/up/out.parquet", output="unused.csv")
        s3.download_file("data", "up/out.parquet", "back.parquet")
        np.testing.assert_allclose(results_in(Path("back.parquet")), [[n, 1, 2, 3] for n in values] @ WEIGHT, rtol=1e-6)
        return counts(record)

    assert [update([1, 2, 3]), update([4, 3, 1])] == [[0, 0, 3], [2, 0, 1]]
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket="data", Prefix="up/")["Contents"]]
    assert sorted(Path(key).suffix for key in keys if not key.endswith("/")) == [".arrows", ".json", ".parquet"]
    s3.put_object(Bucket="data", Key="up/out.parquet", Body=b"mine")
    assert update([4, 3, 1]) == [0, 0, 3] and "edited" in caplog.text


@pytest.mark.slow
def test_spoken_objects_are_kept_too(s3, tmp_path):  # noqa: F811
    voice, found = voice_file(tmp_path / "voice"), []
    for text in ("one\ntwo\n", "new\ntwo\none\n"):
        write("lines.txt", text)
        found.append(
            counts(predict(voice, "lines.txt", *UPDATE, "job.output=s3://data/say/out.csv", output="x.csv")[1])
        )
    assert found == [[0, 0, 2], [2, 0, 1]]
    fresh, _ = predict(voice, "lines.txt")
    listed = s3.list_objects_v2(Bucket="data", Prefix="say/out_csv_audio/0")["Contents"]
    stored = [s3.get_object(Bucket="data", Key=entry["Key"])["Body"].read() for entry in listed]
    assert stored == [Path(path).read_bytes() for path in fresh["audio"]]


def test_equal_files_that_fail_are_each_named(resnet):
    write("photos/a.png", "no image"), write("photos/b.png", "no image")
    for name in "cd":
        photo(0).save(f"photos/{name}.png")
    columns, record = predict(resnet, "photos", "engine=torch", *UPDATE)
    assert counts(record) == [0, 1, 3]
    assert ["a.png" in columns["error"][0], "b.png" in columns["error"][1]] == [True, True]
    photo(1).save("photos/c.png")
    Path("photos/d.png").rename("photos/e.png")
    again, record = predict(resnet, "photos", "engine=torch", *UPDATE)
    assert counts(record) == [1, 0, 3] and again["score"][3] == columns["score"][3] != again["score"][2]


def test_spoken_rows_keep_their_files_under_their_new_numbers(tmp_path):
    voice = voice_file(tmp_path / "voice")
    write("lines.txt", "one\ntwo\nthree\n")
    first, _ = predict(voice, "lines.txt", *UPDATE)
    write(first["audio"][1], "edited")
    write("lines.txt", "new\nthree\ntwo\nthree\n")
    columns, record = predict(voice, "lines.txt", *UPDATE)
    assert counts(record) == [2, 0, 2]
    fresh, _ = predict(voice, "lines.txt", "job.on_error=skip", output="fresh/out.parquet")
    assert columns == fresh
    assert all(Path(path).read_bytes() == Path("fresh", path).read_bytes() for path in columns["audio"])
    assert {*map(str, Path("out_parquet_audio").iterdir())} == {*columns["audio"], first["audio"][1]}
