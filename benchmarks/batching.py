"""Continuous batching on ggml, with SmolLM2-135M at int8.

python benchmarks/batching.py mixed [--slots 4 8 16]     against llama.cpp's server, which must be on the PATH
python benchmarks/batching.py shared --released FOLDER   against a checkout of an earlier commit

On ggml, both sides read one GGUF file. Opening the model is not timed. Compile the server for this CPU, as our
llama.cpp is: conda-forge's has no AVX2 kernels.
"""

import argparse
import json
import logging
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from batching_rows import INSTRUCTION_TOKENS, instructed_rows, mixed_rows
from tokenizers import Tokenizer

from pipeline import Predictor
from pipeline.devices.cpu import cpu_name, usable_cores
from pipeline.predictor.opening import built_context
from pipeline.process.parent import in_fresh_process
from pipeline.tasks.generate import Generate

OURS = ["model=smollm2", "device=cpu", "engine=ggml", "precision=int8"]
LONGEST_REPLY, SLOT_TOKENS, SHORT_REPLY = 128, 512, 8


class FixedLengths(Generate):
    """Each row has its own `max_new_tokens`, as each request to the server has."""

    counts = ()

    def entries(self, graph, feeds):
        made = []
        for at, number in enumerate(feeds["numbers"]):
            self._options = replace(self._options, max_new_tokens=FixedLengths.counts[number])
            made += super().entries(graph, {name: column[at : at + 1] for name, column in feeds.items()})
        return made


def tokens(read, made):
    return f"for {sum(read):,} prompt tokens and {sum(made):,} new ones"


def on_predictor(overrides, prompts, counts):
    logging.disable(logging.WARNING)
    task = ["task=generate", "task._target_=batching.FixedLengths", f"task.max_new_tokens={LONGEST_REPLY}"]
    with Predictor.open([*overrides, *task, "task.details=true"]) as predictor:
        for graph in predictor.graphs:
            graph.vocabulary = replace(graph.vocabulary, end_ids=())
        FixedLengths.counts = [2]
        predictor.predict({"prompt": [[1, 2]]})
        FixedLengths.counts, start = counts, time.perf_counter()
        table = predictor.predict({"prompt": prompts})
        seconds = time.perf_counter() - start
    return seconds, tokens(table["prompt_tokens"].to_pylist(), table["output_tokens"].to_pylist())


@contextmanager
def llama_server(gguf, slots, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sizes = ["--parallel", slots, "--ctx-size", slots * SLOT_TOKENS, "--threads", usable_cores()]
    command = ["llama-server", "--model", gguf, "--host", "127.0.0.1", "--port", port, *sizes, *flags]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt, count):
        body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, "temperature": 0, "top_k": 1}
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            found = json.load(reply)
        return found["tokens_evaluated"], found["tokens_predicted"]

    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    complete([1, 2], 2)
                    break
                time.sleep(0.1)
            yield complete
        finally:
            server.terminate()


def on_server(gguf, slots, flags, prompts, counts):
    # Twice as many requests as slots, so that a free slot never waits for the client. The longest first, as ours go.
    prompts, counts = zip(*sorted(zip(prompts, counts, strict=True), key=lambda row: -len(row[0])), strict=True)
    with llama_server(gguf, slots, flags) as complete, ThreadPoolExecutor(2 * slots) as pool:
        start = time.perf_counter()
        read, made = zip(*pool.map(complete, prompts, counts), strict=True)
        return time.perf_counter() - start, tokens(read, made)


def as_a_job(checkout, data, overrides):
    """`job=predict` from a checkout, with a cache of its own. Its time runs from the first row to the whole file."""
    with tempfile.TemporaryDirectory() as folder:
        task = [
            "task=generate",
            "task.chat=false",
            f"task.max_new_tokens={SHORT_REPLY}",
            "task.details=true",
            *overrides,
        ]
        job = ["job=predict", f"data.path={data}", f"job.output={folder}/out.jsonl", f"output_dir={folder}/runs"]
        cache = Path(tempfile.gettempdir()) / f"batching-{Path(checkout).resolve().name}"
        settings = os.environ | {"PYTHONPATH": str(Path(checkout).resolve()), "PIPELINE_CACHE": str(cache)}
        command = [sys.executable, "-m", "pipeline", *task, *job, "tracking=none"]
        subprocess.run(command, cwd=checkout, env=settings, check=True, stdout=subprocess.DEVNULL)
        record = json.loads(next(Path(folder).rglob("result.json")).read_text())
        rows = list(map(json.loads, Path(folder, "out.jsonl").read_text().splitlines()))
    read, made = ([row[column] for row in rows] for column in ("prompt_tokens", "output_tokens"))
    return record["metrics"]["predict_s"], tokens(read, made)


def compare(sides, rounds):
    """Each side returns its seconds, and a note on its work. The first is ours, and the order turns in each round."""
    seconds = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            taken, note = sides[name]()
            seconds[name].append(taken)
            print(f"{name}: {taken:.1f} s, {note}", flush=True)
    ours, *others = map(statistics.median, seconds.values())
    if others:
        print(f"{min(others) / ours:.2f} times as fast as the best of the others")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["mixed", "shared"])
    parser.add_argument("--engine", default="ggml")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slots", type=int, nargs="*", default=[8, 16, 32])
    parser.add_argument("--server-flags", default="")
    parser.add_argument("--set", nargs="*", default=[], help="overrides for our side")
    parser.add_argument("--released", type=Path)
    given = parser.parse_args()
    config = [*OURS[:2], f"engine={given.engine}", f"precision={given.precision}"]
    build = built_context(OURS, None, "config").build
    gguf, tokenizer = build.model.path, Tokenizer.from_file(str(build.vocabulary.file))
    print(f"{cpu_name()}, {usable_cores()} cores, {given.rows} rows")
    if given.work == "mixed":
        rows = mixed_rows(tokenizer, given.rows)
        ours = partial(in_fresh_process, "batching:on_predictor", config + given.set, *rows, threads=usable_cores())
        server = partial(on_server, gguf, flags=given.server_flags.split(), prompts=rows[0], counts=rows[1])
        compare({"ours": ours} | {f"server, {n} slots": partial(server, slots=n) for n in given.slots}, given.rounds)
        return
    with tempfile.TemporaryDirectory() as folder:
        data, texts = Path(folder, "in.jsonl"), tokenizer.decode_batch(instructed_rows(tokenizer, given.rows))
        data.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        print(f"They share {INSTRUCTION_TOKENS} tokens.")
        if (given.engine, given.precision) == ("ggml", "int8"):
            config = ["model=files", f"model.path={gguf}", *OURS[1:]]
        sides = {"ours": partial(as_a_job, Path(__file__).parents[1], data, config + given.set)}
        sides |= {"released": partial(as_a_job, given.released, data, config)} if given.released else {}
        compare(sides, given.rounds)


if __name__ == "__main__":
    main()
