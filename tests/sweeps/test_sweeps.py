import json
import signal
from pathlib import Path

import pytest
import yaml

import pipeline
from tests.makers import PLUGINS, WEIGHT, affine_onnx, mlflow_runs, processes_in, records, start, wait_until, write

FAULTY = ["--config-dir", PLUGINS, "engine=reference", "tracking=none"]


def sweep_folder():
    (file,) = Path("outputs").glob("*/sweep.json")
    return file.parent


@pytest.mark.slow
def test_one_parent_holds_the_jobs_and_the_report(command, quick):
    done = command("-m", *quick, "device=cpu", "engine=onnxruntime", "precision=fp32,bf16", "batch_size=1,4")
    assert "[4/4]" in done.stderr
    assert "left)" in done.stderr
    runs = mlflow_runs()
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = [run for run in runs if run is not parent]
    assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id] * 4
    skipped = [run for run in children if run.data.tags["status"] == "skipped"]
    assert ["bf16" in run.data.tags["error.message"] for run in skipped] == [True, True]
    assert (parent.info.status, parent.data.metrics["jobs_finished"]) == ("FINISHED", 2)
    artifacts = {file.name for file in Path(parent.info.artifact_uri.removeprefix("file://")).iterdir()}
    assert artifacts >= {"report.html", "report.md", "report.csv", "report.json"}


@pytest.mark.slow
def test_thread_settings_do_not_leak(quick):
    runs = pipeline.sweep([*quick, "tracking=none", "threads=1,2,1"])
    assert [run.engine.threads for run in runs] == [1, 2, 1]


@pytest.mark.slow
def test_all_skipped_is_a_wrong_request(command, quick):
    command("-m", *quick, "tracking=none", "device=cpu", "engine=onnxruntime", "precision=bf16", "seed=0,1", expect=2)
    assert [record.status for record in records()] == ["skipped"] * 2


@pytest.mark.slow
def test_a_missing_device_is_a_failure(command, quick):
    command("-m", *quick, "tracking=none", "device=cuda,cpu", expect=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [record.status for record in records()] == ["failed", "finished"]


@pytest.mark.slow
def test_fail_fast(command, quick):
    done = command("-m", *quick, *FAULTY, "engine.fault=null,raise,null,null", "sweep.fail_fast=true", expect=1)
    assert [record.status for record in records()] == ["finished", "failed"]
    assert "Jobs not run after the failure: 2" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("how", [pytest.param(signal.SIGINT, marks=pytest.mark.thorough), signal.SIGKILL])
def test_an_interrupted_sweep_runs_only_what_is_missing(command, quick, how, tmp_path):
    stage = "stages.wait={_target_:outside.hang_at,batch_size:3,before:execute}"
    arguments = ["-m", *quick, *FAULTY, stage, "batch_size=1,2,3,4"]
    process = start(*arguments)
    wait_until(Path("hanging").exists)
    process.send_signal(how)
    process.wait(30)
    wait_until(lambda: not processes_in(tmp_path), 10)
    kept = [record.id for record in records() if record.status == "finished"]

    assert command(*arguments).stderr.count("already done") == len(kept) == 2
    ranked = json.loads((sweep_folder() / "report.json").read_text())["runs"]
    assert sorted((run["settings"]["batch_size"], run["status"]) for run in ranked) == [(n, "finished") for n in "1234"]
    assert set(kept) < {run["id"] for run in ranked}
    assert "already done" not in command(*arguments).stderr


@pytest.mark.slow
def test_resume_takes_a_wider_grid_but_not_a_changed_model(quick, net):
    def ids(sizes):
        return [run.id for run in pipeline.sweep([*quick, "tracking=none", "sweep.resume=true", f"batch_size={sizes}"])]

    first, wider = ids("1,2"), ids("1,2,3")
    assert (wider[:2], len(wider)) == (first, 3)
    affine_onnx(net, weight=WEIGHT + 1)
    changed = ids("1,2,3")
    assert len(changed) == 3
    assert set(changed).isdisjoint(wider)


@pytest.mark.slow
def test_a_list_of_cases_in_place_of_a_grid(command, quick):
    cases = [{"batch_size": 1, "threads": 1}, {"batch_size": 8, "engine": "reference"}]
    write("mine/experiment/two.yaml", "# @package _global_\n" + yaml.safe_dump({"sweep": {"cases": cases}}))
    write("mine/engine/reference.yaml", "_target_: tests.plugins.outside.ReferenceEngine")
    command("--config-dir", "mine", "experiment=two", *quick, "tracking=none")
    assert [(r.engine.name, r.engine.batch_size) for r in records()] == [("onnxruntime", 1), ("reference", 8)]


@pytest.mark.slow
def test_a_bundled_sweep(command, quick):
    command("experiment=batch_sizes", *quick, "tracking=none", "batch_size=2,16")
    assert [(r.engine.batch_size, r.config.objective) for r in records()] == [(n, "throughput_per_s") for n in (2, 16)]


OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=0"]


@pytest.mark.slow
def test_optuna_gets_the_objective_and_the_worst_value_for_a_failure(command, quick):
    space = ["engine.fault=choice(raise,'')", "batch_size=choice(1,64)", "objective=throughput_per_s"]
    command(*OPTUNA, "hydra.sweeper.n_trials=6", "hydra.sweeper.direction=maximize", *quick, *FAULTY, *space, expect=1)
    assert {record.status for record in records()} == {"finished", "failed"}
    found = yaml.safe_load((sweep_folder() / "optimization_results.yaml").read_text())
    assert found["best_value"] == max(record.metrics.get("throughput_per_s", 0) for record in records())


def test_a_sweeper_that_faces_the_wrong_way_is_refused(command, quick):
    done = command(*OPTUNA, *quick, "objective=throughput_per_s", "batch_size=1,2", expect=2)
    assert "hydra.sweeper.direction=maximize" in done.stderr
