"""One batch, from encoded rows to named columns of results, on whichever graph is free."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.build.decoder.in_flight import Entry
from pipeline.data.arrays import text_column, to_arrow
from pipeline.data.rows import Rows, plain_name
from pipeline.errors import ConversionError, NoMemoryError, RunError, UnsupportedError
from pipeline.models.model import Arrays
from pipeline.predictor.merging import Batch, Origin
from pipeline.predictor.room import Room
from pipeline.predictor.streams import Streams
from pipeline.tasks.base import TRUNCATED, RowError, Task
from pipeline.tasks.batches import Encoded, Positions, filled
from pipeline.tasks.scoring import Scorer

log = logging.getLogger(__name__)

# Of the largest value. Dynamic int8 moves a row by less than this.
INDEPENDENT_WITHIN = 0.1
#: A row's position in its window, and why it failed. The colon keeps them apart from a graph's output names.
ROW, ERROR = ":row", ":error"
NOT_THE_ROWS_FAULT = (
    "Nor does a batch fit that has just run, so something else holds the memory. Free it, or set streams=1, and run "
    "this again."
)


class Stopwatch:
    """Seconds spent in each kind of work, summed over threads."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, work: str, clock: Callable[[], float] = time.perf_counter) -> Iterator[None]:
        start = clock()
        try:
            yield
        finally:
            self.add(work, start, clock)

    def add(self, work: str, start: float, clock: Callable[[], float] = time.perf_counter) -> None:
        with self._lock:
            self.seconds[work] += clock() - start  # type: ignore[assignment]


def as_arrow(column: Any) -> pa.Array:
    return to_arrow(column) if isinstance(column, np.ndarray) else column


def failures(problems: dict[int, str]) -> pa.Table:
    return pa.table({ROW: to_arrow(np.array(list(problems), np.int64)), ERROR: text_column([*problems.values()])})


