"""Deliver a job's results on a thread that follows the model, so that little is left to write after the last row.

It only reads the journal, and makes a draft: its rows do not end until the job has said that all is well.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Generic, Self, TypeVar

import pyarrow as pa

from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.jobs.predict.assembly import Assembly, SavedJob
from pipeline.predictor.batches import Stopwatch
from pipeline.tasks.base import Task

T = TypeVar("T")


class _AbandonedError(Exception):
    """The draft is of no use."""


class Follower(Generic[T]):
    """`deliver` must change nothing for good until it has read an assembly's last slice."""

    def __init__(self, job: SavedJob, deliver: Callable[[Assembly], T], watch: Stopwatch) -> None:
        self.job, self._deliver, self._watch = job, deliver, watch
        self._start_at = 1 if _may_follow(job.task, job.data) else job.data.rows
        self._pool, self._progress = ThreadPoolExecutor(1, "follower"), _Progress(watch)
        self._draft: tuple[Assembly, Future[T]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.end(is_well=False)
        self._pool.shutdown()

    def stay_behind(self) -> None:
        """Deliver nothing before the last row."""
        self._start_at = self.job.data.rows

    def catch_up(self) -> None:
        """Call it whenever results have been saved."""
        with self._watch("match"):
            self._progress.reach(saved := self.job.reuse.catch_up())
        if self._draft is None and self._start_at <= saved < self.job.data.rows:
            if (assembly := _FollowingAssembly(self.job, self._progress)).made:
                self._draft = assembly, self._pool.submit(self._deliver, assembly)
            # Only a row that succeeds shows the columns, and each look reads all that is saved.
            self._start_at = 2 * saved

    def finish(self, assemble: Callable[[], Assembly]) -> tuple[Assembly, T]:
        """Let the draft end. If there is none to use, deliver the whole of what `assemble` gives."""
        # One that has ended already has failed, perhaps on a disk that has room again. A lasting error will recur.
        is_under_way = self._draft and not self._draft[1].done()
        self._progress.end(is_well=True)
        if self._draft and is_under_way:
            with suppress(_AbandonedError):
                return self._draft[0], self._draft[1].result()
        return (assembly := assemble()), self._deliver(assembly)


def _may_follow(task: Task, data: Dataset) -> bool:
    # Ranks need all rows. A user's code may count on having them too, or on the main thread.
    needs_all_rows = data.group_column is not None or not task.is_bundled
    # It reads the input for itself, which would put such a file in memory twice.
    return not (needs_all_rows or any(shard.reader.is_read_whole for shard in data.shards))


class _Progress:
    """How many rows, from the first, have results. It times the work on them until the job ends and times the rest."""

    def __init__(self, watch: Stopwatch) -> None:
        self._watch, self._changed, self._saved = watch, threading.Condition(), 0
        #: None until the job has ended.
        self._is_well: bool | None = None

    def reach(self, saved: int) -> None:
        with self._changed:
            self._saved = saved
            self._changed.notify_all()

    def end(self, is_well: bool) -> None:
        with self._changed:
            self._is_well = is_well
            self._changed.notify_all()

    def wait_for(self, rows: float) -> None:
        """Until so many are saved, or the job has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._saved >= rows or self._is_well is not None)
            if self._is_well is False:
                raise _AbandonedError

    def timed(self) -> AbstractContextManager[None]:
        # Only the time on a core counts, since this thread's waiting holds nothing back.
        return self._watch("write", time.thread_time) if self._is_well is None else nullcontext()


class _FollowingAssembly(Assembly):
    """Its columns are those of the first results, and each window waits for its own."""

    def __init__(self, job: SavedJob, progress: _Progress) -> None:
        self._progress = progress
        super().__init__(job)

    def timed(self) -> AbstractContextManager[None]:
        return self._progress.timed()

    def slices(self) -> Iterator[tuple[Rows, pa.Table]]:
        slices = super().slices()
        while True:
            with self.timed():
                if (each := next(slices, None)) is None:
                    return
            yield each

    def _saved(self) -> Iterator[tuple[Rows, pa.Table]]:
        for window in self._data.windows():
            self._progress.wait_for(window.first + len(window))
            for rows, results in self._with_results(window):
                # A later row has another column, or a wider type.
                if results.schema != self.schema:
                    raise _AbandonedError
                yield rows, results
        self._progress.wait_for(math.inf)
