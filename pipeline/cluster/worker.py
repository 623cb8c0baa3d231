"""A cluster's worker: it opens the graph once, and runs each part through the local executor."""

import itertools
import logging
import logging.handlers
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute

from pipeline.build.build import Build
from pipeline.cluster.parts import Part
from pipeline.data.rows import Rows
from pipeline.devices.cpu import cpu_name
from pipeline.errors import PipelineError, UnavailableError
from pipeline.jobs.predict.inference import Inference, Stopwatch
from pipeline.jobs.predict.journal import ERROR, ROW
from pipeline.jobs.predict.local import LocalExecutor, calling_threads
from pipeline.jobs.predict.session import warm_up
from pipeline.jobs.usage import peak_rss_mb
from pipeline.models.model import Arrays
from pipeline.runs.child import as_pipeline_error, end_start_up
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching


@dataclass(frozen=True)
class Assignment:
    build: Build
    engine_version: str
    task: Task
    batching: Batching
    warm_up: list[Arrays]
    scored: bool
    skip_errors: bool
    #: For messages.
    data_path: str


@dataclass
class Finished:
    number: int
    window: int
    #: Which worker this is, and what it has done so far.
    worker: dict[str, Any]
    #: With their rows' positions in the window.
    results: list[pa.Table] = field(default_factory=list)
    #: What stopped the part. The results before it still count.
    error: PipelineError | None = None
    seconds: Counter[str] = field(default_factory=Counter)
    largest_batch: int = 0
    placement: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Worker:
    def __init__(self, receive: Callable[[], Assignment]) -> None:
        self._facts: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid(), "cpu_model": cpu_name()}
        self._notes = logging.handlers.BufferingHandler(capacity=1000)
        self._notes.setLevel(logging.WARNING)
        logging.getLogger("pipeline").addHandler(self._notes)
        self._watch = Stopwatch()
        self._began: float | None = None
        self._failure: PipelineError | None = None
        try:
            self._open(receive())
        except Exception as error:
            # Ray would bury the message, so it goes back with the first part.
            failure = as_pipeline_error(error)
            self._failure = type(failure)(f"The worker on {self._facts['host']} cannot start: {failure}")

    def _open(self, job: Assignment) -> None:
        build, start = job.build, time.perf_counter()
        os.environ["RAYON_NUM_THREADS"] = str(build.target.threads)
        build.engine.require_installed()
        if (version := build.engine.version()) != job.engine_version:
            raise UnavailableError(
                f"it has {build.engine.name} {version}, and the build was checked on {job.engine_version}. "
                "Install the same packages on every node."
            )
        self._job, self._graph = job, build.open_streams(1)[0]
        self._facts |= {"threads": self._graph.threads, "open_ms": (time.perf_counter() - start) * 1000}
        warm_up([self._graph], job.warm_up)
        self._inference = Inference([self._graph], job.task, job.batching.fixed_rows, job.scored, self._watch)
        end_start_up()

    def run(self, part: Part) -> Finished:
        finished = Finished(part.number, part.window, self._facts, error=self._failure)
        if self._failure:
            return finished
        self._began = self._began or time.perf_counter()
        job, held = self._job, _Held(part, self._job.data_path, finished.results)
        executor = LocalExecutor(
            held, job.task, self._inference, job.batching, held, self._watch, job.skip_errors, lambda _: None
        )
        try:
            executor.run(calling_threads(job.build, 1))
        except Exception as error:
            finished.error = as_pipeline_error(error)
        finished.worker = self._facts | {"seconds": time.perf_counter() - self._began, "peak_rss_mb": peak_rss_mb()}
        finished.largest_batch, finished.placement = executor.largest_batch, self._graph.placement
        finished.seconds, self._watch.seconds = self._watch.seconds, Counter()
        finished.seconds.update({"read": part.read_s})
        finished.warnings = [note.getMessage() for note in self._notes.buffer]
        self._notes.flush()
        return finished


@dataclass
class _Held:
    """One part as the executor's whole input, and a list as its journal."""

    part: Part
    path: str
    results: list[pa.Table]

    def windows(self) -> Iterator[Rows]:
        yield self.part.rows

    def done(self, window: int) -> set[int]:
        return self.part.done

    def commit(self, window: int, results: Sequence[pa.Table]) -> None:
        # Failed rows stay apart, as the local executor hands them on.
        for _, alike in itertools.groupby(results, lambda table: ERROR in table.column_names):
            table = pa.concat_tables(alike, promote_options="default").combine_chunks()
            positions = pyarrow.compute.add(table[ROW], window - self.part.window)
            self.results.append(table.set_column(table.column_names.index(ROW), ROW, positions))
