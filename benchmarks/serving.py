"""The exported MiniLM against MLflow's sentence-transformers flavour, both under `mlflow models serve`.

    python benchmarks/serving.py DATA [--only speed|size] [--rounds N] [--seconds S] [--keep FOLDER]

DATA holds stsb/sentences.csv (a column `text`). It needs uv: each model is served from a fresh environment with its own
requirements, and the CPU build of torch. `size` also installs the CUDA build, which downloads about 3 GB.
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

CLIENTS, COMPARED_TEXTS = 16, 64
SAVE_FLAVOUR = """
import sys, mlflow.sentence_transformers, sentence_transformers
model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
mlflow.sentence_transformers.save_model(model, sys.argv[1])
"""
# Each server runs on its own defaults, and the export on the code that it carries.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_WAIT_POLICY", "OMP_NUM_THREADS", "PYTHONPATH")
# uv compiles no bytecode, so a server's first start must.
UNSET += ("PYTHONDONTWRITEBYTECODE",)


class Side(NamedTuple):
    name: str
    model: str
    #: The model whose requirements it is served with. With None, this script's own environment.
    environment: str | None
    #: The least cosine between one of its vectors and the flavour's.
    min_cosine: float = 0.99999
    variables: tuple[tuple[str, str], ...] = ()


def configured(**model_config: object) -> tuple[tuple[str, str], ...]:
    return (("SERVING_MODEL_CONFIG", json.dumps(model_config)),)


FLAVOUR = Side("The flavour", "flavour", "flavour")
EXPORT, INT8 = Side("Export, fp32", "fp32", "fp32"), Side("Export, int8", "int8", "fp32", 0.95)
# The export asks only for mlflow-skinny, whose command starts sooner.
STARTED = [FLAVOUR, EXPORT, INT8, EXPORT._replace(name="Export, fp32, beside all of MLflow", environment=None)]
LOADED = [
    FLAVOUR,
    # MLflow calls a model from several threads, so torch's own may be in each other's way.
    FLAVOUR._replace(name="The flavour, OMP_NUM_THREADS=1", variables=(("OMP_NUM_THREADS", "1"),)),
    EXPORT,
    EXPORT._replace(name="Export, fp32, a stream for each core", variables=configured(streams=usable_cores())),
    INT8,
    INT8._replace(name="Export, int8, merge_calls", variables=configured(merge_calls=True)),
]


def save_models(models: Path, sentences: Path) -> None:
    if not (models / FLAVOUR.model).exists():
        subprocess.run([sys.executable, "-c", SAVE_FLAVOUR, models / FLAVOUR.model], check=True)
    for precision in (side.model for side in (EXPORT, INT8) if not (models / side.model).exists()):
        overrides = ["model=minilm", "engine=onnxruntime", "device=cpu", f"precision={precision}", "tracking=none"]
        overrides += [f"data.path={sentences}", "job.repeats=1", "job.duration_s=0.1", f"output_dir={models / 'runs'}"]
        run = pipeline.run(overrides).folder
        subprocess.run([sys.executable, "-m", "pipeline", "export", run, "--to", models / precision], check=True)


def install(model: Path, folder: Path, *options: str) -> None:
    subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, folder], check=True)
    # MLflow pins the build of torch that is installed here, such as 2.13.0+cpu.
    pins = re.sub(r"(?m)\+\w+$", "", (model / "requirements.txt").read_text())
    command = ["uv", "pip", "install", "--quiet", "--python", folder, "-r", "-", *options]
    subprocess.run(command, input=pins, text=True, check=True)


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
    programs = models / f"{side.environment}.env/bin" if side.environment else Path(sys.executable).parent
    env |= {"PATH": os.pathsep.join([str(programs), env["PATH"]]), **dict(side.variables)}
    command = [programs / "mlflow", "models", "serve", "-m", models / side.model, "--env-manager", "local", "-p", port]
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
    """Of unit length, and asked for under load, so that they come from merged batches. It also warms the server up."""
    replies = asyncio.run(send(port, enumerate(requests), CLIENTS))
    rows = [json.loads(replies[number][1])["predictions"][0] for number in range(len(requests))]
    found = np.array([row["embedding"] if isinstance(row, dict) else row for row in rows])
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def ratio(above: list[float], below: list[float]) -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def in_turns(sides: list[Side], rounds: int) -> list[Side]:
    return [side for turn in range(rounds) for side in sides[:: -1 if turn % 2 else 1]]


def measure_load(models: Path, sentences: Path, rounds: int, seconds: float) -> None:
    with sentences.open(newline="", encoding="utf-8") as file:
        requests = [request_for(row["text"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(requests)
    loads = defaultdict(list)
    with ExitStack() as servers:
        ports = {side: servers.enter_context(served(side, models))[0] for side in LOADED}
        found = {side: vectors(ports[side], requests[:COMPARED_TEXTS]) for side in LOADED}
        cosines = {side: (found[side] * found[FLAVOUR]).sum(axis=1).min() for side in LOADED}
        if wrong := [f"{side.name}: {cosines[side]}" for side in LOADED if not cosines[side] >= side.min_cosine]:
            sys.exit(f"The vectors are not the flavour's. Least cosine of {', '.join(wrong)}")
        for side in in_turns(LOADED, rounds):
            loads[side].append(load(ports[side], requests, seconds))
    print("\n| Served | Requests a second | Ratio | p50, p99 | Least cosine |\n|---|---|---|---|---|")
    for side in LOADED:
        rate, p50, p99 = np.median(loads[side], axis=0)
        faster = ratio(*([each[0] for each in loads[one]] for one in (side, FLAVOUR)))
        print(f"| {side.name} | {rate:.0f} | {faster} | {p50:.0f}, {p99:.0f} ms | {cosines[side]:.6f} |", flush=True)


def measure_start(models: Path, rounds: int) -> None:
    """It follows the load, which has left each environment's bytecode and files in their caches."""
    starts = defaultdict(list)
    for side in in_turns(STARTED, rounds):
        with served(side, models) as (_, seconds):
            starts[side].append(seconds)
    print("\n| Served | First answer | Sooner |\n|---|---|---|")
    for side, seconds in starts.items():
        print(f"| {side.name} | {statistics.median(seconds):.1f} s | {ratio(starts[FLAVOUR], seconds)} |", flush=True)


