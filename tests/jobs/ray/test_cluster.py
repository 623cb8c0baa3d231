"""Real Ray clusters, on hosts that have no route out."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.hosts import Host, needs_namespaces
from tests.makers import PLUGINS, WEIGHT, predict, records, wait_until, write

pytestmark = [pytest.mark.slow, needs_namespaces]

SENTENCES = (Path(pipeline.__file__).parent / "tasks/sentences.txt").read_text().splitlines()
SERVER = "http://head:5000"
READ_RUNS = f"""
import json, mlflow
client = mlflow.MlflowClient("{SERVER}")
runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
rates = lambda run: [m.value for m in client.get_metric_history(run.info.run_id, "worker_throughput_per_s")]
print(json.dumps({{run.info.run_id: [run.info.status, sorted(rates(run))] for run in runs}}))
"""


def test_two_nodes_lose_one_and_then_the_driver(bert, tmp_path, tmp_path_factory, open_folder):
    """The second node sees neither the model, the input, the cache nor the engine's code."""
    write("rows.csv", "id,text\n" + "".join(f'{n},"{SENTENCES[n % len(SENTENCES)]} {n}"\n' for n in range(6000)))
    expected, _ = predict(bert, "rows.csv", "batch_size=8", "engine=onnxruntime")
    job = ["--config-dir", PLUGINS, "model=files", f"model.path={bert}", "engine=stalling", "job=predict"]
    job += [f"engine.flags={open_folder}", "job.executor=ray", "job.address=auto", "batch_size=8", "device=cpu"]
    job += ["data.path=s3://data/in/rows.csv", f"tracking.uri={SERVER}", "tracking.timeout_s=60"]
    hidden = [Path(os.environ["PIPELINE_CACHE"]).parent, PLUGINS]

    def start(output, *stalling):
        for host in stalling:
            (open_folder / f"{host.name}.stalled").unlink(missing_ok=True)
            (open_folder / f"{host.name}.stall").touch()
        command = head.start(sys.executable, "-m", "pipeline", *job, f"job.output=s3://data/{output}")
        flags = [open_folder / f"{host.name}.stalled" for host in stalling]
        wait_until(lambda: all(flag.exists() for flag in flags) or command.poll() is not None, 300)
        assert command.poll() is None
        return command

    def assert_whole(output):
        head.copy(f"s3://data/{output}", tmp_path / output)
        found = pq.read_table(output).to_pydict()
        assert [*found] == [*expected] and (found["id"], found["text"]) == (expected["id"], expected["text"])
        np.testing.assert_allclose(found["embedding"], expected["embedding"], atol=1e-5)

    with Host("head") as head, Host("second", hidden) as second:
        head.link(second)
        serve = ["pipeline", "server", "--workers=1", "--host=0.0.0.0", "--folder", open_folder]
        server = head.start(*serve, stdout=subprocess.PIPE)
        head.start_ray(cores=1)
        second.start_ray(cores=1, head=head)
        head.start_s3("data")
        head.copy(tmp_path / "rows.csv", "s3://data/in/rows.csv")
        assert "MLflow is at" in server.stdout.readline()

        command = start("first.parquet", head, second)
        # Like a power cut: no connection is closed.
        second.run("ip", "link", "set", "eth0", "down", cwd="/")
        second.close()
        (open_folder / "head.stall").unlink()
        assert command.wait(300) == 0
        assert_whole("first.parquet")
        (record,) = records()
        assert {worker.host for worker in record.workers if worker.rows} == {"head", "second"}
        assert sum(worker.rows for worker in record.workers) == record.metrics.rows == 6000
        assert any("Nodes that were lost: second" in warning for warning in record.warnings)
        rates = sorted(worker.throughput_per_s for worker in record.workers)
        assert json.loads(head.python(READ_RUNS)) == {record.run_id: ["FINISHED", pytest.approx(rates)]}

        job.append("+engine.calls=400")
        start("second.parquet", head)
        head.command().kill()
        (open_folder / "head.stall").unlink()
        head.pipeline(*job, "job.output=s3://data/second.parquet")
        assert_whole("second.parquet")
        resumed = records()[-1]
        assert 0 < resumed.metrics.rows_resumed == 6000 - sum(worker.rows for worker in resumed.workers)


def test_a_local_cluster_replaces_a_worker_and_leaves_nothing_behind(net):
    rows = np.arange(4000, dtype=np.float32).reshape(-1, 4)
    rows[700] = -1
    np.save("rows.npy", rows)
    job = ["--config-dir", PLUGINS, "model=files", f"model.path={net}", "engine=crashing", "job=predict"]
    job += ["data.path=rows.npy", "job.executor=ray", "tracking=none", "job.output=out.npy", "streams=1", "threads=1"]
    with Host("laptop") as host, Host("neighbour") as neighbour:
        host.link(neighbour)
        command = host.start("pipeline", *job, f"engine.once={Path('crashed').absolute()}", stderr=subprocess.PIPE)
        wait_until(lambda: Path("crashed").exists() or command.poll() is not None, 300)
        assert {address for address, _ in host.listening()} <= {"127.0.0.1", "[::ffff:127.0.0.1]"}
        assert "lost and replaced: 1" in command.communicate(timeout=300)[1]
        np.testing.assert_allclose(np.load("out.npy"), rows @ WEIGHT, rtol=1e-6)
        wait_until(lambda: not host.processes())


@pytest.mark.thorough
def test_a_row_that_crashes_every_worker_ends_the_job(net):
    np.save("rows.npy", -np.ones((1, 4), np.float32))
    job = ["--config-dir", PLUGINS, "model=files", f"model.path={net}", "engine=crashing", "job=predict", "streams=1"]
    with Host("laptop") as host:
        done = host.pipeline(*job, "data.path=rows.npy", "job.executor=ray", "tracking=none", expect=1)
    assert "Ray gave up" in done.stderr
