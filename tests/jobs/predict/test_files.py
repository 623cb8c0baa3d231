"""The job among other files and other jobs."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pipeline import RequestError
from pipeline.config.schema import DataConfig
from pipeline.data.dataset import Dataset
from pipeline.jobs.predict import attempt, progress_folder
from pipeline.jobs.predict.journal import Journal
from tests.makers import WEIGHT, photo, predict, write

HEADER = "a,b,c,d\n"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npy"])
@pytest.mark.slow
def test_our_own_output_is_input_only_where_it_is_named(net, suffix):
    write("in/rows.csv", HEADER + "1,2,3,4\n")
    for name in ("out", "out", "deep/next"):
        assert predict(net, "in", output=f"in/{name}.{suffix}")[1].metrics.rows == 1
    listed = json.loads(Path(".input_files.json").read_text())
    assert listed == {"taken": ["rows.csv"], "left_out": {f"out.{suffix}": "our own output"}}
    shutil.move("in", "moved")
    for path, name in [("moved", "rows"), (f"moved/out.{suffix}", "out"), ("moved/deep", "next")]:
        assert [file.stem for file in Dataset(DataConfig(path=path)).files] == [name]


def test_a_file_that_takes_an_outputs_name_is_data(net):
    predict(net, write("in/rows.csv", HEADER + "1,2,3,4\n"), output="in/out.csv")
    assert Dataset(DataConfig(path="in")).rows == 1
    write("in/out.csv", HEADER + "5,6,7,8\n")
    assert Dataset(DataConfig(path="in")).rows == 2
    with pytest.raises(RequestError, match="is the input"):
        predict(net, "in", output="in/out.csv")


@pytest.mark.slow
def test_each_model_takes_its_own_kind_of_file(bert, resnet):
    write("in/reviews.csv", "text\na cat\n")
    photo(0).save("in/logo.jpg")
    for task in ("auto", "embed"):
        assert predict(bert, "in", "engine=torch", f"task={task}")[0]["text"] == ["a cat"]
        with pytest.raises(RequestError, match="only images"):
            predict(bert, "in/logo.jpg", "engine=torch", f"task={task}")
    assert predict(resnet, "in", "engine=torch")[0]["image"] == ["logo.jpg"]


def test_a_folder_of_one_kind_is_checked_before_the_model_is_looked_for():
    write("in/1.csv", 'text\n"open\n')
    write("in/README.txt", "Notes")
    with pytest.raises(RequestError, match="quote"):
        predict(Path("absent.onnx"), "in")


def test_output_dir_is_not_data(net):
    for name in ("rows.csv", "outputs/report.csv"):
        write(name, HEADER + "1,2,3,4\n")
    assert predict(net, ".")[1].metrics.rows == 1


def test_a_run_folder_is_not_data():
    for name in ("rows.csv", "runs/1/result.json", "runs/1/run.log", "runs/1/predictions.parquet"):
        write(f"in/{name}", "text\na\n")
    assert Dataset(DataConfig(path="in")).rows == 1


def test_jobs_on_one_output_take_turns(monkeypatch):
    monkeypatch.setattr(progress_folder, "LOCK_POLL_S", 0)
    monkeypatch.setattr(progress_folder, "LOCK_WAIT_S", 600)
    alone = threading.Lock()

    def job(_):
        with (saved := Journal(Path("partial"), "key")).held():
            assert alone.acquire(blocking=False)
            (saved.folder / "draft").touch()
            saved.discard()
            alone.release()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(job, range(100)))
    assert not Path("partial").exists()


def test_the_job_that_comes_second_is_told(net, monkeypatch):
    write("in.csv", HEADER + "1,2,3,4\n")
    monkeypatch.setattr(progress_folder, "LOCK_WAIT_S", 0)
    with Journal(Path(".out.parquet.partial"), "other").held(), pytest.raises(RequestError, match="Another job"):
        predict(net, "in.csv")
    locked = progress_folder._locked
    monkeypatch.setattr(progress_folder, "_locked", lambda home: write("out.parquet", "the other's") and locked(home))
    with pytest.raises(RequestError, match="already exists"):
        predict(net, "in.csv", "job.overwrite=false")


@pytest.mark.parametrize("content", [HEADER + "9,9,9,9.0\n" * 5000, HEADER + "1,2,3,4\n", '"', None], ids=range(4))
@pytest.mark.parametrize("moment", ["__init__", "finish"])
@pytest.mark.slow
def test_an_input_that_changes_is_named_and_spoils_no_saved_row(net, monkeypatch, content, moment):
    path, method = write("in.csv", original := HEADER + "1,2,3,4\n" * 50), getattr(attempt.Attempt, moment)

    def change_first(*arguments):
        path.unlink() if content is None else write(path, content)
        return method(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RequestError, match=r"in.csv changed while"):
        patch.setattr(attempt.Attempt, moment, change_first)
        predict(net, path)
    assert not Path("out.parquet").exists()
    np.testing.assert_allclose(predict(net, write(path, original))[0]["y"], [[1, 2, 3, 4] @ WEIGHT] * 50, rtol=1e-6)
