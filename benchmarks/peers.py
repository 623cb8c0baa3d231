"""Us and the peers, in turn, on the same rows and cores. Prints the tables in docs/performance.md.

    python benchmarks/peers.py DATA [--rounds N] [--only WORD ...]

DATA holds stsb/sentences.csv (a column `text`) and imagenet/labels.csv (a column `image`).
"""

import argparse
import csv
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from task_peers import HEADER, measure_task, task_works

import pipeline
from pipeline.devices.cpu import cpu_name, usable_cores

PEER_SCRIPTS = Path(__file__).with_name("peer_scripts.py")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENGINES = ("onnxruntime", "openvino")
PEER_NAMES = {
    "sentence_transformers": "sentence-transformers",
    "fastembed": "fastembed",
    "text_pipeline": "transformers, batch 16",
    "image_pipeline": "transformers, batch 8",
}

#: Seconds, and the answers.
Timed = tuple[float, Any]


@dataclass(frozen=True)
class Work:
    name: str
    repo: str
    data: Path
    peers: tuple[str, ...]
    precisions: tuple[str, ...] = ("fp32", "int8")
    whole_process: bool = False


def works(data: Path, scratch: Path) -> list[Work]:
    sentences = data / "stsb/sentences.csv"
    with sentences.open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]

    def saved(name: str, rows: list[str]) -> Path:
        with (scratch / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([text] for text in ["text", *rows])
        return scratch / name

    chance = random.Random(0)
    # 1 to 20 sentences each, so the longest pass MiniLM's 256 tokens.
    mixed = saved("mixed.csv", [" ".join(chance.sample(texts, chance.randint(1, 20))) for _ in range(300)])
    usual = ("sentence_transformers",)
    return [
        Work("MiniLM, STS", MINILM, sentences, (*usual, "fastembed")),
        Work("DistilBERT SST-2", SST2, sentences, ("text_pipeline",)),
        Work("ResNet-50 from JPEG", "microsoft/resnet-50", data / "imagenet/labels.csv", ("image_pipeline",)),
        Work("100 rows, whole process", MINILM, saved("100.csv", texts[:100]), usual, ("fp32",), whole_process=True),
        Work("e5-small-v2 (no preset)", "intfloat/e5-small-v2", saved("1500.csv", texts[::2]), usual),
        Work("MiniLM, mixed lengths", MINILM, mixed, usual),
    ]


def run_peer(work: Work, peer: str, scratch: Path) -> Timed:
    arguments = [peer, work.repo, work.data, scratch / "peer.npy", "0" if work.whole_process else "8"]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, PEER_SCRIPTS, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds = time.perf_counter() - start if work.whole_process else float(done.stdout.split()[-1])
    return seconds, np.load(scratch / "peer.npy")


def run_ours(work: Work, engine: str, precision: str, scratch: Path) -> Timed:
    output = scratch / "ours.parquet"
    overrides = ["job=predict", "model=hub", f"model.repo={work.repo}", f"data.path={work.data}", "device=cpu"]
    overrides += [f"engine={engine}", f"precision={precision}", f"job.output={output}", "job.overwrite=true"]
    overrides += [f"output_dir={scratch / 'runs'}"]
    if work.whole_process:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pipeline", *overrides], capture_output=True, check=True)
        seconds = time.perf_counter() - start
    else:
        seconds = pipeline.run(overrides).stages.execute.seconds
    table = pq.read_table(output)
    return seconds, np.array(table["embedding" if "embedding" in table.column_names else "prediction"].to_pylist())


def likeness(ours: Any, theirs: Any) -> str:
    if ours.ndim == 1:
        return f"{np.mean(ours == theirs):.1%}"
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return f"{cosines.mean():.4f}"


def measure(work: Work, rounds: int, scratch: Path) -> None:
    sides: dict[Any, Callable[[], Timed]] = {peer: lambda p=peer: run_peer(work, p, scratch) for peer in work.peers}
    for precision in work.precisions:
        for engine in ENGINES:
            sides[engine, precision] = lambda e=engine, p=precision: run_ours(work, e, p, scratch)
            # Untimed, to fill the cache.
            sides[engine, precision]()
    seconds, answers = defaultdict(list), {}
    for turn in range(rounds):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            taken, answers[side] = sides[side]()
            seconds[side].append(taken)

    def rate(side: Any) -> str:
        median = statistics.median(seconds[side])
        return f"{median:.1f} s" if work.whole_process else f"{len(answers[side]) / median:,.0f}/s"

    for precision in work.precisions:
        for peer in work.peers if precision == "fp32" else work.peers[:1]:
            cells = [f"{work.name}, {precision}", f"{PEER_NAMES[peer]}: {rate(peer)}"]
            for side in ((engine, precision) for engine in ENGINES):
                ratios = [theirs / ours for theirs, ours in zip(seconds[peer], seconds[side], strict=True)]
                cells.append(
                    f"**{statistics.median(ratios):.2f}x** ({min(ratios):.2f}-{max(ratios):.2f}), {rate(side)}"
                )
            cells.append(" / ".join(likeness(answers[engine, precision], answers[peer]) for engine in ENGINES))
            print("| " + " | ".join(cells) + " |", flush=True)


def matrix_ceiling(sentences: Path) -> str:
    """MiniLM's rate if its weight products ran as fast as the best lone product does, and all else were free."""
    import onnx
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = '<ir_version: 9, opset_import: ["": 18]> g (float[R,1536] x) => (float[R,1536] y) { y = MatMul(x, w) }'
    product, noise = onnx.parser.parse_model(text), np.random.default_rng(0).random((1536, 1536), np.float32)
    product.graph.initializer.append(onnx.numpy_helper.from_array(noise, "w"))
    best = 0.0
    for engine in ENGINES:
        with pipeline.GraphBuilder(engine).use_cpu().build_from_buffer([product.SerializeToString()]) as graph:
            call = graph.bind({"x": noise})
            for _ in range(5):
                start = time.perf_counter()
                for _ in range(20):
                    call()
                best = max(best, 20 * 2 * 1536**3 / (time.perf_counter() - start))
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    with sentences.open(newline="", encoding="utf-8") as file:
        lengths = [len(tokenizer.encode(row["text"])) for row in csv.DictReader(file)]
    operations = statistics.mean(lengths) * 6 * 2 * (4 * 384 * 384 + 2 * 384 * 1536)
    return (
        f"Best fp32 matrix product: {best / 1e9:.0f} GFLOP/s, a ceiling of {best / operations:,.0f} rows/s for MiniLM."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""], help="run the works whose name holds one of these")
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    # Some machines pin old BLAS kernels for other software's sake, which would slow the peers.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    print(f"{cpu_name()}, {usable_cores()} cores; median (range) of {flags.rounds} alternating rounds.")
    data = flags.data.absolute()
    with tempfile.TemporaryDirectory() as folder:
        usual, others = (
            [work for work in listed(data, Path(folder)) if any(word in work.name for word in flags.only)]
            for listed in (works, task_works)
        )
        if usual:
            print(matrix_ceiling(data / "stsb/sentences.csv"), end="\n\n")
            print("| Work | Peer | ONNX Runtime (default) | OpenVINO | Same answers |\n|---|---|---|---|---|")
        for work in usual:
            measure(work, flags.rounds, Path(folder))
        if others:
            print(f"\n{HEADER}")
        for other in others:
            measure_task(other, flags.rounds, Path(folder))


if __name__ == "__main__":
    main()
