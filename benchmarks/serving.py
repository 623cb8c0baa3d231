"""The exported MiniLM against MLflow's sentence-transformers flavour, both under `mlflow models serve`.

    python benchmarks/serving.py DATA [--only speed|size] [--rounds N] [--seconds S] [--models FOLDER]

DATA holds stsb/sentences.csv (a column `text`). `size` needs uv, and downloads torch's CUDA wheels, about 3 GB.
"""

import argparse
import asyncio
import csv
import itertools
import json
import logging
import os
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pipeline
from pipeline.devices.cpu import cpu_name, usable_cores
from pipeline.process.program import Program

CLIENTS, WARM_UP_S, COMPARED_TEXTS = 16, 1, 64
SAVE_FLAVOUR = """
import sys, mlflow.sentence_transformers, sentence_transformers
model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
mlflow.sentence_transformers.save_model(model, sys.argv[1])
"""
# Each server runs on its own defaults, and the export on the code that it carries.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_WAIT_POLICY", "OMP_NUM_THREADS", "PYTHONPATH")


class Side(NamedTuple):
    name: str
    folder: str
    #: The least cosine between one of its vectors and the flavour's.
    min_cosine: float = 0.99999
    threads: str | None = None


FLAVOUR = Side("The flavour", "flavour")
EXPORTS = [Side("Export, fp32", "fp32"), Side("Export, int8", "int8", 0.95)]
# MLflow calls a model from several threads, so torch's own may be in each other's way.
SIDES = [FLAVOUR, Side("The flavour, OMP_NUM_THREADS=1", "flavour", threads="1"), *EXPORTS]


def save_models(models: Path, sentences: Path) -> None:
    if not (models / FLAVOUR.folder).exists():
        subprocess.run([sys.executable, "-c", SAVE_FLAVOUR, models / FLAVOUR.folder], check=True)
    for precision in (side.folder for side in EXPORTS if not (models / side.folder).exists()):
        overrides = ["model=minilm", "engine=onnxruntime", "device=cpu", f"precision={precision}", "tracking=none"]
        overrides += [f"data.path={sentences}", "job.repeats=1", "job.duration_s=0.1", f"output_dir={models / 'runs'}"]
        run = pipeline.run(overrides).folder
        subprocess.run([sys.executable, "-m", "pipeline", "export", run, "--to", models / precision], check=True)


def request_for(text: str) -> bytes:
    body = json.dumps({"dataframe_split": {"columns": ["text"], "data": [[text]]}}).encode()
    head = "POST /invocations HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


