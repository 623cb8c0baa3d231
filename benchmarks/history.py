"""How long do `pipeline runs` and `pipeline history` take, start to exit, over many run folders?

    python benchmarks/history.py [--runs N] [--repeats N] [--keep FOLDER]

All runs are of one job, which is the most work for `history`: a classifier with 20 labels, or a chain of three steps.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.nights import chain, night, worked

COMMANDS = ("runs", "runs --limit 0", "runs --json", "history", "history --json")
LABELS = 20
OTHER_FILES = ("config.yaml", "run.log", "answers.json", "predictions.parquet", ".lock")


def write_runs(root: Path, runs: int, is_chain: bool) -> None:
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.ones(LABELS))

    def step(rate: float) -> tuple[dict, dict]:
        counts = {f"label {n}": int(count) for n, count in enumerate(random.multinomial(10_000, shares))}
        return worked(rate * random.lognormal(0, 0.03)), counts

    for day in range(runs):
        metrics, counts = step(300)
        changes = {"metrics": metrics, "label_counts": counts}
        if is_chain:
            changes = chain(heard=step(40), mood=step(300), vector=(step(400)[0], {}))
        changes |= {"config.data.path": f"texts-{day}.csv", "data.sha256": random.bytes(32).hex()}
        folder = night(day, changes | {"environment.packages.numpy": f"2.{day // 100}.0"}, root=root)["folder"]
        for name in OTHER_FILES:
            (folder / name).touch()


def seconds(command: str, root: Path) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "pipeline", *command.split(), f"output_dir={root}"], capture_output=True
    )
    if done.returncode not in (0, 3):
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the runs here, and leave them")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("classifier", "chain"):
            write_runs(root := (flags.keep or Path(scratch)) / kind, flags.runs, kind == "chain")
            for command in COMMANDS:
                times = [seconds(command, root) for _ in range(flags.repeats)]
                print(
                    f"{kind}, pipeline {command}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s"
                )


if __name__ == "__main__":
    main()
