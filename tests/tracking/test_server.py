import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.makers import free_port, mlflow_runs, records, wait_until

pytestmark = pytest.mark.slow


@contextmanager
def serving(port, *arguments):
    def answers():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200

    server = subprocess.Popen([sys.executable, "-m", *arguments, "--port", str(port)], start_new_session=True)
    try:
        wait_until(answers)
        yield psutil.Process(server.pid)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_ui_serves_the_runs_on_loopback_only(command, quick):
    command(*quick, "output_dir=elsewhere")
    with serving(port := free_port(), "pipeline", "ui", "output_dir=elsewhere") as server:
        (run,) = mlflow_runs(f"http://127.0.0.1:{port}")
        assert run.info.run_id == records("elsewhere")[0].run_id
        artifact = f"http://127.0.0.1:{port}/get-artifact?run_id={run.info.run_id}&path=config.yaml"
        assert b"batch_size" in urllib.request.urlopen(artifact).read()
        sockets = [s for process in (server, *server.children(recursive=True)) for s in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


def test_sync_reaches_the_server_once_it_is_back(command, quick):
    uri = f"http://127.0.0.1:{(port := free_port())}"
    command(*quick, f"tracking.uri={uri}")
    assert "cannot be reached" in command("sync", expect=1).stderr
    with serving(port, "mlflow", "server", "--backend-store-uri", "sqlite:///server.db", "--workers", "1"):
        command("sync", "tracking.timeout_s=60")
        # As if the command had died between the upload and its note of it.
        (record,) = records()
        record.run_id = None
        record.save()
        command("sync", "tracking.timeout_s=60")
        assert [(run.info.run_id, run.info.status) for run in mlflow_runs(uri)] == [(records()[0].run_id, "FINISHED")]


def test_a_deleted_experiment_is_explained(command, quick):
    from mlflow import MlflowClient

    command(*quick)
    MlflowClient(records()[0].tracking.uri).delete_experiment(mlflow_runs()[0].info.experiment_id)
    assert "mlflow experiments restore" in command(*quick).stderr
    assert "Uploaded 1" in command("sync", "tracking.experiment=another").stdout
