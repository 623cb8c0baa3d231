import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from pipeline import RequestError, RunError
from pipeline.jobs.predict import checkpoints, journal
from pipeline.jobs.predict.journal import Journal
from pipeline.predictor.batches import ROW
from tests.makers import PLUGINS, WEIGHT, affine_onnx, predict, processes_in, records, wait_until, write

X = np.arange(9000, dtype=np.float32)[:, None].repeat(4, axis=1)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.permutations(range(40)), st.integers(1, 9), st.sampled_from([64, 1 << 20]))
def test_results_come_back_in_order_however_they_were_saved(monkeypatch, order, chunks, slice_bytes):
    monkeypatch.setattr(journal, "SLICE_BYTES", slice_bytes)
    for part in np.array_split(order, chunks):
        with (saved := Journal(Path("partial"), "key")).held():
            assert not saved.done(0) & set(part)
            saved.commit(0, [pa.table({ROW: part, "y": part * 2})])
    assert pa.concat_tables(saved.in_order(0, 40, saved.schema()))["y"].to_pylist() == list(range(0, 80, 2))
    saved.discard()


@pytest.mark.slow
def test_kill_9_then_the_same_command(command, net, tmp_path):
    np.save("in.npy", X)
    arguments = ["--config-dir", str(PLUGINS), "engine=slow", "model=files", f"model.path={net}", "tracking=none"]
    arguments += ["job=predict", "data.path=in.npy", "job.output=out.npy", "batch_size=50"]
    process = subprocess.Popen([sys.executable, "-m", "pipeline", *arguments], env={**os.environ, "DELAY": "0.2"})
    wait_until(lambda: list(Path(".out.npy.partial").glob("*/*.arrow")))
    process.kill()
    process.wait()
    wait_until(lambda: not processes_in(tmp_path))
    assert not Path("out.npy").exists()

    Path("seen").unlink()
    assert "resumed" in command(*arguments).stdout
    np.testing.assert_allclose(np.load("out.npy"), X @ WEIGHT, rtol=1e-6)
    (resumed,) = [record.metrics.rows_resumed for record in records() if record.status == "finished"]
    assert resumed > 0
    assert sorted(set(map(int, Path("seen").read_text().split()))) == list(range(resumed, 9000))
    assert not Path(".out.npy.partial").exists()


@pytest.fixture
def interrupted(net, monkeypatch):
    """A job whose disk filled up after its first chunk."""
    np.save("in.npy", X)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "COMMIT_EVERY_S", 0)
        commit = Journal.commit

        def fill_up(self, window, results):
            if list(self.folder.iterdir()):
                raise OSError(errno.ENOSPC, "No space left on device")
            commit(self, window, results)

        patch.setattr(Journal, "commit", fill_up)
        with pytest.raises(RunError, match=r"No space left.*same command"):
            predict(net, "in.npy")
    assert not Path("out.parquet").exists()


@pytest.mark.parametrize("change", ["nothing", "model", "input", "config", "damaged chunk"])
@pytest.mark.slow
def test_saved_rows_serve_only_the_same_job(interrupted, net, change):
    weight, rows = WEIGHT * (2 if change == "model" else 1), X + (change == "input")
    np.save("in.npy", rows)
    if change == "damaged chunk":
        next(Path(".out.parquet.partial").glob("*/*.arrow")).write_bytes(b"")
    overrides = ["engine.options.graph_optimization_level=none"] * (change == "config")
    columns, record = predict(affine_onnx(net, weight=weight), "in.npy", *overrides)
    np.testing.assert_allclose(columns["y"], rows @ weight, rtol=1e-6)
    assert (record.metrics.rows_resumed > 0) == (change == "nothing")


def test_work_before_a_bad_row_is_kept_for_skip(net):
    write("in.csv", "a,b,c,d\n" + "".join(f"{n},2,3,4\n" for n in range(5000)) + "1,2,x,4\n")
    with pytest.raises(RequestError, match="Row 5001"):
        predict(net, "in.csv")
    metrics = predict(net, "in.csv", "job.on_error=skip")[1].metrics
    assert (metrics.rows, metrics.rows_resumed, metrics.rows_failed) == (5001, 4096, 1)


def test_nothing_is_written_over(net):
    np.save("in.npy", X[:3])
    Path("alias.npy").symlink_to("in.npy")
    write("done.npy", "mine")
    for output, overrides, message in (
        ("in.npy", [], "is the input"),
        ("alias.npy", [], "is the input"),
        ("done.npy", ["job.overwrite=false"], "job.overwrite=true"),
        ("out.xlsx", [], r"\.parquet"),
    ):
        with pytest.raises(RequestError, match=message):
            predict(net, "in.npy", *overrides, output=output)
    assert (np.load("in.npy").shape, Path("done.npy").read_text()) == ((3, 4), "mine")


@pytest.mark.parametrize(("keep_nan", "kept"), [(False, {1}), (True, {0, 1})])
def test_saved_nan_is_run_again_unless_it_is_a_result(keep_nan, kept):
    with (saved := Journal(Path("partial"), "key")).held():
        for row, vector in enumerate([[1.0, np.nan], [1.0, 2.0]]):
            saved.commit(0, [pa.table({ROW: [row], "embedding": [vector]})])
        assert (saved.recover(True, keep_nan), saved.done(0)) == (len(kept), kept)
