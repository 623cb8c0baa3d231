"""Does predict scale, and does it survive being killed?

python benchmarks/durability.py [--kills N]
"""

import argparse
import csv
import logging
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import pipeline

WORDS = ["red", "river", "stone", "lamp", "seven", "quiet", "north", "tea"]


def job(folder: Path, rows: int, output: str) -> list[str]:
    data = folder / f"{rows}.csv"
    if not data.exists():
        chance = random.Random(0)
        with data.open("w", newline="") as file:
            texts = ((n, " ".join([*chance.choices(WORDS, k=chance.randint(1, 4)), str(n)])) for n in range(rows))
            csv.writer(file).writerows([("id", "text"), *texts])
    places = [f"data.path={data}", f"job.output={folder / output}", f"output_dir={folder / 'runs'}"]
    return ["job=predict", "model=tiny", "tracking=none", *places]


def scaling(folder: Path) -> None:
    def measured(rows: int) -> tuple[float, float]:
        record = pipeline.run([*job(folder, rows, f"{rows}.parquet"), "job.overwrite=true"])
        return sum(stage.seconds for stage in record.stages.values()), record.metrics.peak_rss_mb

    measured(1000)
    small, large = np.median([[measured(100_000), measured(1_000_000)] for _ in range(3)], axis=0)
    print(f"100,000 rows: {small[0]:.1f} s, {small[1]:.0f} MB; 1,000,000 rows: {large[0]:.1f} s, {large[1]:.0f} MB")
    print(f"ten times the rows: {large[0] / small[0]:.1f}x the time, {large[1] / small[1]:.2f}x the peak memory")


def kills(folder: Path, wanted: int) -> None:
    """Each job is killed again and again until it gets through, then checked against one that ran in peace."""
    chance, output = random.Random(0), folder / "killed.parquet"
    start = time.perf_counter()
    pipeline.run(job(folder, 200_000, "calm.parquet"))
    calm_s, expected = time.perf_counter() - start, pq.read_table(folder / "calm.parquet")
    killed = jobs = identical = 0
    while killed < wanted:
        output.unlink(missing_ok=True)
        while not output.exists():
            command = [sys.executable, "-m", "pipeline", *job(folder, 200_000, output.name)]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            try:
                if process.wait(chance.uniform(0.1, 0.7) * calm_s if killed < wanted else None):
                    sys.exit(f"A resumed job failed; see {folder}")
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                killed += 1
                time.sleep(0.2)
        jobs += 1
        identical += pq.read_table(output).equals(expected)
    print(f"{killed} kills over {jobs} jobs of 200,000 rows: {identical} outputs identical to an undisturbed run's")
    if identical != jobs:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    wanted = parser.parse_args().kills
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        scaling(Path(folder))
        kills(Path(folder), wanted)


if __name__ == "__main__":
    main()
