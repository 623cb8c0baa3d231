"""A cluster's worker: it opens the graph once, and runs each part through its predictor."""

import itertools
import logging
import logging.handlers
import os
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute

from pipeline.devices.cpu import cpu_name
from pipeline.errors import PipelineError, UnavailableError
from pipeline.jobs.predict.parts.writer import PartOrders, PartWriter, WrittenPart
from pipeline.jobs.predict.plan import PredictorPlan
from pipeline.jobs.ray.parts import Part
from pipeline.jobs.usage import peak_rss_mb
from pipeline.predictor.batches import ERROR, ROW
from pipeline.process.child import as_pipeline_error, end_start_up


@dataclass(frozen=True)
class WorkerPlan(PredictorPlan):
    #: The version that the build was checked on.
    engine_version: str
    #: The input's name, for messages.
    data_path: str


@dataclass
class PartResult:
    number: int
    window: int
    #: Which worker this is, and what it has done so far.
    worker: dict[str, Any]
    #: The results, with their rows' positions in the window.
    results: list[pa.Table] = field(default_factory=list)
    #: In their place, where the worker has written them to the output's folder.
    written: WrittenPart | None = None
    #: What stopped the part. The results before it still count.
    error: PipelineError | None = None
    seconds: Counter[str] = field(default_factory=Counter)
    largest_batch: int = 0
    placement: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return len(self.written.note.file.span) if self.written else sum(table.num_rows for table in self.results)


class Worker:
    def __init__(self, receive: Callable[[], WorkerPlan]) -> None:
        self._facts: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid(), "cpu_model": cpu_name()}
        self._notes = logging.handlers.BufferingHandler(capacity=1000)
        self._notes.setLevel(logging.WARNING)
        logging.getLogger("pipeline").addHandler(self._notes)
        self._began: float | None = None
        self._failure: PipelineError | None = None
        try:
            self._open(receive())
        except Exception as error:
            # Ray would bury the message, so it goes back with the first part.
            failure = as_pipeline_error(error)
            self._failure = type(failure)(f"The worker on {self._facts['host']} cannot start: {failure}")

    def _open(self, job: WorkerPlan) -> None:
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
        self._predictor = job.warm_predictor([self._graph])
        end_start_up()

    def run(self, part: Part) -> PartResult:
        tables: list[pa.Table] = []

        def work(finished: PartResult) -> None:
            for _, table in self._predictor.stream([part.rows], self._job.data_path, lambda _: part.done):
                tables.append(table)

        finished = self._reported(PartResult(part.number, part.window, self._facts), work)
        finished.results = list(_joined(tables, part.rows.first - part.window))
        finished.seconds.update({"read": part.read_s})
        return finished

    def _reported(self, finished: PartResult, work: Callable[[PartResult], None]) -> PartResult:
        """Do the work, and note in `finished` how it went."""
        if self._failure:
            return replace(finished, error=self._failure)
        self._began, predictor = self._began or time.perf_counter(), self._predictor
        try:
            work(finished)
        except Exception as error:
            finished.error = as_pipeline_error(error)
        finished.worker = self._facts | {"seconds": time.perf_counter() - self._began, "peak_rss_mb": peak_rss_mb()}
        finished.largest_batch, finished.placement = predictor.largest_batch, self._graph.placement
        finished.seconds, predictor.watch.seconds = predictor.watch.seconds, Counter()
        finished.warnings = [note.getMessage() for note in self._notes.buffer]
        self._notes.flush()
        return finished


class WritingWorker(Worker):
    """It reads its own rows, and writes their part."""

    def __init__(self, receive: Callable[[], WorkerPlan], orders: PartOrders) -> None:
        super().__init__(receive)
        self._scratch = tempfile.TemporaryDirectory(prefix="pipeline-parts-")
        if not self._failure:
            self._writer = PartWriter(orders, self._predictor, Path(self._scratch.name))

    def write(self, number: int, span: range) -> PartResult:
        def work(finished: PartResult) -> None:
            finished.written = self._writer.write(span)

        return self._reported(PartResult(number, span.start, self._facts), work)

    def close(self) -> None:
        self._scratch.cleanup()


def _joined(results: Sequence[pa.Table], offset: int) -> Iterator[pa.Table]:
    """Few tables, with their rows' positions in the whole window. Failed rows stay apart from the others."""
    for _, alike in itertools.groupby(results, lambda table: ERROR in table.column_names):
        table = pa.concat_tables(alike, promote_options="default").combine_chunks()
        yield table.set_column(table.column_names.index(ROW), ROW, pyarrow.compute.add(table[ROW], offset))
