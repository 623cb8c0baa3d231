"""Grow a large job's batches for as long as the accelerator gets faster by it."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from pipeline.build.build import Build
from pipeline.cache.store import cached_fact, key_of
from pipeline.errors import RunError
from pipeline.models.model import Arrays
from pipeline.process.parent import in_fresh_process
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching, filled
from pipeline.tasks.samples import TaskSamples

log = logging.getLogger(__name__)

GROWTH_VERSION = 1
MOST_GROWTH = 16
#: Twice the batch must give this many times the rows a second.
WORTHWHILE = 1.1
#: A call this long has no overhead left to save.
LONG_CALL_S = 0.1
#: Each thread prepares whole batches, so with fewer than this the last ones would leave most threads idle.
BATCHES_PER_THREAD = 4
TIMED_CALLS = 3


def grown(batching: Batching, build: Build, samples: TaskSamples) -> Batching:
    """The finding is cached, so that a repeated or resumed job cuts the same batches."""
    task, data = samples.task, samples.data
    if not (data and task.knows_the_graph) or batching.is_slow or batching.fixed_rows:
        return batching
    most_rows = min(batching.max_rows or data.rows, data.rows // (BATCHES_PER_THREAD * build.target.threads))
    if most_rows < 2 or not (typical := samples.typical_row()):
        return batching
    row, cost = typical
    rows = max(1, batching.budget // cost)
    if most_rows < 2 * rows:
        return batching

    def find() -> int:
        log.info("finding the batch size that fills %s (once)", build.device.name)
        return in_fresh_process(_best_growth_on, build, task, row, rows, threads=build.target.threads)

    where = [build.device.name, build.device.facts.driver]
    best = cached_fact(key_of("growth", GROWTH_VERSION, build.identity(), where, rows.bit_length()), find)
    growth = min(best, 1 << (most_rows // rows).bit_length() - 1)
    return replace(batching, budget=batching.budget * growth, most_padding=batching.budget) if growth > 1 else batching


def best_growth(seconds_at: Callable[[int], float]) -> int:
    """The multiple of the usual batch beyond which doubling gains little. A call that fails takes for ever."""
    growth, seconds = 1, seconds_at(1)
    while growth < MOST_GROWTH and seconds < LONG_CALL_S:
        if (doubled := seconds_at(2 * growth)) * WORTHWHILE > 2 * seconds:
            break
        growth, seconds = 2 * growth, doubled
    return growth


def _best_growth_on(build: Build, task: Task, row: Arrays, rows: int) -> int:
    with build.open() as graph:

        def seconds_at(growth: int) -> float:
            feeds, taken = filled(build.as_fed(row), rows * growth), []
            try:
                # The first call of a shape chooses its kernels.
                for _ in range(1 + TIMED_CALLS):
                    start = time.perf_counter()
                    task.infer(graph, feeds)
                    taken.append(time.perf_counter() - start)
            except RunError:
                return math.inf
            return min(taken[1:])

        return best_growth(seconds_at)
