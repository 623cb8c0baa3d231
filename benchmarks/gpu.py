"""All that needs an NVIDIA card, in parts of under ten minutes each.

    python benchmarks/gpu.py PART [PART ...] --save FOLDER [--data DATA] [--rounds N]

`conformance` and `tests` check answers. The others time, so leave the machine idle. Each finding is printed and added
to FOLDER/PART.jsonl at once, and one that fails does not stop the next.

DATA holds stsb/sentences.csv (a column `text`) and JPEG files under imagenet/. Large inputs are made from them.
"""

import argparse
import itertools
import json
import logging
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import distinct
import numpy as np
import pyarrow.parquet as pq
from gpu_peers import NEW_TOKENS, PROMPT_TOKENS

import pipeline
from pipeline.devices.cpu import cpu_name, usable_cores
from pipeline.devices.nvidia import nvidia_gpus
from pipeline.process.parent import in_fresh_process

SENTENCES, IMAGES, PROMPTS = 200_000, 10_000, 256
#: Beside the defaults: what the second stream and pinned memory gain.
WAYS = {"": [], ", one stream, pageable": ["streams=1", "engine.options.pin_memory=false"]}
GRAPHS = {
    "onnxruntime": "engine.providers=[{name:CUDAExecutionProvider,enable_cuda_graph:true}]",
    "torch": "engine.options.cuda_graphs=true",
    "torch_compile": "engine.options.cuda_graphs=true",
}
EAGER = "engine.options.cuda_graphs=false"


def run(*overrides):
    return pipeline.run([*overrides, "device=cuda", "tracking=none", f"output_dir={SCRATCH / 'runs'}"])


def peer(name, *arguments):
    return in_fresh_process(f"gpu_peers:{name}", *arguments, threads=usable_cores())


