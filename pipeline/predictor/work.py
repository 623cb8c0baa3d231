"""From windows of rows to the batches that are to be run."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.ahead import one_ahead
from pipeline.data.arrays import fixed_width, to_arrow
from pipeline.data.rows import Rows
from pipeline.predictor.batches import ROW, BatchRunner, Stopwatch, failures
from pipeline.tasks.batches import Batching, Encoded, Positions
from pipeline.tasks.row_keys import says_what_it_reads

#: Given a window's first row, the positions in it that need no result.
Done = Callable[[int], Collection[int]]


class Work(NamedTuple):
    """Some rows of a window."""

    rows: Rows
    encoded: Encoded
    positions: Positions


class Picked(NamedTuple):
    """The rows of a window that are run."""

    window: int
    numbers: NDArray[np.int64]
    #: None if it is all of them.
    positions: NDArray[np.intp] | None

    def placed(self, results: pa.Table) -> pa.Table:
        if self.positions is None:
            return results
        positions = to_arrow(self.positions[fixed_width(results[ROW], np.int64)].astype(np.int64))
        return results.set_column(results.column_names.index(ROW), ROW, positions)


def work_in(
    windows: Iterator[Rows], done: Done, runner: BatchRunner, batching: Batching, reads_ahead: bool
) -> Iterator[tuple[Picked, Work | pa.Table]]:
    """Each window's rows that cannot be run, and then its batches. Reading and encoding may each have a thread."""
    read = _read(windows, runner.watch)
    each = _encoded(one_ahead(read) if reads_ahead else read, done, runner)
    with closing(one_ahead(each) if reads_ahead else each) as encoded_windows:
        for picked, rows, encoded, skipped in encoded_windows:
            if problems := {at: rows.problems[at] for at in sorted(rows.problems) if at not in skipped}:
                yield picked, failures(problems)
            pending = [at for at in range(len(rows)) if at not in skipped and at not in problems]
            for batch in batching.shared_by(len(runner.streams.graphs), len(pending)).split(encoded, pending):
                yield picked, Work(rows, encoded, batch)


def _read(windows: Iterator[Rows], watch: Stopwatch) -> Generator[Rows]:
    while True:
        with watch("read"):
            if (rows := next(windows, None)) is None:
                return
        yield rows


def _encoded(
    windows: Iterator[Rows], done: Done, runner: BatchRunner
) -> Generator[tuple[Picked, Rows, Encoded, Collection[int]]]:
    """Each window that has rows to run, with the positions of those that need no result."""
    for rows in windows:
        if len(skipped := done(rows.first)) == len(rows):
            continue
        left = None
        # A user's task may count its rows from `first`, so it is given the whole window.
        if skipped and says_what_it_reads(runner.task):
            left = np.delete(np.arange(len(rows)), list(skipped))
            rows, skipped = rows.take(left), ()
        with runner.watch("preprocess"):
            encoded = runner.encode(rows)
        yield Picked(rows.first, rows.numbers, left), rows, encoded, skipped
