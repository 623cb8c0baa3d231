"""The input, cut into parts that can be sent to a worker, and sent again if it is lost."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.data.arrays import copied
from pipeline.data.rows import WINDOW_BYTES, CarriedFile, Rows
from pipeline.jobs.predict.plan import PredictPlan

# Enough to sort by length and to hide the cost of sending them, and few enough that the workers end together.
BATCHES_PER_PART = 32
PARTS_PER_WORKER = 4


@dataclass
class Part:
    number: int
    #: The first row of the window that it was cut from, by which the journal files its results.
    window: int
    rows: Rows
    #: Positions in `rows` that an earlier attempt did.
    done: set[int]
    read_s: float


def rows_per_part(plan: PredictPlan, rows_left: int, workers: int) -> int:
    enough = plan.rows_per_batch() * (1 if plan.batching.is_slow else BATCHES_PER_PART)
    return math.ceil(min(enough, rows_left / (workers * PARTS_PER_WORKER)))


def parts_of(plan: PredictPlan, size: int) -> Iterator[Part]:
    """The parts that are left to do. They are the same each time, since Ray reads again to make up for a lost one."""
    numbers, began = itertools.count(), time.perf_counter()
    for rows in plan.data.windows():
        done = plan.journal.done(rows.first)
        files = plan.task.files_of(rows) if len(done) < len(rows) else ()
        for span in _spans(len(rows), size, files):
            if not done.issuperset(span):
                cut = _cut(rows, span, files)
                own = {position - span.start for position in done.intersection(span)}
                yield Part(next(numbers), rows.first, cut, own, time.perf_counter() - began)
                began = time.perf_counter()


def _spans(length: int, size: int, files: Sequence[Path]) -> Iterator[range]:
    # Of even length, so that a window does not end in a scrap.
    size = math.ceil(length / math.ceil(length / size))
    start = weight = 0
    for end in range(1, length + 1) if files else (*range(size, length, size), length):
        with suppress(OSError, ValueError):
            weight += files[end - 1].stat().st_size if files else 0
        if end - start == size or end == length or weight >= WINDOW_BYTES:
            yield range(start, end)
            start, weight = end, 0


def _cut(rows: Rows, span: range, files: Sequence[Path]) -> Rows:
    cut, carried = rows.slice(span.start, len(span)), [_carried(file) for file in files[span.start : span.stop]]
    return replace(cut, table=copied(cut.table), files=carried or None)


def _carried(file: Path) -> CarriedFile:
    try:
        return CarriedFile(file, file.read_bytes() if file.is_file() else None)
    except OSError as error:
        return CarriedFile(file, error)
