"""The local executor. This thread reads, tokenises and commits while the streams infer."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from pipeline.build.build import Build
from pipeline.build.text_build import TextBuild
from pipeline.data.rows import Rows
from pipeline.errors import RequestError
from pipeline.jobs.predict.inference import Inference, Stopwatch, failures
from pipeline.jobs.predict.journal import ERROR, ROW
from pipeline.jobs.predict.keeper import Keeper, Saved
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching

# Enough to keep the streams busy while the next window is tokenised.
QUEUED_PER_THREAD = 16


class Input(Protocol):
    """A data set, or the part of one that a cluster's worker was sent."""

    @property
    def path(self) -> object: ...

    def windows(self) -> Iterator[Rows]: ...


@dataclass
class LocalExecutor:
    data: Input
    task: Task
    inference: Inference
    batching: Batching
    journal: Saved
    watch: Stopwatch
    skip_errors: bool
    #: Called with each table of results before it is kept.
    on_results: Callable[[pa.Table], None]

    largest_batch: int = 0
    _queued: deque[tuple[int, Future[list[pa.Table]]]] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self._keeper = Keeper(self.journal, self.watch, self.on_results)

    def run(self, threads: int) -> None:
        pool = ThreadPoolExecutor(threads)
        try:
            for rows in self._windows():
                self._submit(rows, pool, threads * QUEUED_PER_THREAD)
            self._collect(leave=0)
        finally:
            pool.shutdown(cancel_futures=True)
            self._keeper.commit()

    def _windows(self) -> Iterator[Rows]:
        windows = self.data.windows()
        while True:
            with self.watch("read"):
                rows = next(windows, None)
            if rows is None:
                return
            yield rows

    def _submit(self, rows: Rows, pool: ThreadPoolExecutor, queue_length: int) -> None:
        done = self.journal.done(rows.first)
        if len(done) == len(rows):
            return
        with self.watch("preprocess"):
            encoded = self.task.encode(rows)
        if problems := {position: text for position, text in rows.problems.items() if position not in done}:
            # Earlier rows go first, so that their work is kept and the first bad row is the one reported.
            self._collect(leave=0 if not self.skip_errors else queue_length)
            self._keep(rows.first, failures(dict(sorted(problems.items()))))
        pending = (position for position in range(len(rows)) if position not in done and position not in problems)
        for batch in self.batching.split(encoded, pending):
            self.largest_batch = max(self.largest_batch, len(batch))
            self._queued.append((rows.first, pool.submit(self.inference.run, encoded, batch)))
            self._collect(leave=queue_length)

    def _collect(self, leave: int) -> None:
        while len(self._queued) > leave or (self._queued and self._queued[0][1].done()):
            window, future = self._queued.popleft()
            for table in future.result():
                self._keep(window, table)

    def _keep(self, window: int, table: pa.Table) -> None:
        if ERROR in table.column_names and not self.skip_errors:
            raise RequestError(
                f"Row {window + table[ROW][0].as_py() + 1} of {self.data.path}: {table[ERROR][0]}. "
                "Correct it, or set job.on_error=skip to mark such rows and go on."
            )
        self._keeper.keep(window, table)


def calling_threads(build: Build, streams: int) -> int:
    """Streams that fill the CPU prepare their own batches. Otherwise spare threads prepare ahead."""
    target = build.target
    if isinstance(build, TextBuild):
        # Each calling thread would get an OpenMP team of its own, and there is nothing to prepare.
        return streams
    if build.is_accelerated:
        return streams + target.threads
    return streams if streams == target.threads else streams + 1
