"""The local executor. This thread reads, tokenises and commits while the streams infer."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import pyarrow as pa

from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError
from pipeline.jobs.predict.inference import Inference, Stopwatch, failures
from pipeline.jobs.predict.journal import ERROR, ROW, Journal
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching

# What a crash can cost, beyond the batches being run.
COMMIT_EVERY_S = 2.0
COMMIT_BYTES = 32 << 20
# Enough to keep the streams busy while the next window is tokenised.
QUEUED_PER_THREAD = 16


@dataclass
class LocalExecutor:
    data: Dataset
    task: Task
    inference: Inference
    batching: Batching
    journal: Journal
    watch: Stopwatch
    skip_errors: bool
    #: Called with each table of results before it is kept.
    on_results: Callable[[pa.Table], None]

    largest_batch: int = 0
    _queued: deque[tuple[int, Future[list[pa.Table]]]] = field(default_factory=deque)
    _unsaved: dict[int, list[pa.Table]] = field(default_factory=lambda: defaultdict(list))
    _unsaved_bytes: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self, threads: int) -> None:
        pool = ThreadPoolExecutor(threads)
        try:
            for rows in self._windows():
                self._submit(rows, pool, threads * QUEUED_PER_THREAD)
            self._collect(leave=0)
        finally:
            pool.shutdown(cancel_futures=True)
            self._commit()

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
        self.on_results(table)
        self._unsaved[window].append(table)
        self._unsaved_bytes += table.get_total_buffer_size()
        # Whole windows are saved as they end, so that memory does not grow with the speed of the model.
        is_due = time.monotonic() - self._saved_at >= COMMIT_EVERY_S or len(self._unsaved) > 2
        if is_due or self._unsaved_bytes >= COMMIT_BYTES:
            self._commit()

    def _commit(self) -> None:
        with self.watch("write"):
            while self._unsaved:
                self.journal.commit(*self._unsaved.popitem())
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()
