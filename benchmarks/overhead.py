"""Does the harness stay out of the measurement?

    python benchmarks/overhead.py [--pairs N] [--only ENGINE ...]

Compares the reported p50 with a bare loop's on the same graph. Each pair is two fresh processes that take short turns
on the cores, so that whatever slows the machine slows both.
"""

import argparse
import logging
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bare import paired

import pipeline
from pipeline.devices.cpu import cpu_name
from pipeline.jobs.timing import TimingPlan, time_calls

ENGINES = ("onnxruntime", "torch")

# The loops a user would write, with nothing of ours in the process.
BARE = """
import sys
import numpy as np
engine, path, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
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
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(path).eval()
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    call = torch.inference_mode()(lambda: model(**tensors))
for _ in range(11):
    call()
"""


def against_a_bare_loop(engine: str, pairs: int, output_dir: str) -> None:
    from pipeline.sources.hub import HubSource

    model = HubSource(repo="sentence-transformers/all-MiniLM-L6-v2").load()
    build = pipeline.GraphBuilder(engine).use_cpu().build(model)
    bare = [BARE, engine, build.model.path, build.target.threads]
    print(f"{engine}: {paired([f'engine={engine}', 'device=cpu'], bare, pairs, Path(output_dir))}", flush=True)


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


def command_costs(output_dir: str) -> None:
    print(f"--help: {command_seconds('--help'):.2f} s; a misspelt key: {command_seconds('job.repets=3'):.2f} s")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        smoke = ("experiment=smoke", f"output_dir={output_dir}")
        usual = command_seconds(*smoke)
        hung = command_seconds(*smoke, f"tracking.uri=http://127.0.0.1:{silent.getsockname()[1]}")
    print(f"a tracking server that never answers: {hung - usual:+.1f} s on a {usual:.1f} s run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--only", nargs="+", choices=ENGINES)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    print(cpu_name())
    with tempfile.TemporaryDirectory() as output_dir:
        if not flags.only:
            loop_cost()
            command_costs(output_dir)
        for engine in flags.only or ENGINES:
            against_a_bare_loop(engine, flags.pairs, output_dir)


if __name__ == "__main__":
    main()
