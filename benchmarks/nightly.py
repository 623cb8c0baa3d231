"""What steps and updates cost, and whether they survive being killed.

    python benchmarks/nightly.py DATA [chain update scale kills] [--rounds N] [--kills N]

DATA holds stsb/sentences.csv and the clips of ljspeech/. Every time is a whole command's, from start to exit.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline import RunRecord
from pipeline.records.run import find_records

COMMAND = [sys.executable, "-m", "pipeline", "job=predict", "device=cpu"]
EXAMPLES = Path(__file__).resolve().parents[1] / "docs/examples/conf"
UPDATE = ["job.output=out.parquet", "job.update=true"]
WORDS = ["red", "river", "stone", "lamp", "seven", "quiet", "north", "tea"]


def timed(*overrides: str) -> tuple[float, RunRecord]:
    start = time.perf_counter()
    done = subprocess.run([*COMMAND, *overrides], capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, max(map(RunRecord.load, find_records(Path("outputs"))), key=lambda record: record.started)


def save_rows(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with Path("in.csv").open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(header)
        writer.writerows(rows)


def vectors(table: pa.Table, column: str) -> np.ndarray:
    return pc.list_flatten(table[column]).to_numpy()


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def chain(data: Path, rounds: int) -> None:
    """The example's three steps, against three jobs. The filtering between those is not timed."""
    clips, fresh = f"data.path={data / 'ljspeech'}", "job.overwrite=true"

    def in_turn(*tracking: str) -> float:
        total = timed(fresh, *tracking, "model=whisper_tiny", clips, "job.output=heard.parquet")[0]
        texts = [fresh, *tracking, "data.column=prediction"]
        total += timed(*texts, "model=sst2", "precision=int8", "data.path=heard.parquet", "job.output=mood.parquet")[0]
        pq.write_table(pq.read_table("mood.parquet").filter(pc.field("prediction_output") == "NEGATIVE"), "sad.parquet")
        return total + timed(*texts, "model=minilm", "data.path=sad.parquet", "job.output=vector.parquet")[0]

    def at_once(*tracking: str) -> float:
        return timed(fresh, *tracking, clips, "experiment=calls", UPDATE[0], "--config-dir", str(EXAMPLES))[0]

    in_turn(), at_once()
    for tracking in ("tracking=mlflow", "tracking=none"):
        times = np.array([(at_once(tracking), in_turn(tracking)) for _ in range(rounds)])
        print(f"{tracking}: steps {spread(times[:, 0])} s, jobs {spread(times[:, 1])} s,", end=" ")
        print(f"ratio {spread(times[:, 0] / times[:, 1])}")
    ours, mood, vector = map(pq.read_table, ("out.parquet", "mood.parquet", "vector.parquet"))
    pairs = {"heard_prediction": "prediction", "mood_prediction": "prediction_output", "mood_score": "score"}
    error = np.abs(vectors(ours, "vector_embedding") - vectors(vector, "embedding")).max()
    print(f"equal: { ({own: ours[own].equals(mood[theirs]) for own, theirs in pairs.items()}) }")
    print(f"{len(vector)} of {len(ours)} rows embedded, largest difference {error:.0e}")


def update(data: Path, rounds: int) -> None:
    """100,000 distinct sentences, of which a scattered 1% are new."""
    with (data / "stsb/sentences.csv").open(newline="") as file:
        sentences = [row["text"] for row in csv.DictReader(file)]
    rows = [(f"{sentences[number % len(sentences)]} {number}",) for number in range(100_000)]
    job = ["model=minilm", "data.path=in.csv", *UPDATE]
    save_rows(["text"], rows)
    timed(*job, "data.limit=100", "job.output=warm.parquet")
    fresh_s, times = timed(*job)[0], []
    fresh = vectors(pq.read_table("out.parquet"), "embedding")
    for turn in range(2 * rounds):
        tracking = "tracking=none" if turn % 2 else "tracking=mlflow"
        save_rows(["text"], (row for number, row in enumerate(rows) if number % 100 != turn))
        timed(*job, "tracking=none")
        save_rows(["text"], rows)
        seconds, record = timed(*job, tracking)
        times.append(seconds)
        error = np.abs(vectors(pq.read_table("out.parquet"), "embedding") - fresh).max()
        split = ", ".join(f"{name} {record.metrics[name]:.2f}" for name in ("match_s", "compute_s", "predict_s"))
        print(f"{tracking}: {seconds:.1f} s ({split}), {record.metrics.rows_computed} computed, off by {error:.0e}")
    print(
        f"fresh, with MLflow: {fresh_s:.0f} s; over an update with MLflow {spread([fresh_s / s for s in times[::2]])},"
    )
    print(f"and over one without {spread([fresh_s / s for s in times[1::2]])}")


