import itertools
import json
import os
import threading
from pathlib import Path

import pytest

import pipeline
from pipeline import RequestError
from pipeline.sweeps.hardware import own_cores
from tests.hosts import Host, needs_namespaces
from tests.makers import PLUGINS, mlflow_runs, records

SECRET = "hunter2-hunter2"
SWEEP = ["--config-dir", PLUGINS, "-m", "stages.last=outside.hold_the_cores", f"tracking.tags.api_token={SECRET}"]
pins = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no CPU affinity here")


def assert_no_core_was_shared():
    for record in records():
        assert record.data.held[0] == record.cores.cpus
        assert record.engine.threads == len(record.cores.cpus)
    for (one, start, end), (other, began, ended) in itertools.combinations((r.data.held for r in records()), 2):
        assert not {*one} & {*other} or end <= began or ended <= start


def assert_one_parent_and_report(jobs):
    (folder,) = Path("outputs").glob("*_sweep_*")
    assert len(json.loads((folder / "report.json").read_text())["runs"]) == len(records()) == jobs
    parent = json.loads((folder / "sweep.json").read_text())["run_id"]
    found = {run.info.run_id: (run.info.status, run.data.tags.get("mlflow.parentRunId")) for run in mlflow_runs()}
    assert found == {parent: ("FINISHED", None)} | {record.run_id: ("FINISHED", parent) for record in records()}


@pins
@pytest.mark.slow
def test_submitit_keeps_the_parent_the_report_and_resume(command, quick):
    sweep = [*SWEEP, *quick, "hydra/launcher=submitit_local", "experiment=secretive"]
    command(*sweep, "threads=1,auto")
    first = {record.id for record in records()}
    assert_no_core_was_shared()
    assert len({record.environment.usable_cores for record in records()}) == 1
    command(*sweep, "threads=1,auto", "sweep.resume=true")
    assert {record.id for record in records()} == first
    assert_one_parent_and_report(2)
    assert not [file for file in Path("outputs").rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pins
@pytest.mark.slow
@needs_namespaces
@pytest.mark.thorough
def test_ray_runs_jobs_in_the_commands_folder_and_refuses_what_hosts_cannot_share(quick, tmp_path):
    sweep = [*SWEEP, *quick, "model.path=net.onnx", "hydra/launcher=ray", "threads=1"]
    joined = [*sweep, "hydra.launcher.ray.init.address=auto"]
    with Host("head") as head, Host("second", hidden=[tmp_path]) as second:
        head.link(second)
        head.start_ray(cores=2)
        head.pipeline(*joined, "seed=1,2")
        assert_no_core_was_shared()
        assert_one_parent_and_report(2)

        second.start_ray(cores=4, head=head)
        assert "pipeline server" in head.pipeline(*joined, "seed=3,4", expect=2).stderr
        there = "+hydra.launcher.ray.remote.num_cpus=4"
        assert "A job on second cannot see" in head.pipeline(*joined, there, "tracking=none", expect=2).stderr
        assert len(list(Path("outputs").glob("*_sweep_*"))) == 1


@pytest.mark.slow
def test_slurm_refuses_sqlite_before_anything_is_submitted(quick):
    with pytest.raises(RequestError, match=r"SQLite.*tracking.uri="):
        pipeline.sweep([*quick, "hydra/launcher=submitit_slurm", "seed=1,2"])
    assert not list(Path("outputs").iterdir())


@pytest.mark.slow
def test_jobs_that_share_their_cores_say_so(command, net, quick):
    sweep = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "sweep.own_cores=false", "tracking=none"]
    done = command(*sweep, *quick[2:], "model=buffer", "batch_size=1,2,3", stdin=net.read_bytes())
    assert "[1/3]" in done.stderr and "cores were shared" in done.stderr
    assert [(record.engine.batch_size, record.cores.own) for record in records()] == [(n, False) for n in (1, 2, 3)]


@pytest.mark.slow
def test_a_job_that_the_launcher_loses_leaves_a_sweep_to_resume(command, quick):
    sweep = ["--config-dir", PLUGINS, "-m", *quick, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "tracking=none"]
    sweep += ["seed=1,2", "sweep.own_cores=false", "stages.last=outside.end_the_second_job_once"]
    assert "same command again" in command(*sweep, expect=1).stderr
    assert "already done" in command(*sweep).stderr
    assert [record.status for record in records()].count("finished") == 2


@pins
def test_a_job_waits_until_all_of_its_cores_are_free(empty_cache):
    allowed, got = os.sched_getaffinity(0), []

    def wide_job():
        with own_cores(len(allowed)) as cpus:
            got.extend(cpus)

    second = threading.Thread(target=lambda: os.sched_setaffinity(0, allowed) or wide_job())
    with own_cores(1) as cpus:
        assert sorted(os.sched_getaffinity(0)) == cpus and len(cpus) == 1
        second.start()
        second.join(0.3)
        assert not got
    second.join(60)
    assert {*got} == os.sched_getaffinity(0) == allowed
