import socket
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient

import pipeline
from pipeline import RunRecord
from pipeline.records.steps import step_records
from pipeline.tracking.flatten import LEASE_TAG, PARENT_TAG
from pipeline.tracking.leases import _close
from pipeline.tracking.store import Destination
from pipeline.tracking.tracker import Tracker
from tests.makers import PLUGINS, mlflow_runs, processes_in, records, start, wait_until
from tests.two_steps import PRIVATE, two_steps

pytestmark = pytest.mark.slow


def family():
    """Each MLflow run's name, with its status and its parent's name."""
    runs = {run.info.run_id: run for run in mlflow_runs()}
    names = {run_id: run.info.run_name for run_id, run in runs.items()}
    return sorted((names[key], run.info.status, names.get(run.data.tags.get(PARENT_TAG))) for key, run in runs.items())


WHOLE = [
    ("a > b", "FINISHED", None),
    ("a: first.onnx onnxruntime cpu", "FINISHED", "a > b"),
    ("b: second.onnx onnxruntime cpu", "FINISHED", "a > b"),
]


def test_a_chain_is_a_parent_with_a_child_for_each_step(command):
    chain = pipeline.run(two_steps())
    assert family() == WHOLE
    runs, steps = {run.info.run_id: run.data for run in mlflow_runs()}, step_records(chain)
    parent, child = runs[chain.run_id], runs[steps["b"].run_id]
    assert parent.params["steps.b.model.path"] == child.params["model.path"] == "second.onnx"
    assert not [key for key in parent.params if key.startswith(("model.", "task."))]
    assert parent.metrics["steps.b.rows"] == child.metrics["rows"] == 5
    seconds = sum(child.metrics[f"{stage}_seconds"] for stage in ("load", "build", "execute"))
    assert parent.metrics["steps.b.seconds"] == pytest.approx(seconds)
    assert (child.tags["step.name"], child.tags["step.chain_id"]) == ("b", chain.id)
    sent = [file for file in Path("outputs").glob("**/artifacts/**/*") if file.is_file()]
    assert sorted(file.name for file in sent) == sorted(["config.yaml", "record.json", "run.log"] * 3)
    assert not [file for file in sent if f"{PRIVATE:.0f}".encode() in file.read_bytes()]

    chain.folder.rename("elsewhere")
    assert "Outputs are identical" in command("reproduce", chain.run_id).stdout


def test_sync_closes_a_killed_chain_with_its_steps(command, tmp_path):
    hang = "steps.b.stages.wait={_target_:outside.misbehave,fault:hang,before:execute}"
    process = start("--config-dir", PLUGINS, *two_steps(), hang)
    wait_until(Path("hanging").exists)
    process.kill()
    process.wait()
    wait_until(lambda: not processes_in(tmp_path), 10)
    command("sync")
    (chain,) = records()
    assert family() == [("a > b", "KILLED", None), WHOLE[1], ("b: second.onnx onnxruntime cpu", "KILLED", "a > b")]
    steps = step_records(chain)
    assert (chain.error.stage, steps["a"].status, steps["b"].status) == ("steps", "finished", "killed")


def test_a_silent_server_is_waited_for_once_and_sync_then_links_the_steps(command, monkeypatch):
    sent, send = [], Tracker._send
    monkeypatch.setattr(Tracker, "_send", lambda *given: sent.append(given[1].id) or send(*given))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        chain = pipeline.run([*two_steps(), f"tracking.uri={uri}", "tracking.timeout_s=0.3"])
    assert sent == [chain.id]
    assert [text[:18] for text in chain.warnings] == ["Not in MLflow yet."]

    command("sync", "tracking.uri=sqlite:///outputs/mlflow.db")
    assert family() == WHOLE
    late = step_records(RunRecord.load(chain.folder)).values()
    assert [(bool(step.run_id), step.warnings) for step in late] == [(True, [])] * 2


@pytest.mark.thorough
def test_a_step_that_missed_the_store_goes_with_its_chain():
    chain = pipeline.run([*two_steps(), "tracking=none"])
    with Tracker() as tracker:
        tracker.upload(chain, Destination(f"sqlite:///{Path('outputs/mlflow.db').absolute()}", "late", 5))
    assert family() == WHOLE


def test_a_step_that_is_alive_keeps_its_chain_and_its_sweep_open():
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    experiment = client.create_experiment("leases", Path("artifacts").absolute().as_uri())

    def opened(left_s, parent=None):
        tags = {LEASE_TAG: f"{time.time() + left_s:.0f}"} | ({PARENT_TAG: parent} if parent else {})
        return client.create_run(experiment, tags=tags).info.run_id

    sweep = opened(-60)
    opened(600, opened(-60, sweep))
    dead_chain = opened(-60, sweep)
    dead_step = opened(-60, dead_chain)
    assert set(_close(client, experiment)) == {dead_chain, dead_step}