def scale(_: Path, rounds: int) -> None:
    """A matrix product with MiniLM's 384 results a row, so that the copying shows and a fresh run takes seconds."""
    net = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[N,2] x) => (float[N,384] y) { y = MatMul(x, w) }'
    )
    net.graph.initializer.append(onnx.numpy_helper.from_array(np.random.default_rng(0).random((2, 384), "f"), "w"))
    onnx.save(net, "wide.onnx")

    def measured(count: int, shuffled: bool) -> tuple[float, float]:
        job = ["model=files", "model.path=wide.onnx", "data.path=in.csv", *UPDATE, "tracking=none"]
        Path("out.parquet").unlink(missing_ok=True)
        save_rows("ab", ((number, 1) for number in range(count) if number % 100))
        timed(*job)
        save_rows("ab", ((number, 1) for number in (random.sample(range(count), count) if shuffled else range(count))))
        seconds, record = timed(*job)
        return seconds, record.metrics.peak_rss_mb

    for shuffled in (False, True):
        small, large = np.median([[measured(n, shuffled) for n in (100_000, 1_000_000)] for _ in range(rounds)], axis=0)
        print(f"{'shuffled' if shuffled else 'in order'}: {small[0]:.1f} s, {small[1]:.0f} MB; ten times the rows:")
        print(f"{large[0]:.1f} s ({large[0] / small[0]:.1f}x), {large[1]:.0f} MB ({large[1] / small[1]:.2f}x)")


def kills(wanted: int) -> None:
    """Each night a fifth of the rows change. Its update is killed until it gets through, and held to a fresh run."""
    Path("conf/experiment").mkdir(parents=True)
    steps = {"one": {"model": "tiny"}, "two": {"model": "tiny", "where": {"kind": [0, 1]}}}
    Path("conf/experiment/two.yaml").write_text(f"# @package _global_\n{json.dumps({'steps': steps})}")
    for name, job in (("update", ["model=tiny"]), ("chain", ["experiment=two", "--config-dir", "conf"])):
        Path("out.parquet").unlink(missing_ok=True)
        nights = kill_nightly(["data.path=in.csv", "data.column=text", "tracking=none", *job], wanted)
        print(
            f"{name}: {wanted} kills over {nights} nights of 60,000 rows; each output whole, and equal to a fresh one"
        )


def kill_nightly(job: list[str], wanted: int) -> int:
    chance, output = random.Random(0), Path("out.parquet")

    def new_row() -> tuple[int, str]:
        return chance.randrange(3), " ".join([*chance.choices(WORDS, k=2), str(chance.randrange(10**6))])

    rows, killed, nights = [new_row() for _ in range(60_000)], 0, 0
    while killed < wanted:
        rows = [new_row() if chance.random() < 0.2 else row for row in chance.sample(rows, len(rows))]
        save_rows(["kind", "text"], rows)
        calm_s, _ = timed("job.output=fresh.parquet", "job.overwrite=true", *job)
        fresh, before = pq.read_table("fresh.parquet"), output.exists() and output.read_bytes()
        while True:
            process = subprocess.Popen([*COMMAND, *UPDATE, *job], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            try:
                if process.wait(chance.uniform(0.3, 1.0) * calm_s if killed < wanted else None):
                    sys.exit("A resumed job failed.")
                break
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                killed += 1
            if (output.exists() and output.read_bytes()) != before and not is_equal(pq.read_table(output), fresh):
                sys.exit("A kill left an output that is neither the old one nor the new.")
        if not is_equal(pq.read_table(output), fresh):
            sys.exit("An update differs from a fresh run.")
        nights += 1
    return nights


def is_equal(found: pa.Table, expected: pa.Table) -> bool:
    """Vectors may differ by the rounding of another batch."""
    names = [name for name in expected.column_names if name.endswith("embedding")]
    return found.drop_columns(names).equals(expected.drop_columns(names)) and all(
        found[name].is_null().equals(expected[name].is_null())
        and np.allclose(vectors(found, name), vectors(expected, name), rtol=0, atol=1e-6)
        for name in names
    )


def main() -> None:
    parts: dict[str, Callable[[Path, int], None]] = {"chain": chain, "update": update, "scale": scale}
    parts["kills"] = lambda *_: kills(given.kills)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=20)
    given = parser.parse_args()
    for name in given.parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            parts[name](given.data, given.rounds)


if __name__ == "__main__":
    main()
