"""Does the harness stay out of the measurement?

    python benchmarks/overhead.py [--rounds N]

Compares the reported p50 with a bare loop on the same graph, in alternating fresh processes.
"""

import argparse
import logging
import socket
import statistics
import subprocess
import sys
import tempfile
import time

from bare import TIMING_LOOP, compared

import pipeline
from pipeline.jobs.timing import TimingPlan, time_calls

SECONDS = 1.5

# The loops a user would write, with nothing of ours in the process.
BARE = """
import sys
import numpy as np
engine, path, threads, seconds = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
ids = np.random.default_rng(0).integers(4, 30000, (1, 128))
feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
if engine == "onnxruntime":
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    slower = ["SkipLayerNormFusion", "BiasGeluFusion"]
    session = onnxruntime.InferenceSession(path, options, disabled_optimizers=slower)
    call = lambda: session.run(None, feeds)
else:
    import torch, transformers
    torch.set_num_threads(threads)
    model = transformers.AutoModel.from_pretrained(path).eval()
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    call = torch.inference_mode()(lambda: model(**tensors))
for _ in range(11):
    call()
"""


def against_a_bare_loop(engine: str, rounds: int, output_dir: str) -> None:
    from pipeline.sources.hub import HubSource

    model = HubSource(repo="sentence-transformers/all-MiniLM-L6-v2").load()
    build = pipeline.GraphBuilder(engine).use_cpu().build(model)

    def ours() -> float:
        overrides = [f"engine={engine}", "device=cpu", "job.repeats=1", f"job.duration_s={SECONDS}"]
        return pipeline.run([*overrides, f"output_dir={output_dir}"]).metrics.latency_p50_ms

    def bare() -> float:
        arguments = map(str, (engine, build.model.path, build.target.threads, SECONDS))
        return float(
            subprocess.check_output([sys.executable, "-c", BARE + TIMING_LOOP, *arguments], stderr=subprocess.DEVNULL)
        )

    print(f"{engine}: {compared(ours, bare, rounds)}")


def loop_cost() -> None:
    calls = 1_000_000
    start = time.perf_counter()
    samples = time_calls([lambda: None], TimingPlan(60, 0, calls, calls))
    each = (time.perf_counter() - start) / calls
    print(f"timing loop: {each * 1e6:.2f} us a call, {statistics.median(samples) / 1e3:.2f} us of it in the sample")


def command_seconds(*arguments: str) -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pipeline", *arguments], capture_output=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    logging.disable(logging.WARNING)
    loop_cost()
    print(f"--help: {command_seconds('--help'):.2f} s; a misspelt key: {command_seconds('job.repets=3'):.2f} s")
    with tempfile.TemporaryDirectory() as output_dir, socket.create_server(("127.0.0.1", 0)) as silent:
        smoke = ("experiment=smoke", f"output_dir={output_dir}")
        usual = command_seconds(*smoke)
        hung = command_seconds(*smoke, f"tracking.uri=http://127.0.0.1:{silent.getsockname()[1]}")
        print(f"a tracking server that never answers: {hung - usual:+.1f} s on a {usual:.1f} s run")
        for engine in ("onnxruntime", "torch"):
            against_a_bare_loop(engine, rounds, output_dir)


if __name__ == "__main__":
    main()
