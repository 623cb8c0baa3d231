"""What a short job waits for, starts and imports."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import pipeline
from pipeline.cache.packages import version
from pipeline.process import parent
from pipeline.process.forks import CAN_FORK
from pipeline.tracking.store import connect, sqlite_uri
from pipeline.tracking.tracker import Tracker
from tests.makers import mlflow_runs, start, wait_until, write

STAGES = """
import os
from threadpoolctl import threadpool_info
from pipeline.tasks.tensors import Tensors

def set_variable(context):
    os.environ["SET_BY_A_STAGE"] = "yes"

class Telling(Tensors):
    def infer(self, graph, feeds):
        pools = {pool["num_threads"] for pool in threadpool_info()}
        told = (os.environ.get("SET_BY_A_STAGE"), os.environ["OMP_NUM_THREADS"], pools)
        open("told", "w").write(repr(told))
        return super().infer(graph, feeds)
"""
CRASHING_STAGE = """
import ctypes, gc, os, sys
from pipeline.process.child import end_start_up

def crash(context):
    end_start_up()
    is_forked, is_set = "pipeline.cli.main" in sys.modules, b"/nowhere" in open("/proc/self/environ", "rb").read()
    print(f"forked: {is_forked}, at its start: {is_set}, {sys.argv}", gc.get_threshold()[0] < 10_000, end="")
    ctypes.CDLL(None).printf(b" from C")
    os._exit(7)
"""


@pytest.fixture
def job(net):
    from onnx import load

    width = load(net).graph.input[0].type.tensor_type.shape.dim[-1].dim_value
    np.save("rows.npy", np.ones((3, width), np.float32))
    return ["job=predict", "model=files", f"model.path={net}", "data.path=rows.npy", "device=cpu"]


def test_versions_are_those_of_the_standard_library():
    for package in ("numpy", "torch", "transformers", "hydra-core"):
        assert version(package) == importlib.metadata.version(package)
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        version("no-such-package")


@pytest.mark.slow
def test_rows_are_written_while_the_store_is_locked_and_the_run_follows(job):
    Path("outputs").mkdir()
    with FileLock("outputs/mlflow.db.lock"):
        running = start(*job, "job.output=out.parquet")
        wait_until(lambda: Path("out.parquet").exists() or running.poll() is not None)
        assert running.poll() is None
    assert running.wait(120) == 0
    (run,) = mlflow_runs()
    assert (run.info.status, run.data.metrics["rows"]) == ("FINISHED", 3)


@pytest.mark.slow
def test_a_lone_job_pauses_the_tracker_and_a_sweeps_job_waits_for_it(job, monkeypatch):
    calls = []
    for name in ("pause", "pause_renewals"):
        real = getattr(Tracker, name)
        monkeypatch.setattr(Tracker, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    pipeline.run(job)
    pipeline.sweep(job)
    assert calls == ["pause", "pause_renewals"]


@pytest.mark.skipif(not CAN_FORK, reason="needs fork")
def test_an_untracked_predict_job_starts_python_once(job, monkeypatch):
    started, real = [], parent.Program.__init__
    monkeypatch.setattr(parent.Program, "__init__", lambda *a, **k: started.append(a[1][0]) or real(*a, **k))
    pipeline.run([*job, "tracking=none"])
    assert started.count(sys.executable) == 1


@pytest.mark.slow
@pytest.mark.parametrize("variable", [None, "yes"])
def test_the_predict_process_has_its_threads_and_what_a_stage_set(job, variable):
    write("mine.py", STAGES)
    stage = ["stages.mine._target_=mine.set_variable", "stages.mine.before=build"] if variable else []
    pipeline.run([*job, "tracking=none", "threads=1", "task=tensors", "task._target_=mine.Telling", *stage])
    assert Path("told").read_text() == repr((variable, "1", {1}))


@pytest.mark.slow
@pytest.mark.skipif(not CAN_FORK, reason="needs fork")
@pytest.mark.parametrize("sets_a_variable", [False, True])
def test_a_worker_is_the_same_whether_the_command_forked_or_started_it(job, command, sets_a_variable):
    write("configs/mine.py", CRASHING_STAGE)
    variable = ["+hydra.job.env_set.LD_LIBRARY_PATH=/nowhere"] * sets_a_variable
    done = command(*job, "--config-dir=configs", "stages.mine._target_=mine.crash", *variable, expect=1)
    assert "exited with code 7" in done.stderr
    log = next(Path("outputs").glob("*/run.log")).read_text()
    assert f"forked: {not sets_a_variable}, at its start: {sets_a_variable}, ['-c'] True from C" in log
    assert [run.info.status for run in mlflow_runs()] == ["FAILED"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "spared"),
    [
        ("list(map(importlib.import_module, pipeline.runs.helpers.WORKER_MODULES))", "hydra omegaconf scipy torch"),
        ("import pipeline.sources.hub", "huggingface_hub.hf_api huggingface_hub.errors"),
        (
            "pipeline.tracking.imports.import_mlflow(True); import pipeline.tracking.upload",
            "hydra numpy pandas pyarrow fastapi",
        ),
    ],
)
def test_helpers_import_only_what_they_use(code, spared):
    before = "import importlib, sys, pipeline.runs.helpers, pipeline.tracking.imports"
    done = subprocess.run(
        [sys.executable, "-c", f"{before}; {code}; print(*sys.modules)"], capture_output=True, text=True
    )
    assert "pipeline" in done.stdout.split(), done.stderr
    assert not set(spared.split()) & set(done.stdout.split())


@pytest.mark.slow
def test_new_stores_are_copies_that_share_no_runs(empty_cache):
    first = connect(sqlite_uri(Path("one.db").absolute()))
    first.create_run("0")
    second = connect(sqlite_uri(Path("other.db").absolute()))
    assert (len(first.search_runs(["0"])), len(second.search_runs(["0"]))) == (1, 0)
    assert len(list(empty_cache.rglob("mlflow.db"))) == 1


@pytest.mark.slow
def test_mlflow_is_imported_whole_where_it_cannot_be_in_part():
    script = (
        "import pipeline.tracking.imports as i; i.NOT_FOR_SQLITE += ('alembic',); i.import_mlflow(True);"
        "import mlflow; print(mlflow.MlflowClient('sqlite:///new.db').create_run('0').info.status)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["RUNNING"], done.stderr


def test_a_worker_imports_no_hydra():
    program = "import sys, pipeline.runs.preload, pipeline.stages, pipeline.jobs.predict.job; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert {"hydra", "omegaconf"}.isdisjoint(imported.split())
