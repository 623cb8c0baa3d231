"""The output is written while the model runs, and is the same for it."""

import errno
import hashlib
import random
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from pipeline import RequestError, RunError
from pipeline.jobs.predict import checkpoints, copier, follower
from pipeline.jobs.predict.assembly import Assembly
from pipeline.jobs.predict.delivery import ToOutput
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.reuse import Reuse
from pipeline.predictor.batches import BatchRunner
from tests.jobs.predict.test_update import COLUMNS, EXACT, counts, results_in, table
from tests.jobs.ray.test_parts import in_parts
from tests.makers import PLUGINS, affine_onnx, predict, wait_until, write

SUFFIXES = [".parquet", ".npy", ".csv", ".jsonl"]
WINDOW = 1000


@pytest.fixture
def net(monkeypatch):
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", WINDOW)
    return affine_onnx(Path("net.onnx"), weight=EXACT)


@pytest.fixture
def passes(monkeypatch):
    """For each reading of the results, whether it followed the model."""
    seen, slices = [], Assembly.slices

    def noted(self):
        seen.append(type(self) is not Assembly)
        return slices(self)

    monkeypatch.setattr(Assembly, "slices", noted)
    return seen


def right(values):
    return [None if value == "x" else (np.float32([value, 1, 2, 3]) @ EXACT).tolist() for value in values]


def drafts():
    return [*Path().glob(".*.partial/.out.*.tmp"), *Path().glob("**/part.parquet")]


@pytest.mark.parametrize("output", [*(f"out{suffix}" for suffix in SUFFIXES), "out/"])
def test_the_disk_has_the_first_rows_before_the_last_are_saved(net, monkeypatch, passes, output):
    commit = Journal.commit

    def held_back(self, window, results):
        if window == 5 * WINDOW:
            wait_until(lambda: any(draft.stat().st_size for draft in drafts()))
        commit(self, window, results)

    monkeypatch.setattr(Journal, "commit", held_back)
    # Every window has rows that repeat one in the first.
    table(values := [row % 7 if row % 50 == 0 else row for row in range(6 * WINDOW)])
    _, record = predict(net, "in.csv", COLUMNS, "batch_size=100", "threads=1", output=output)
    (file,) = Path(output).glob("*.parquet") if output == "out/" else [Path(output)]
    assert results_in(file) == right(values)
    assert passes == [True]
    assert output == "out/" or record.data.output_sha256 == hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.mark.parametrize("seed", range(6))
def test_repeats_and_bad_rows_in_any_place_give_the_same_file(net, monkeypatch, seed):
    draw, output = random.Random(seed), Path(f"out{SUFFIXES[seed % 4]}")
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", 5 + seed)
    monkeypatch.setattr(copier, "BUFFER_BYTES", draw.choice([50, 1 << 20]))
    values = ["x"] * draw.choice([0, 30]) + [draw.choice(["x", *range(40)]) for _ in range(90)]
    table(values)
    job = net, "in.csv", COLUMNS, "job.on_error=skip"
    if seed % 3:
        _, record = predict(*job, output=str(output))
    else:
        with in_parts(4, seed):
            _, record = predict(*job, output=str(output))
    computed = len(set(values) - {"x"}) + values.count("x")
    assert (results_in(output), counts(record)) == (right(values), [0, len(values) - computed, computed])
    assert record.metrics.rows_failed == values.count("x")

    monkeypatch.setattr(follower, "_may_follow", lambda *_: False)
    assert predict(*job, output=f"after{output.suffix}")[1].data.output_sha256 == record.data.output_sha256


def test_a_job_that_fails_leaves_the_old_output_and_no_draft(net, passes):
    table([*range(3 * WINDOW), "x"])
    old = write("out.jsonl", "mine")
    with pytest.raises(RequestError, match=f"Row {3 * WINDOW + 1}"):
        predict(net, "in.csv", COLUMNS, output=old.name)
    assert (passes, old.read_text(), drafts()) == ([True], "mine", [])
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("follower", "ahead"))]