@dataclass
class BatchRunner:
    """It may be called from more threads than there are graphs: the spare ones prepare the next batch."""

    task: Task
    streams: Streams
    fixed_rows: int | None
    scorer: Scorer | None
    watch: Stopwatch
    room: Room = field(default_factory=Room)
    is_checked: bool = False
    has_warned_of_nan: bool = False

    def encode(self, rows: Rows) -> Encoded:
        encoded = self.task.encode(rows)
        if encoded.feeds_in_bytes and self.streams.graphs[0].scaling and self.task.is_bundled:
            return replace(encoded, feeds=encoded.feeds_in_bytes)
        return encoded

    def answer(self, feeds: Arrays | None) -> Arrays:
        """The task's answers to a batch of tensors, or with None its example of one."""
        return self.streams.answer(Batch(self.task, feeds))

    def run(self, encoded: Encoded, positions: Positions, rows: Rows | None = None) -> list[pa.Table]:
        """The batch's results. One that fails is halved until it fits in memory, or the rows at fault stand alone.

        Given the `rows` that were encoded, it may run together with other callers' batches.
        """
        count, size = len(positions), len(positions) * max(1, int(encoded.costs[positions].max()))
        try:
            if count == 1 or self.room.may_hold(size):
                table = self._run_whole(encoded, positions, rows)
                self.room.note_tried(count)
                self.room.note_ran(partial(self._run_whole, encoded, positions, None))
                return [table]
        except ConversionError:
            raise
        except NoMemoryError as error:
            if count > 1:
                self.room.note_too_large(size, count)
            elif not self.room.is_as_before():
                raise NoMemoryError(f"{error} {NOT_THE_ROWS_FAULT}") from error
            else:
                return [failures({int(positions[0]): str(error).rstrip(".")})]
        except (RowError, RunError) as error:
            self.room.note_tried(count)
            if count == 1:
                return [failures({int(positions[0]): str(error).rstrip(".")})]
        return [table for half in np.array_split(positions, 2) for table in self.run(encoded, half)]

    def entries(self, encoded: Encoded, positions: Positions) -> list[Entry]:
        with self.watch("preprocess"):
            return self.task.entries(self.streams.graphs[0], encoded.feeds(positions))

    def results_of(self, entry: Entry, encoded: Encoded, positions: Positions) -> pa.Table:
        """The results of a row that has left the running batch."""
        try:
            with self.watch("write"):
                return _table(self.columns(entry.future.result(), 1), positions, encoded.truncated)
        except (RowError, RunError) as error:
            return failures({int(positions[0]): str(error).rstrip(".")})

    def no_results(self) -> pa.Table:
        columns = self.columns(self.answer(None), 1, is_example=True)
        return _table(columns, np.zeros(1, np.intp), None).slice(0, 0)

    def _run_whole(self, encoded: Encoded, positions: Positions, rows: Rows | None) -> pa.Table:
        with self.watch("preprocess"):
            feeds = encoded.feeds(positions)
        if rows is None:
            answer = self.answer(filled(feeds, self.fixed_rows))
        else:
            answer = self.streams.answer(Batch(self.task, feeds, Origin(rows, encoded, positions)))
        if not (self.is_checked or self.task.knows_the_graph) and len(positions) > 1:
            self.is_checked = True
            self._check_independence(encoded, positions, answer)
        with self.watch("write"):
            return _table(self.columns(answer, len(positions)), positions, encoded.truncated)

    def _check_independence(self, encoded: Encoded, positions: Positions, answer: Arrays) -> None:
        """Run the batch's last row again, among copies of itself, and warn if its answer moves."""
        feeds = filled(encoded.feeds(np.full_like(positions, positions[-1])), self.fixed_rows)
        for name, alone in self.answer(feeds).items():
            together, last = answer[name], len(positions) - 1
            if isinstance(alone, np.ndarray) and alone.dtype.kind == "f" and alone.ndim and len(alone) > last:
                allowed = INDEPENDENT_WITHIN * np.abs(together).max(initial=0)
                if alone.shape == together.shape and np.abs(alone[last] - together[last]).max(initial=0) > allowed:
                    log.warning(
                        "A row's '%s' changes with the other rows of its batch, or from call to call. Check that "
                        "the first axis is the batch and that the model was saved in eval mode, or set batch_size=1.",
                        name,
                    )

    def columns(self, answer: Arrays, rows: int, is_example: bool = False) -> dict[str, Any]:
        """The task's columns for a batch's first `rows`; any others only filled it up."""
        expected = self.fixed_rows or rows
        for name, value in answer.items():
            if (shape := np.shape(value))[:1] != (expected,):
                if expected != 1:
                    raise UnsupportedError(
                        f"The output '{name}' has shape {list(shape)} for {expected} rows, so it cannot "
                        "be a column. Set batch_size=1, or choose other task.outputs."
                    )
                # A model that ends in squeeze() drops the batch axis of a single row.
                answer = answer | {name: np.asarray(value)[None]}
        columns = self.task.columns(answer)
        if not is_example:
            self._check_numbers(answer, columns)
        columns = columns | (self.scorer.columns(answer) if self.scorer else {})
        return columns if rows == expected else {name: column[:rows] for name, column in columns.items()}

    def _check_numbers(self, answer: Arrays, columns: dict[str, Any]) -> None:
        """Fail a batch with NaN in its answers or infinity in its columns. A logit of minus infinity is an answer."""
        faulty = [name for name, value in columns.items() if _is_float(value) and not np.isfinite(value).all()]
        faulty += [n for n, v in answer.items() if v is not columns.get(n) and _is_float(v) and np.isnan(v).any()]
        if faulty and not self.task.keeps_nan:
            raise RowError(f"the model gives NaN or infinity in '{faulty[-1]}'")
        if faulty and not self.has_warned_of_nan:
            self.has_warned_of_nan = True
            log.warning("The output '%s' holds NaN or infinity, which is kept. Check those rows' inputs.", faulty[0])


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _table(columns: dict[str, Any], positions: Positions, truncated: Any) -> pa.Table:
    columns[ROW] = positions.astype(np.int64)
    if truncated is not None:
        columns[TRUNCATED] = truncated[positions]
    return pa.table({name: as_arrow(column) for name, column in columns.items()})


def shown(columns: Sequence[str]) -> list[str]:
    return [name for name in columns if not name.startswith(":")]


def output_names(inputs: Sequence[str], results: Sequence[str], with_errors: bool) -> dict[str, str]:
    """The output's name for each result. An input column keeps its own, and a clash ignores case, as many tools do."""
    taken, names = {*map(plain_name, inputs)}, {}
    for name in [*shown(results), *[ERROR] * with_errors]:
        free = wanted = name.removeprefix(":")
        while plain_name(free) in taken:
            free += "_output"
        if free != wanted:
            log.warning("There is already a column '%s', so the result is in '%s'.", wanted, free)
        names[name] = free
        taken.add(plain_name(free))
    return names