def megabytes(folder: Path) -> float:
    files = (file for file in folder.rglob("*") if file.is_file() and not file.is_symlink() and file.suffix != ".pyc")
    return sum(file.stat().st_size for file in files) / 1e6


def measure_size(models: Path) -> None:
    print("\n| Requirements of | With | Installed, without bytecode | The export's share |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as with_cuda:
        install(models / FLAVOUR.model, Path(with_cuda))
        ours, flavours = (models / f"{side.environment}.env" for side in (EXPORT, FLAVOUR))
        for name, folder in (("The export", ours), ("The flavour", flavours), ("The flavour", Path(with_cuda))):
            torch = next((found.stem for found in folder.glob("lib/*/site-packages/torch-*.dist-info")), "no torch")
            size = megabytes(folder / "lib")
            print(f"| {name} | {torch} | {size:,.0f} MB | {megabytes(ours / 'lib') / size:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["speed", "size"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of load, for each server in each round")
    parser.add_argument("--keep", type=Path, help="keep the models and environments here, and use those that are there")
    parser.add_argument("--cpu-wheels", help="a folder with torch's CPU wheel, in place of PyTorch's index")
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        models, sentences = (flags.keep or Path(scratch)).absolute(), flags.data.absolute() / "stsb/sentences.csv"
        models.mkdir(parents=True, exist_ok=True)
        save_models(models, sentences)
        cpu_torch = ["--find-links", flags.cpu_wheels] if flags.cpu_wheels else ["--torch-backend", "cpu"]
        for side, options in ((EXPORT, []), (FLAVOUR, cpu_torch)):
            if not (folder := models / f"{side.environment}.env").exists():
                install(models / side.model, folder, *options)
        if flags.only != "size":
            print(f"{cpu_name()}, {usable_cores()} cores; median (range) of {flags.rounds} alternating rounds.")
            measure_load(models, sentences, flags.rounds, flags.seconds)
            measure_start(models, flags.rounds)
        if flags.only != "speed":
            measure_size(models)


if __name__ == "__main__":
    main()