def test_a_column_that_only_later_rows_have_is_not_lost(net, monkeypatch, passes):
    columns = BatchRunner.columns

    def with_one_more(self, answer, *rest):
        late = {"late": pa.array([1] * len(answer["y"]))} if answer["y"][:, 1].max() > 2 * WINDOW + 100 else {}
        return columns(self, answer, *rest) | late

    monkeypatch.setattr(BatchRunner, "columns", with_one_more)
    table(range(3 * WINDOW))
    found, _ = predict(net, "in.csv", COLUMNS)
    assert (found["y"], found["late"][0], found["late"][-1]) == (right(range(3 * WINDOW)), None, 1)
    assert passes == [True, False]


def test_a_draft_that_cannot_be_written_costs_no_row(net, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    table(range(3 * WINDOW))
    with monkeypatch.context() as patch:
        patch.setattr(pyarrow.parquet.ParquetWriter, "write_table", full)
        with pytest.raises(RunError, match=r"No space left.*same command"):
            predict(net, "in.csv", COLUMNS)
    assert not Path("out.parquet").exists()
    assert predict(net, "in.csv", COLUMNS)[1].metrics.rows_resumed == 3 * WINDOW


def test_a_draft_that_failed_for_a_moment_is_written_again(net, monkeypatch, passes):
    drafted, deliver, finish = [], ToOutput.deliver, follower.Follower.finish

    def failing_once(self, assembly, data):
        if not drafted:
            drafted.append(threading.current_thread())
            raise OSError(errno.ENOSPC, "No space left on device")
        return deliver(self, assembly, data)

    def once_it_has_failed(self, assemble):
        wait_until(self._draft[1].done)
        return finish(self, assemble)

    monkeypatch.setattr(ToOutput, "deliver", failing_once)
    monkeypatch.setattr(follower.Follower, "finish", once_it_has_failed)
    table(range(3 * WINDOW))
    assert predict(net, "in.csv", COLUMNS)[0]["y"] == right(range(3 * WINDOW))
    assert (drafted[0] is threading.main_thread(), passes) == (False, [False])


def test_a_whole_draft_waits_for_the_jobs_last_check(net, monkeypatch, passes):
    def refusing(_):
        # Time for a draft that did not wait to replace the output.
        time.sleep(0.3)
        raise RequestError("A file changed")

    monkeypatch.setattr(checkpoints, "COMMIT_EVERY_S", 0)
    monkeypatch.setattr(Reuse, "check_named_files", refusing)
    table(range(2 * WINDOW))
    old = write("out.parquet", "mine")
    with pytest.raises(RequestError, match="A file changed"):
        predict(net, "in.csv", COLUMNS)
    assert (passes, old.read_bytes()) == ([True], b"mine")


def test_a_users_task_is_not_followed(net, monkeypatch, passes):
    monkeypatch.syspath_prepend(PLUGINS)
    write("in.txt", "word\n" * 3 * WINDOW)
    columns, _ = predict(net, "in.txt", "task=lengths", f"hydra.searchpath=[file://{PLUGINS}]")
    assert (set(columns["first"]), passes) == ({4 * EXACT[:, 0].sum()}, [False])


def test_an_update_writes_nothing_in_the_time_that_it_is_compared_by(net, passes):
    table(range(3 * WINDOW))
    predict(net, "in.csv", COLUMNS, "job.update=true")
    assert passes == [False]


@pytest.mark.parametrize("order", "CF")
def test_an_input_that_is_read_whole_is_not_held_twice(net, monkeypatch, passes, order):
    monkeypatch.setattr("pipeline.data.binary.WINDOW_ROWS", 10)
    np.save("in.npy", rows := np.arange(160, dtype=np.float32).reshape(40, 4).copy(order))
    assert predict(net, "in.npy")[0]["y"] == (rows @ EXACT).tolist()
    assert passes == [order == "C"]