def conformance(_):
    def check(engine, *flags):
        command = [sys.executable, "-m", "pipeline", "conformance", "--device=cuda", "--json", f"--engine={engine}"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
        if not done.stdout:
            raise pipeline.RunError(done.stderr)
        return {
            f"{row['engine']} {row['check']}": f"{row['verdict']}: {row['detail']}" for row in json.loads(done.stdout)
        }

    for engine in ("onnxruntime", "torch", "torch_compile", "xla"):
        yield engine, partial(check, engine)
    for engine in ("onnxruntime", "torch", "ctranslate2"):
        yield f"{engine}, Whisper", partial(check, engine, "--whisper")


def tests(flags):
    def check(name):
        file, log = Path(__file__).parents[1] / "tests/devices" / name, (flags.save / name).with_suffix(".log")
        with log.open("w") as output:
            workers = f"--numprocesses={max(1, usable_cores() // 2)}"
            subprocess.run([sys.executable, "-m", "pytest", "-v", "-rA", workers, file], stdout=output)
        return {"result": log.read_text().splitlines()[-1].strip("= ")}

    for name in ("test_cuda.py", "test_cuda_models.py"):
        yield name, partial(check, name)


def meters(_):
    """The record's power and peak memory, and nvidia-smi's samples of the same run."""

    def compare(engine):
        job = ["model=minilm", f"engine={engine}", "batch_size=64", "data.sequence_length=128", "job.repeats=1"]
        run(*job, "job.duration_s=0.1")
        query = ["nvidia-smi", "--query-gpu=power.draw.instant,memory.used", "--format=csv,noheader,nounits"]
        samples = []
        with subprocess.Popen([*query, "--id=0", "--loop-ms=50"], stdout=subprocess.PIPE, text=True) as smi:
            threading.Thread(target=lambda: samples.extend(np.array(s.split(","), float) for s in smi.stdout)).start()
            metrics = run(*job, "job.duration_s=4").metrics
            smi.terminate()
        watts, used = np.array(samples).T
        # The build stage's own context is there before the timed process starts, and is no part of its memory.
        busy = np.flatnonzero(watts > (watts.min() + np.percentile(watts, 95)) / 2)
        levels = [level for level, same in itertools.groupby(used) if len(list(same)) > 3]
        return {
            "watts": metrics.energy_per_row_mj * metrics.throughput_per_s / 1000,
            "smi_watts": watts[busy].mean(),
            "peak_mb": metrics.peak_device_mb,
            "smi_peak_mb": used.max() - used[0],
            "smi_levels_mb": levels,
        }

    for engine in ("onnxruntime", "torch"):
        yield engine, partial(compare, engine)


def p50(flags):
    """The job's timing loop, and CUDA events around the same call."""
    for engine, graphs in itertools.product(("onnxruntime", "torch"), (False, True)):
        yield f"{engine}{'+graphs' * graphs}", partial(peer, "clocks", engine, graphs, 5 * flags.rounds)


def row(flags):
    """One row of MiniLM at fp16, with and without CUDA graphs."""

    def time_it(engine, graphs):
        job = ["model=minilm", f"engine={engine}", "precision=fp16", "batch_size=1", "data.sequence_length=32"]
        record = run(*job, f"job.repeats={flags.rounds}", "job.duration_s=0.5", *[GRAPHS[engine]] * graphs)
        return {"p50_ms": [process.latency_p50_ms for process in record.processes]}

    yield "transformers, eager", lambda: {"p50_ms": [peer("one_row", 32) for _ in range(flags.rounds)]}
    for engine, graphs in itertools.product(("torch", "onnxruntime"), (False, True)):
        yield f"{engine}{'+graphs' * graphs}", partial(time_it, engine, graphs)


def predictions(model, data, engine, rounds, likeness, *overrides):
    job = [f"model={model}", "job=predict", f"data.path={data}", f"job.output={SCRATCH / 'out.parquet'}"]
    job += [f"engine={engine}", "precision=fp16", "job.overwrite=true", *overrides]
    records = [run(*job) for _ in range(rounds)]
    table = pq.read_table(SCRATCH / "out.parquet")
    rates = [len(table) / record.stages.execute.seconds for record in records]
    last, alike = records[-1], None
    assert last.metrics.rows_computed == len(table)
    # The peer may have failed, or been left out.
    with suppress(FileNotFoundError):
        alike = likeness(table)
    return {"rows_per_s": rates, "likeness": alike, "metrics": last.metrics, "engine": last.engine}


def each_way(model, data, rounds, likeness):
    for engine, (name, overrides) in itertools.product(("onnxruntime", "torch"), WAYS.items()):
        yield engine + name, partial(predictions, model, data, engine, rounds, likeness, *overrides)
    for engine in ("onnxruntime", "torch") if (count := len(nvidia_gpus())) > 1 else ():
        yield f"{engine}, all cards", partial(predictions, model, data, engine, rounds, likeness, f"streams={count}")


def embed(flags):
    data = distinct.sentences(flags.data, SENTENCES, SCRATCH)
    answers = SCRATCH / "embeddings.npy"

    def least_cosine(table):
        theirs = np.load(answers).astype(np.float32)
        ours = table["embedding"].combine_chunks().flatten().to_numpy().reshape(theirs.shape)
        return ((ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()

    yield "sentence-transformers", partial(peer, "embed", data, answers, flags.rounds)
    yield from each_way("minilm", data, flags.rounds, least_cosine)


def images(flags):
    data, answers = distinct.photos(flags.data, IMAGES, SCRATCH), SCRATCH / "labels.npy"

    def same_labels(table):
        return np.mean(np.array(table["prediction"].to_pylist()) == np.load(answers))

    yield "DataLoader", partial(peer, "images", data, answers, flags.rounds)
    yield from each_way("resnet50", data, flags.rounds, same_labels)


def decode(flags):
    def time_it(engine, rows, *overrides):
        job = ["model=smollm2", f"engine={engine}", "precision=bf16", f"batch_size={rows}", "job.repeats=1"]
        job += [f"data.sequence_length={PROMPT_TOKENS}", f"task.max_new_tokens={NEW_TOKENS}", *overrides]
        return {"metrics": run(*job, "job.duration_s=1", "job.warmup=1", f"job.min_calls={flags.rounds}").metrics}

    yield "transformers", partial(peer, "decode", (1, 64), flags.rounds)
    for engine, rows in itertools.product(("torch", "onnxruntime_genai"), (1, 64)):
        yield f"{engine}, batch {rows}", partial(time_it, engine, rows)
    for rows in (1, 64):
        yield f"torch with no graphs, batch {rows}", partial(time_it, "torch", rows, EAGER)


def replies(flags):
    """A job whose rows come and go, with CUDA graphs and without, greedy and sampled."""
    job = ["model=smollm2", "engine=torch", "precision=bf16", "job=predict", "task.max_new_tokens=128"]
    job += [f"data.path={distinct.sentences(flags.data, PROMPTS, SCRATCH)}"]
    ways = itertools.product({"graphs": [], "no graphs": [EAGER]}.items(), (0, 0.8))
    for (name, overrides), temperature in ways:
        given = [*job, *overrides, f"task.temperature={temperature}"]
        yield f"{name}, temperature {temperature}", lambda given=given: {"metrics": run(*given).metrics}


PARTS = {part.__name__: part for part in (conformance, tests, meters, p50, row, embed, images, decode, replies)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose name holds one of these")
    flags = parser.parse_args()
    if flags.data is None and {"embed", "images", "replies"} & set(flags.parts):
        parser.error("embed, images and replies need --data")
    logging.disable(logging.WARNING)
    flags.save.mkdir(parents=True, exist_ok=True)
    print(nvidia_gpus(), f"{cpu_name()}, {usable_cores()} cores")
    for part in flags.parts:
        for case, measure in PARTS[part](flags):
            if not any(word in case for word in flags.only):
                continue
            start = time.perf_counter()
            try:
                found = measure()
            except pipeline.PipelineError as error:
                found = {"error": str(error)}
            line = json.dumps({"case": case, **found, "took_s": round(time.perf_counter() - start)}, default=float)
            print(part, line, flush=True)
            with (flags.save / f"{part}.jsonl").open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        SCRATCH = Path(folder)
        main()
