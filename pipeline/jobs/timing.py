"""One benchmark repeat. It runs in a process of its own, which does nothing else."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from pipeline.build.build import Build
from pipeline.build.graph import total_compile_s
from pipeline.jobs.usage import OtherWork, peak_rss_mb
from pipeline.models.model import Arrays
from pipeline.runs.process import end_start_up

Call = Callable[[], Any]


@dataclass(frozen=True)
class TimingPlan:
    duration_s: float
    warmup: int
    min_calls: int
    max_calls: int
    streams: int = 1


@dataclass(frozen=True)
class Repeat:
    latencies_ns: list[int]
    wall_ns: int
    first_call_ns: int
    open_ns: int
    peak_rss_mb: float
    #: Cores' worth of CPU that other processes took during the timed window; None if it was too short to tell.
    other_cores: float | None
    threads: int
    placement: dict[str, int]
    compile_s: float | None = None


def time_calls(calls: Sequence[Call], plan: TimingPlan) -> list[int]:
    """Nanoseconds for each call, taking `calls` in turn. Only the call lies between the two clock reads."""
    clock = time.perf_counter_ns
    latencies: list[int] = []
    deadline = clock() + int(plan.duration_s * 1e9)
    for done, call in zip(range(1, plan.max_calls + 1), cycle(calls)):
        start = clock()
        call()
        end = clock()
        latencies.append(end - start)
        if end >= deadline and done >= plan.min_calls:
            break
    return latencies


def measure(build: Build, batches: Sequence[Arrays], plan: TimingPlan) -> Repeat:
    clock = time.perf_counter_ns
    with ExitStack() as stack:
        start = clock()
        graphs = [stack.enter_context(graph) for graph in build.open_streams(plan.streams)]
        opened = clock()
        graphs[0].run(batches[0])
        first_call_ns = clock() - opened

        streams = [[graph.bind(feeds) for feeds in batches] for graph in graphs]
        for calls in streams:
            if build.engine.compiles_on_call:
                shapes = (tuple(array.shape for array in feeds.values()) for feeds in batches)
                for call in dict(zip(shapes, calls, strict=True)).values():
                    call()
            for _, call in zip(range(plan.warmup), cycle(calls)):
                call()
        end_start_up()

        other_work = OtherWork()
        began = clock()
        if plan.streams == 1:
            latencies = time_calls(streams[0], plan)
        else:
            with ThreadPoolExecutor(plan.streams) as pool:
                latencies = [ns for stream in pool.map(time_calls, streams, cycle([plan])) for ns in stream]
        wall_ns = clock() - began
        return Repeat(
            latencies_ns=latencies,
            wall_ns=wall_ns,
            first_call_ns=first_call_ns,
            open_ns=opened - start,
            other_cores=other_work.cores(),
            peak_rss_mb=peak_rss_mb(),
            threads=sum(graph.threads for graph in graphs),
            placement=graphs[0].placement,
            compile_s=total_compile_s(graphs),
        )
