"""Chains through the real command."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from tests.chains import chain_arguments
from tests.makers import PLUGINS, WEIGHT, processes_in, records, save_onnx, wait_until

pytestmark = pytest.mark.slow

X = np.arange(3000, dtype=np.float32)[:, None].repeat(4, axis=1)


@pytest.fixture
def arguments(net):
    """Each step's engine notes the first number of its rows: the row's own, or that less 10,000."""
    np.save("in.npy", X)
    save_onnx("less.onnx", "g (float[N,4] x) => (float[N,4] y) { y = Sub(x, c) }", {"c": np.float32(10_000)})
    steps = {"less": {"model": {"path": "less.onnx"}}, "times": {"model": {"path": net}, "data": {"column": "less_y"}}}
    return ["--config-dir", "conf", *chain_arguments(steps, "in.npy", "tracking=none", "batch_size=50")]


@pytest.fixture
def slow(arguments):
    Path("conf/engine").symlink_to(PLUGINS / "engine")
    Path("conf/outside.py").symlink_to(PLUGINS / "outside.py")
    return [*arguments, "engine=slow"]


def assert_right(output="out.parquet"):
    np.testing.assert_allclose(pq.read_table(output)["times_y"].to_pylist(), (X - 10_000) @ WEIGHT, rtol=1e-6)


def test_a_second_run_is_turned_away_and_a_killed_one_repeats_no_saved_work(command, slow, tmp_path):
    first = subprocess.Popen([sys.executable, "-m", "pipeline", *slow], env={**os.environ, "DELAY": "0.1"})
    try:
        wait_until(lambda: list(Path(".out.parquet.partial/steps/times").glob("*/*.arrow")))
        for process in processes_in(tmp_path):
            process.suspend()
        assert "Another job is writing" in command(*slow, expect=2).stderr
    finally:
        first.kill()
        for process in processes_in(tmp_path):
            with suppress(psutil.NoSuchProcess):
                process.resume()
    first.wait()
    wait_until(lambda: not processes_in(tmp_path))
    assert not Path("out.parquet").exists()

    Path("seen").unlink()
    command(*slow)
    assert_right()
    less, times = (step.metrics for record in records() if record.status == "finished" for step in record.steps)
    assert less.rows_resumed == len(X) > times.rows_resumed > 0
    seen = {int(number) + 10_000 for number in Path("seen").read_text().split()}
    assert seen == set(range(times.rows_resumed, len(X)))
    assert not Path(".out.parquet.partial").exists()


def test_one_timeout_holds_for_the_whole_chain(command, slow):
    done = command(*slow, "timeout_s=4", expect=1, env={"DELAY": "1"})
    assert "Timed out" in done.stderr and [record.status for record in records()] == ["failed"]


@pytest.mark.thorough
def test_a_chain_and_its_update_run_on_ray(command, arguments):
    pytest.importorskip("ray")
    np.save("in.npy", X[:2000])
    command(*arguments)
    np.save("in.npy", X)
    command(*arguments, "job.executor=ray", "job.update=true")
    assert_right()
    latest = max(records(), key=lambda record: record.started)
    assert [(step.engine.executor, step.metrics.rows_computed) for step in latest.steps] == [("ray", 1000)] * 2
