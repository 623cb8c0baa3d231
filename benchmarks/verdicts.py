"""How often is `compare --live` wrong?

    python benchmarks/verdicts.py [--trials N]

The model is a chain of equal matrix products, so that 23 of them are 15% more work than 20.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import pipeline

WIDTH = 768
#: A quarter of the defaults, which makes the verdict harder and the benchmark bearable.
DURATION_S, BUDGET_S = 0.5, 30


def benchmarked(products: int, folder: Path) -> Path:
    steps = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(products))
    signature = f"(float[128,{WIDTH}] x0) => (float[128,{WIDTH}] x{products})"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {signature} {{ {steps} }}')
    weights = np.random.default_rng(0).normal(0, WIDTH**-0.5, (products, WIDTH, WIDTH)).astype(np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(weights))
    onnx.save(model, path := folder / f"{products}.onnx")
    overrides = ["model=files", f"model.path={path}", "device=cpu", f"job.duration_s={DURATION_S}"]
    return pipeline.run([*overrides, f"output_dir={folder / 'outputs'}"]).folder


def compared(base: Path, new: Path, folder: Path) -> dict:
    command = [sys.executable, "-m", "pipeline", "compare", base, new, "--live", "--json", f"--budget={BUDGET_S}"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 3):
        sys.exit(done.stderr)
    return json.loads(done.stdout) | {"seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    trials = parser.parse_args().trials
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base = benchmarked(20, folder)
        sides = {"itself": base, "15% more work": benchmarked(23, folder)}
        results = [{side: compared(base, new, folder) for side, new in sides.items()} for _ in range(trials)]
    for side in sides:
        ratios, seconds = ([each[side][key] for each in results] for key in ("ratio", "seconds"))
        verdicts = ", ".join(f"{n} {word}" for word, n in Counter(each[side]["verdict"] for each in results).items())
        spread = f"ratios {min(ratios):.3f}-{max(ratios):.3f}, median {statistics.median(ratios):.3f}"
        print(f"against {side}: {verdicts}; {spread}; median {statistics.median(seconds):.0f} s")


if __name__ == "__main__":
    main()
