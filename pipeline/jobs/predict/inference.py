"""Run batches through a graph on parallel streams, and keep one bad row from spoiling its batch."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.build.graph import Graph
from pipeline.data.arrays import text_column, to_arrow
from pipeline.errors import ConversionError, RequestError, RunError, UnsupportedError
from pipeline.jobs.predict.journal import CLASS, ERROR, ROW, TRUNCATED
from pipeline.models.model import Arrays
from pipeline.tasks.base import Encoded, Positions, RowError, Task
from pipeline.tasks.batches import filled

log = logging.getLogger(__name__)

# Of the largest value. Dynamic int8 moves a row by less than this.
INDEPENDENT_WITHIN = 0.1


class Stopwatch:
    """Seconds spent in each kind of work, summed over threads."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, work: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[work] += time.perf_counter() - start  # type: ignore[assignment]


def failures(problems: dict[int, str]) -> pa.Table:
    return pa.table({ROW: to_arrow(np.array(list(problems), np.int64)), ERROR: text_column([*problems.values()])})


class Inference:
    """`run` may be called from more threads than there are graphs: the spare ones prepare the next batch."""

    def __init__(self, graphs: Sequence[Graph], task: Task, fixed_rows: int | None, scored: bool, watch: Stopwatch):
        self._task, self._fixed_rows, self._scored, self._watch = task, fixed_rows, scored, watch
        self._unchecked = not task.knows_the_graph
        self._idle: queue.SimpleQueue[Graph] = queue.SimpleQueue()
        for graph in graphs:
            self._idle.put(graph)

    def run(self, encoded: Encoded, positions: Positions) -> list[pa.Table]:
        """A batch that fails is halved until the rows at fault stand alone."""
        try:
            return [self._run_whole(encoded, positions)]
        except ConversionError:
            raise
        except (RowError, RunError) as error:
            if len(positions) == 1:
                return [failures({int(positions[0]): str(error).rstrip(".")})]
        return [table for half in np.array_split(positions, 2) for table in self.run(encoded, half)]

    def _check_independence(self, graph: Graph, encoded: Encoded, positions: Positions, answer: Arrays) -> None:
        """Run the batch's last row again, among copies of itself."""
        feeds = filled(encoded.feeds(np.full_like(positions, positions[-1])), self._fixed_rows)
        for name, alone in self._task.answer(feeds, graph.run(feeds)).items():
            together, last = answer[name], len(positions) - 1
            if isinstance(alone, np.ndarray) and alone.dtype.kind == "f" and alone.ndim and len(alone) > last:
                allowed = INDEPENDENT_WITHIN * np.abs(together).max(initial=0)
                if alone.shape == together.shape and np.abs(alone[last] - together[last]).max(initial=0) > allowed:
                    log.warning(
                        "A row's '%s' changes with the other rows of its batch, or from call to call. Check that "
                        "the first axis is the batch and that the model was saved in eval mode, or set batch_size=1.",
                        name,
                    )

    def _run_whole(self, encoded: Encoded, positions: Positions) -> pa.Table:
        with self._watch("preprocess"):
            feeds = filled(encoded.feeds(positions), self._fixed_rows)
        graph = self._idle.get()
        try:
            with self._watch("infer"):
                answer = self._task.infer(graph, feeds)
                if self._unchecked and len(positions) > 1:
                    self._unchecked = False
                    self._check_independence(graph, encoded, positions, answer)
        finally:
            self._idle.put(graph)
        with self._watch("write"):
            expected = self._fixed_rows or len(positions)
            if expected == 1:
                # A model that ends in squeeze() drops the batch axis of a single row.
                answer = {
                    name: value if np.shape(value)[:1] == (1,) else np.asarray(value)[None]
                    for name, value in answer.items()
                }
            for name, value in answer.items():
                if (len(value) if np.ndim(value) else None) != expected:
                    raise UnsupportedError(
                        f"The output '{name}' has shape {list(np.shape(value))} for {expected} rows, so it cannot "
                        "be a column. Set batch_size=1, or choose other task.outputs."
                    )
            columns: dict[str, Any] = self._task.columns(answer)
            if self._scored:
                if (classes := self._task.classes(answer)) is None:
                    raise RequestError(f"The task {self._task.name} predicts no class here. Remove data.label.")
                columns[CLASS] = classes
            columns = {name: column[: len(positions)] for name, column in columns.items()}
            columns[ROW] = positions.astype(np.int64)
            if encoded.truncated is not None:
                columns[TRUNCATED] = encoded.truncated[positions]
            return pa.table({name: to_arrow(c) if isinstance(c, np.ndarray) else c for name, c in columns.items()})