async def send(port: int, requests: Iterator[tuple[int, bytes]], clients: int) -> dict[int, tuple[float, bytes]]:
    """Each request's seconds and reply. A client is a bare kept-alive socket, since it shares the server's cores."""
    replies = {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, request in requests:
            start = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(body.decode())
            replies[number] = time.perf_counter() - start, body
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return replies


@contextmanager
def served(side: Side, models: Path) -> Iterator[tuple[int, float]]:
    """The server's port, and the seconds from its start to its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if name not in UNSET}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    env |= {"OMP_NUM_THREADS": side.threads} if side.threads else {}
    command = ["mlflow", "models", "serve", "-m", models / side.folder, "--env-manager", "local", "-p", port]
    start = time.perf_counter()
    with (models / "server.log").open("ab") as log, Program(command, log, env=env, cwd=models) as server:
        try:
            while True:
                try:
                    asyncio.run(send(port, enumerate([request_for("A first request.")]), 1))
                    break
                except ConnectionRefusedError:
                    if not server.is_running:
                        sys.exit((models / "server.log").read_text()[-3000:])
                    time.sleep(0.02)
            yield port, time.perf_counter() - start
        finally:
            server.stop(signal.SIGINT, 2)


def load(port: int, requests: list[bytes], seconds: float) -> tuple[float, float, float]:
    """Requests a second, and the median and 99th percentile of their milliseconds."""
    start = time.perf_counter()
    in_time = itertools.takewhile(lambda _: time.perf_counter() < start + seconds, itertools.cycle(requests))
    replies = asyncio.run(send(port, enumerate(in_time), CLIENTS))
    rate = len(replies) / (time.perf_counter() - start)
    return rate, *np.percentile([1000 * taken for taken, _ in replies.values()], [50, 99])


def vectors(port: int, requests: list[bytes]) -> np.ndarray:
    """Of unit length, and asked for under load, so that they come from merged batches."""
    replies = asyncio.run(send(port, enumerate(requests), CLIENTS))
    rows = [json.loads(replies[number][1])["predictions"][0] for number in range(len(requests))]
    found = np.array([row["embedding"] if isinstance(row, dict) else row for row in rows])
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def ratio(above: list[float], below: list[float]) -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def measure_speed(models: Path, sentences: Path, rounds: int, seconds: float) -> None:
    with sentences.open(newline="", encoding="utf-8") as file:
        requests = [request_for(row["text"]) for row in csv.DictReader(file)]
    # The file is sorted by genre, and its first sentences are its shortest.
    random.Random(0).shuffle(requests)
    starts, loads, ports = defaultdict(list), defaultdict(list), {}
    with ExitStack() as servers:
        for turn in range(rounds):
            for side in [FLAVOUR, *EXPORTS][:: -1 if turn % 2 else 1]:
                with ExitStack() as server:
                    ports[side], taken = server.enter_context(served(side, models))
                    starts[side].append(taken)
                    if turn == rounds - 1:
                        servers.push(server.pop_all())
        ports |= {side: servers.enter_context(served(side, models))[0] for side in SIDES if side not in ports}
        found = {side: vectors(ports[side], requests[:COMPARED_TEXTS]) for side in SIDES}
        cosines = {side: (found[side] * found[FLAVOUR]).sum(axis=1).min() for side in SIDES}
        if wrong := [f"{side.name}: {cosines[side]}" for side in SIDES if not cosines[side] >= side.min_cosine]:
            sys.exit(f"The vectors are not the flavour's. Least cosine of {', '.join(wrong)}")
        for turn in range(rounds):
            for side in SIDES[:: -1 if turn % 2 else 1]:
                load(ports[side], requests, WARM_UP_S)
                loads[side].append(load(ports[side], requests, seconds))
    print(
        "| Served | Requests a second | Ratio | p50, p99 | First answer | Sooner | Least cosine |\n" + "|---" * 7 + "|"
    )
    for side in SIDES:
        rate, p50, p99 = np.median(loads[side], axis=0)
        faster = ratio(*([each[0] for each in loads[one]] for one in (side, FLAVOUR))) if side != FLAVOUR else ""
        first = f"{statistics.median(starts[side]):.1f} s" if starts[side] else ""
        sooner = ratio(starts[FLAVOUR], starts[side]) if side in EXPORTS else ""
        cells = [side.name, f"{rate:.0f}", faster, f"{p50:.0f}, {p99:.0f} ms", first, sooner, f"{cosines[side]:.6f}"]
        print("| " + " | ".join(cells) + " |", flush=True)


def installed_mb(model: Path, *options: str) -> tuple[float, str]:
    """The size of a fresh environment with the model's requirements, and the torch that it got."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, folder], check=True)
        # MLflow pins the build of torch that is installed here, such as 2.13.0+cpu.
        pins = re.sub(r"(?m)\+\w+$", "", (model / "requirements.txt").read_text())
        install = ["uv", "pip", "install", "--quiet", "--python", folder, "-r", "-", *options]
        subprocess.run(install, input=pins, text=True, check=True)
        packages = next(Path(folder).glob("lib/python*/site-packages"))
        torch = next(
            (found.name.removesuffix(".dist-info") for found in packages.glob("torch-*.dist-info")), "no torch"
        )
        return megabytes(packages), torch


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink()) / 1e6


def measure_size(models: Path, cpu_wheels: str | None) -> None:
    export, flavour = models / EXPORTS[0].folder, models / FLAVOUR.folder
    cpu_torch = ["--find-links", cpu_wheels] if cpu_wheels else ["--torch-backend", "cpu"]
    print("| Requirements of | With | Installed | The export's share | The model's folder |\n" + "|---" * 5 + "|")
    ours, torch = installed_mb(export)
    print(f"| The export | {torch} | {ours:,.0f} MB | | {megabytes(export):,.0f} MB |", flush=True)
    for options in (cpu_torch, []):
        size, torch = installed_mb(flavour, *options)
        print(
            f"| The flavour | {torch} | {size:,.0f} MB | {ours / size:.0%} | {megabytes(flavour):,.0f} MB |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["speed", "size"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of load, for each server in each round")
    parser.add_argument("--models", type=Path, help="keep the saved models here, and use those that are there")
    parser.add_argument("--cpu-wheels", help="a folder with torch's CPU wheel, in place of PyTorch's index")
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        models, sentences = (flags.models or Path(scratch)).absolute(), flags.data.absolute() / "stsb/sentences.csv"
        models.mkdir(parents=True, exist_ok=True)
        save_models(models, sentences)
        if flags.only != "size":
            print(f"{cpu_name()}, {usable_cores()} cores; median (range) of {flags.rounds} alternating rounds.")
            measure_speed(models, sentences, flags.rounds, flags.seconds)
        if flags.only != "speed":
            measure_size(models, flags.cpu_wheels)


if __name__ == "__main__":
    main()
