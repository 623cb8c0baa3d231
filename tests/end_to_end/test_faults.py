import signal
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import pipeline
from tests.makers import PLUGINS, free_port, mlflow_runs, processes_in, records, start, wait_until

FAULTY = ["--config-dir", PLUGINS, "engine=reference"]


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """One database for these tests; making one takes longer than a run."""
    uri = f"sqlite:///{tmp_path_factory.getbasetemp()}/faults.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return lambda record: [run for run in mlflow_runs(uri) if run.data.tags["id"] == record.id]


def test_a_missing_gpu_is_never_a_cpu_run(command, quick):
    done = command(*quick, "device=cuda", "tracking=none", expect=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA" in done.stderr
    assert "device=cpu" in done.stderr
    assert [(r.status, r.device, r.metrics) for r in records()] == [("failed", {"requested": "cuda:0"}, {})]


def test_the_traceback_is_only_in_the_log(command, quick, net):
    net.write_bytes(net.read_bytes()[:40])
    assert "net.onnx is truncated" in command(*quick, "tracking=none", expect=2).stderr
    assert "Traceback" in (records()[0].folder / "run.log").read_text()


@pytest.mark.slow
def test_a_dying_worker_fails_its_run_and_no_other(command, quick, store, tmp_path):
    command("-m", *quick, *FAULTY, "engine.fault=raise,segfault,kill,null", expect=1)
    *failed, fine = records()
    for record, cause in zip(failed, ("on fire", "SIGSEGV", "SIGKILL"), strict=True):
        assert (record.status, record.error.stage) == ("failed", "execute")
        assert cause in record.error.message
        assert [(run.info.status, run.data.tags["error.stage"]) for run in store(record)] == [("FAILED", "execute")]
    assert fine.status == "finished"
    assert not processes_in(tmp_path)


def test_a_crash_names_its_stage(quick, tmp_path):
    stage = "stages.mine={_target_:outside.misbehave,fault:segfault,before:build}"
    with pytest.raises(pipeline.RunError, match="SIGSEGV") as failure:
        pipeline.run([*quick, "tracking=none", stage], config_dir=PLUGINS)
    assert failure.value.record.error.stage == "mine"
    wait_until(lambda: not processes_in(tmp_path), 5)


@pytest.mark.slow
def test_a_timeout(command, quick, store, tmp_path):
    stage = "stages.load={_target_:outside.misbehave,fault:hang}"
    assert "timeout_s=1.5" in command(*quick, *FAULTY, stage, "timeout_s=1.5", expect=1).stderr
    (record,) = records()
    assert (record.status, record.error.stage, store(record)[0].info.status) == ("failed", "load", "FAILED")
    assert not processes_in(tmp_path)


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(number, marks=pytest.mark.slow) for number in (signal.SIGTERM, signal.SIGKILL))],
)
@pytest.mark.slow
def test_a_signal_kills_the_run_and_all_its_processes(command, quick, store, tmp_path, number):
    process = start(*quick, *FAULTY, "engine.fault=hang")
    wait_until(Path("hanging").exists)
    assert "Nothing to upload" in command("sync").stdout
    process.send_signal(number)
    assert process.wait(60) == (-number if number == signal.SIGKILL else 130)
    wait_until(lambda: not processes_in(tmp_path), 10)
    if number == signal.SIGKILL:
        command("sync")
    (record,) = records()
    assert (record.status, record.error.stage) == ("killed", "execute")
    assert [run.info.status for run in store(record)] == ["KILLED"]


@pytest.mark.slow
@pytest.mark.thorough
def test_eight_commands_start_with_no_database(quick):
    assert [process.wait(600) for process in [start(*quick) for _ in range(8)]] == [0] * 8
    assert [run.info.status for run in mlflow_runs()] == ["FINISHED"] * 8
    assert {record.run_id for record in records()} == {run.info.run_id for run in mlflow_runs()}


@pytest.mark.parametrize("listening", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.slow
def test_a_dead_server_costs_no_run(command, quick, store, listening):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if listening else free_port()
        done = command(*quick, "tracking.timeout_s=0.5", env={"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"})
    assert "pipeline sync" in done.stderr
    assert [(record.status, record.run_id) for record in records()] == [("finished", None)]
    assert "Uploaded 1" in command("sync").stdout
    assert "Nothing to upload" in command("sync").stdout
    (record,) = records()
    assert [run.info.run_id for run in store(record)] == [record.run_id]


class Busy(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0 if self.path == "/health" else 2)
        self.send_response(200 if self.path == "/health" else 400)
        self.end_headers()
        self.wfile.write(b'{"error_code": "BAD_REQUEST", "message": "a late answer"}')


@pytest.mark.slow
def test_a_busy_server_is_waited_for(command, quick):
    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = command(*quick, "tracking.timeout_s=1", f"tracking.uri=http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert "a late answer" in done.stderr


@pytest.mark.slow
def test_secrets_reach_no_file(command, quick):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/x.yaml").write_text("# @package _global_\ntracking: {tags: {password: in-the-yaml}}\n")
    Path("mine/outside.py").write_text((PLUGINS / "outside.py").read_text())
    done = command(
        *("-m", "--config-dir=mine", "experiment=x", *quick, "stages.execute._target_=outside.leak"),
        *("tracking.tags.api_token=first-secret,second-secret", "tracking.tags.max_new_tokens=64"),
        "tracking.tags.mirror=https://me:in-a-uri@example.org/x",
        expect=1,
    )
    stored = b"".join(file.read_bytes() for file in Path("outputs").rglob("*") if file.is_file())
    for secret in ("first-secret", "second-secret", "in-the-yaml", "in-a-uri"):
        assert secret not in done.stdout + done.stderr
        assert secret.encode() not in stored
    assert [record.error.message for record in records()] == ["ValueError: refused ***"] * 2
    children = [run for run in mlflow_runs() if "mlflow.parentRunId" in run.data.tags]
    assert [run.data.params["tracking.tags.max_new_tokens"] for run in children] == ["64"] * 2
