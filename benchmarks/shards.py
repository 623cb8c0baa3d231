"""What does a row cost the command's node on Ray, with a folder as the output and with one file?

    python benchmarks/shards.py [--rounds N] [--rows SMALL LARGE]

The model is a matrix product that costs almost nothing, with MiniLM's output and batch size. It runs at int8 on new
rows each time, so that the gate's reading counts too. The node's time is that of the whole machine, which must be idle,
less the worker's. A row's cost is the slope between the two sizes.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.devices.cpu import cpu_name

JOB = ["job=predict", "model=files", "model.path=wide.onnx", "data.path=rows.parquet", "device=cpu", "tracking=none"]
JOB += ["precision=int8", "batch_size=16", "job.executor=ray", "streams=1", "threads=1"]
WORKERS = ("MapWorker", "WritingActor")
OUTPUTS = {"One file": "out.parquet", "A folder": "out/"}


def busy_s():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()


def costs(output):
    """Seconds of CPU outside the worker, and on the clock."""
    workers, before, start = {}, busy_s(), time.perf_counter()
    command = [sys.executable, "-m", "pipeline", *JOB, f"job.output={output}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                for process in psutil.Process(job.pid).children(recursive=True):
                    if any(name in " ".join(process.cmdline()) for name in WORKERS):
                        workers[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(0.05)
    assert job.returncode == 0 and workers, f"{command} failed"
    return np.array([busy_s() - before - sum(workers.values()), time.perf_counter() - start])


def check_and_delete(output, rows, weight):
    found = pq.read_table(output)["y"].combine_chunks().flatten().to_numpy().reshape(len(rows), -1)
    np.testing.assert_allclose(found[::97], rows[::97] @ weight, atol=0.05)
    shutil.rmtree(output) if Path(output).is_dir() else Path(output).unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 600_000])
    given, random = parser.parse_args(), np.random.default_rng()
    text = '<ir_version: 9, opset_import: ["": 18]> net (float[N,4] x) => (float[N,384] y) { y = MatMul(x, w) }'
    model, weight = onnx.parser.parse_model(text), random.random((4, 384), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    slopes = {name: [] for name in OUTPUTS}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        onnx.save(model, "wide.onnx")
        for number in range(given.rounds):
            for name in list(OUTPUTS)[:: -1 if number % 2 else 1]:
                found = []
                # The first fills the caches.
                for size in [100] * (number == 0) + given.rows:
                    rows = random.random((size, 4), np.float32)
                    pq.write_table(pa.table(list(rows.T), list("abcd")), "rows.parquet", row_group_size=50_000)
                    found.append(costs(OUTPUTS[name]))
                    check_and_delete(OUTPUTS[name], rows, weight)
                slopes[name].append((found[-1] - found[-2]) / (given.rows[1] - given.rows[0]) * 1e6)
    print(f"{cpu_name()}\n\n| Output | The node's CPU, µs a row | On the clock |\n|---|---|---|")
    for name, found in slopes.items():
        cells = (f"{statistics.median(each):.2f} ({min(each):.2f}-{max(each):.2f})" for each in np.transpose(found))
        print(f"| {name} | {' | '.join(cells)} |")
    single, parts = (statistics.median(each[0] for each in found) for found in slopes.values())
    print(f"\nA folder costs 1/{single / parts:.1f} of one file.")


if __name__ == "__main__":
    main()
