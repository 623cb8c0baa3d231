"""Time the jobs of `works/` against the reference library at its best batch size. `peers.py` prints the rows."""

import importlib
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from works import Work

import pipeline
from pipeline.devices.cpu import usable_cores
from pipeline.process.parent import in_fresh_process

FAMILIES = ("pairs", "spans", "seq2seq", "images", "labelling")
HEADER = "| Work | Peer | Ours | Over the peer | Same answers |\n|---|---|---|---|---|"


def task_works(data: Path, scratch: Path) -> Iterator[Work]:
    for family in FAMILIES:
        yield from importlib.import_module(f"works.{family}").works(data, scratch)


def time_peer(peer: Any, repo: str, data: Path, batch_sizes: tuple[int, ...]) -> tuple[float, int, list[Any]]:
    """The seconds, batch size and answers of the peer's fastest pass over the rows."""
    rows, answer, passes = list(map(json.loads, data.read_text(encoding="utf-8").splitlines())), peer(repo), []
    answer(rows[:2], 2)
    for size in batch_sizes:
        start = time.perf_counter()
        answers = answer(rows, size)
        passes.append((time.perf_counter() - start, size, answers))
    return min(passes, key=lambda each: each[0])


def time_ours(work: Work, engine: str, precision: str, scratch: Path) -> tuple[float, str, list[Any]]:
    """The seconds of the execute stage, the engine that ran, and the answers."""
    output = scratch / "ours.parquet"
    overrides = ["job=predict", "model=hub", f"model.repo={work.repo}", f"data.path={work.data}", "device=cpu"]
    overrides += [f"engine={engine}", f"precision={precision}", f"job.output={output}", "job.overwrite=true"]
    record = pipeline.run([*overrides, *work.overrides, "tracking=none", f"output_dir={scratch / 'runs'}"])
    return record.stages.execute.seconds, record.engine.name, list(map(work.answer, pq.read_table(output).to_pylist()))


def measure_task(work: Work, rounds: int, scratch: Path) -> None:
    sides = [(engine, precision) for precision in work.precisions for engine in work.engines]
    sizes, theirs, ours = work.batch_sizes, [], defaultdict(list)
    for _ in range(rounds):
        theirs.append(
            in_fresh_process("task_peers:time_peer", work.peer, work.repo, work.data, sizes, threads=usable_cores())
        )
        sizes = (theirs[-1][1],)
        for side in list(sides):
            try:
                ours[side].append(time_ours(work, *side, scratch))
            except pipeline.PipelineError as error:
                print(f"| {work.name}, {side[1]} | | Refused: {error} | | |", flush=True)
                sides.remove(side)

    def rate(passes: list[Any]) -> str:
        return f"{len(passes[0][2]) / statistics.median(seconds for seconds, *_ in passes):.3g}/s"

    for side in sides:
        ratios = [peer[0] / own[0] for peer, own in zip(theirs, ours[side], strict=True)]
        _, engine, answers = ours[side][-1]
        cells = [f"{work.name}, {side[1]}", f"{work.peer_name}, batch {sizes[0]}: {rate(theirs)}"]
        cells += [f"`{engine}`: {rate(ours[side])}"]
        cells += [f"**{statistics.median(ratios):.2f}x** ({min(ratios):.2f}-{max(ratios):.2f})"]
        print("| " + " | ".join([*cells, work.likeness(answers, theirs[-1][2])]) + " |", flush=True)
