"""From MLflow's tags, params and metrics, `runs` and `history` give what they give from the folders."""

import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from pipeline.cli.main import main
from pipeline.records.run import RunRecord
from pipeline.tracking.download import download_runs
from pipeline.tracking.store import Destination
from pipeline.tracking.upload import Upload
from tests.makers import free_port, records
from tests.nights import chain, failure, night, worked
from tests.tracking.test_server import serving

pytestmark = pytest.mark.slow


@pytest.fixture
def asked(capsys):
    def run(*arguments, expect=0):
        assert main([*arguments, "--json"]) == expect
        return json.loads(capsys.readouterr().out)

    return run


def upload(uri, made):
    """Upload a record, and a chain's steps as the runs that they are."""
    copier = Upload(Destination(uri, "nights", 60))
    copier.copy(RunRecord.load(made["folder"]))
    for number, step in enumerate(made.get("steps", ())):
        own = {key: value for key, value in step.items() if key != "name"}
        own["step"] = {"name": step["name"], "chain_id": made["id"]}
        copier.copy(RunRecord.load(night(number, own, root="steps")["folder"]))


def comparable(found):
    kept = ("id", "status", "job", "model", "task", "input", "error", "speed", "label_shares", "changed", "moved")
    parts = [[run, *run["steps"]] for run in found["runs"]]
    return [[{key: part.get(key) for key in (*kept, "name")} for part in run] for run in parts]


def test_a_store_gives_the_same_as_the_folders(asked, monkeypatch):
    # `download_runs` is meant for a worker, and sets MLflow's variables.
    monkeypatch.setattr("pipeline.tracking.download.fail_fast", lambda _: None)
    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    assert main(["runs", f"tracking.uri={uri}"]) == 2
    assert not Path("mlflow.db").exists()
    upload(uri, chained := night(0, chain(zebra=(worked(9), {"en": 3}), apple=(worked(90), {}))))
    download_runs({"tracking": {"uri": uri, "timeout_s": 5}, "output_dir": "absent"}, chained["id"], Path("fetched"))
    assert [record.id for record in records("fetched")] == [chained["id"]]
    assert RunRecord.load("fetched/steps/apple").id == chained["steps"][1]["id"]
    for day in range(1, 5):
        upload(uri, night(day, {"metrics": worked(100), "label_counts": {"a.b": 250, "c=(d)": 250}}))
    upload(uri, night(5, failure()))
    moved = {"metrics": worked(50), "label_counts": {"a.b": 500}, "environment.packages.numpy": "2.10"}
    upload(uri, night(6, moved | {"model.sha256": "1" * 64}))
    client = MlflowClient(uri)
    client.create_run("0", tags={"id": "someone else's"})
    shutil.rmtree("mlartifacts")

    server = f"tracking.uri={uri}"
    assert comparable(asked("runs", server)) == comparable(asked("runs"))
    history = asked("history", server, expect=3)
    assert comparable(history) == comparable(asked("history", expect=3))
    assert [each["name"] for each in history["runs"][-1]["moved"]] == ["throughput_per_s", "a.b", "c=(d)"]

    for our_id, lease in (("a" * 12, "1"), ("b" * 12, "9" * 12)):
        client.create_run("0", tags={"id": our_id, "alive_until": lease})
    newest = asked("runs", server, "--since=1h")["runs"]
    assert {run["id"][0]: run["status"] for run in newest} == {"a": "abandoned", "b": "running"}


@pytest.mark.thorough
def test_a_servers_ids_serve_compare_and_reproduce(command, quick, monkeypatch):
    # Its job runner starts several more processes.
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    uri = f"http://127.0.0.1:{(port := free_port())}"
    tracked = [f"tracking.uri={uri}", "tracking.timeout_s=30"]
    assert "cannot be reached" in command("runs", *tracked, expect=2).stderr
    store = ("--backend-store-uri=sqlite:///server.db", "--artifacts-destination=artifacts")
    with serving(port, "mlflow", "server", "--host=127.0.0.1", "--workers=1", *store):
        command("-m", *quick, *tracked, "seed=1,2", "output_dir=lost")
        ours = [record.id for record in records("lost")][::-1]
        shutil.rmtree("lost")
        _, *rows = command("runs", "--server", env={"MLFLOW_TRACKING_URI": uri}).stdout.splitlines()
        assert [row.split()[0] for row in rows] == ours
        assert rows[0].endswith("seed=2")
        assert "NEW takes 1.00x" in command("compare", ours[0], ours[0], *tracked).stdout
        assert "identical" in command("reproduce", ours[1], *tracked).stdout
