"""How long does it take to get ResNet-50 past a gate that plain int8 misses, beside another checkout?

    python benchmarks/int8_search.py CHECKOUT LABELS [--min-agreement 0.95] [--rounds N]

LABELS is a CSV file whose column `image` names about 100 photos. Each side has a cache of its own, which holds the
export before the clock starts. The search is timed once, and the rounds then race the two builds that it found.
With VNNI, plain int8 passes the default limit, so raise it there.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.devices.cpu import cpu_name


def predicted(checkout, folder, *overrides):
    """The record of a run, failed or not."""
    before = set(folder.glob("runs/*/result.json"))
    job = ["job=predict", "model=resnet50", "device=cpu", "engine=onnxruntime", "tracking=none", "output_dir=runs"]
    settings = os.environ | {"PYTHONPATH": str(checkout), "PIPELINE_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "pipeline", *job, *overrides]
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
    (file,) = set(folder.glob("runs/*/result.json")) - before
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--min-agreement", type=float, default=0.95)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    data = f"data.path={given.labels.absolute()}"
    int8 = [data, "precision=int8", f"parity.min_agreement={given.min_agreement}"]
    checkouts = {"Ours": Path(__file__).absolute().parents[1], "CHECKOUT": given.checkout.absolute()}
    print(cpu_name())
    with tempfile.TemporaryDirectory() as scratch:
        sides, seconds = {name: (checkout, Path(scratch, name)) for name, checkout in checkouts.items()}, {}
        for name, (checkout, folder) in list(sides.items()):
            folder.mkdir()
            predicted(checkout, folder, data, "data.limit=8")
            record = predicted(checkout, folder, *int8)
            seconds[name] = record["stages"]["build"]["seconds"]
            if record["status"] != "finished":
                print(f"{name}: gave up after {seconds[name]:.1f} s", flush=True)
                del sides[name]
                continue
            found, agreement = record["build"]["int8"], record["build"]["parity"]["agreement"]
            kept = f"{len(found['float_layers'])} layers in float, adjustment: {found.get('adjustment')}"
            print(f"{name}: {seconds[name]:.1f} s; {kept}; agreement {agreement:.3f}", flush=True)
        print(f"The search is {seconds['CHECKOUT'] / seconds['Ours']:.1f} times as fast.")
        rates = {name: [] for name in sides}
        for number in range(given.rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                rates[name].append(predicted(*sides[name], *int8)["metrics"]["throughput_per_s"])
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):.1f} photos/s ({min(found):.1f}-{max(found):.1f})")


if __name__ == "__main__":
    main()
