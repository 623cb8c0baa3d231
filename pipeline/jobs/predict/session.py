"""One attempt at a predict job, from the saved progress to the finished file."""

import errno
import importlib
import itertools
import logging
import os
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.build.build import Build
from pipeline.build.graph import Graph, total_compile_s
from pipeline.build.text_build import TextBuild
from pipeline.data.dataset import Dataset
from pipeline.data.writers import Output, npy_dtype, writer_for
from pipeline.devices.device import DeviceType
from pipeline.errors import RequestError, RunError
from pipeline.files import replacing
from pipeline.jobs.answers import Answers
from pipeline.jobs.meter import DeviceMeter
from pipeline.jobs.predict.assemble import Assembly
from pipeline.jobs.predict.inference import Inference, Stopwatch
from pipeline.jobs.predict.journal import ERROR, Journal
from pipeline.jobs.predict.local import LocalExecutor
from pipeline.jobs.usage import peak_rss_mb
from pipeline.models.model import Arrays
from pipeline.runs.child import end_start_up, tell_parent
from pipeline.runs.messages import Progress, wait_for_quiet
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching
from pipeline.tasks.generate import OUTPUT_TOKENS

log = logging.getLogger(__name__)

REPORT_EVERY_S = 0.25
WORK = ("read", "preprocess", "infer", "write")


@dataclass(frozen=True)
class PredictPlan:
    build: Build
    task: Task
    data: Dataset
    batching: Batching
    streams: int
    journal: Journal
    warm_up: list[Arrays]
    output: Path
    overwrite: bool
    skip_errors: bool
    escape_formulas: bool
    #: What each label in the data stands for.
    classes: dict[str, list[int]] | None


@dataclass(frozen=True)
class Predicted:
    metrics: dict[str, float]
    engine: dict[str, Any]
    failures: list[dict[str, object]]
    answers: Answers


def refuse_to_replace(output: Path, overwrite: bool) -> None:
    if os.path.lexists(output) and not overwrite:
        raise RequestError(f"{output} already exists. Choose another job.output, or set job.overwrite=true.")


def predict(plan: PredictPlan) -> Predicted:
    os.environ.setdefault("RAYON_NUM_THREADS", str(plan.build.target.threads))
    try:
        with ExitStack() as stack:
            meter = DeviceMeter(plan.build.target.device)
            start = time.perf_counter()
            graphs = [stack.enter_context(graph) for graph in plan.build.open_streams(plan.streams)]
            opening = {"open_ms": (time.perf_counter() - start) * 1000}
            for graph, feeds in itertools.product(graphs, plan.warm_up):
                with suppress(RunError):
                    graph.run(feeds)
            for module in ("pyarrow.compute", "pyarrow.parquet"):
                importlib.import_module(module)
            end_start_up()
            wait_for_quiet()
            with plan.journal.held(), meter:
                predicted = _Attempt(plan, graphs).run()
            energy, rows = meter.energy_mj(), plan.data.rows - predicted.metrics["rows_resumed"]
            optional = {
                "compile_s": total_compile_s(graphs),
                "peak_device_mb": meter.peak_mb(graphs),
                "energy_per_row_mj": energy / rows if energy and rows else None,
            }
            predicted.metrics.update(opening | {name: value for name, value in optional.items() if value is not None})
            return predicted
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Cannot write to {plan.journal.home.parent}: {error.strerror}. "
            "Finished rows are kept: free some space and run the same command again."
        ) from error


class _Attempt:
    def __init__(self, plan: PredictPlan, graphs: list[Graph]) -> None:
        self._plan, self._graphs, self._watch = plan, graphs, Stopwatch()
        self._resumed = self._done = plan.journal.recover(keep_failures=plan.skip_errors)
        self._began = self._reported = time.perf_counter()
        self._tokens = 0
        self._first_results: pa.Table | None = None

    def run(self) -> Predicted:
        plan, data, graphs = self._plan, self._plan.data, self._graphs
        if self._resumed:
            log.info("resuming: %s of %s rows are done", f"{self._resumed:,}", f"{data.rows:,}")
        scored = data.label_column is not None
        inference = Inference(graphs, plan.task, plan.batching.fixed_rows, scored, self._watch)
        executor = LocalExecutor(
            data, plan.task, inference, plan.batching, plan.journal, self._watch, plan.skip_errors, self._on_results
        )
        executor.run(self._threads())
        self._report()
        with self._watch("write"):
            assembly = self._write()
        seconds = time.perf_counter() - self._began

        metrics = assembly.metrics() | {f"{work}_s": self._watch.seconds[work] for work in WORK}
        metrics |= {"rows_resumed": self._resumed, "predict_s": seconds, "peak_rss_mb": peak_rss_mb()}
        engine = {"streams": plan.streams, "threads": sum(g.threads for g in graphs), "placement": graphs[0].placement}
        if self._done > self._resumed:
            metrics["throughput_per_s"] = (self._done - self._resumed) / seconds
            metrics |= {"output_tokens_per_s": self._tokens / seconds} if self._tokens else {}
            engine["batch_size"] = plan.batching.fixed_rows or executor.largest_batch
        return Predicted(metrics, engine, assembly.failures, assembly.answers)

    def _threads(self) -> int:
        """Streams that fill the CPU prepare their own batches. Otherwise spare threads prepare ahead."""
        target, streams = self._plan.build.target, self._plan.streams
        if isinstance(self._plan.build, TextBuild):
            # Each calling thread would get an OpenMP team of its own, and there is nothing to prepare.
            return streams
        if target.device.type is not DeviceType.CPU:
            return streams + target.threads
        return streams if streams == target.threads else streams + 1

    def _on_results(self, table: pa.Table) -> None:
        if self._plan.output.suffix.lower() == ".npy" and ERROR not in table.column_names:
            # Better now than after the last row.
            sample = table.slice(0, 1).select([name for name in table.column_names if not name.startswith(":")])
            self._first_results = self._first_results or sample
            npy_dtype([self._first_results, sample])
        self._done += table.num_rows
        if OUTPUT_TOKENS in table.column_names:
            self._tokens += sum(table[OUTPUT_TOKENS].to_pylist())
        if time.perf_counter() - self._reported >= REPORT_EVERY_S and self._done < self._plan.data.rows:
            self._report()

    def _report(self) -> None:
        self._reported = time.perf_counter()
        rate = (self._done - self._resumed) / (self._reported - self._began)
        tell_parent(Progress(self._done, self._plan.data.rows, rate))

    def _write(self) -> Assembly:
        plan = self._plan
        assembly = Assembly(plan.data, plan.journal, plan.skip_errors, plan.classes)
        if not assembly.results:
            next(assembly.tables())
            plan.journal.recover(keep_failures=False)
            raise RequestError(f"Every row of {plan.data.path} failed. Row 1: {assembly.failures[0]['error']}.")
        with replacing(plan.output, drafts=plan.journal.home) as draft:
            writer_for(plan.output)(
                draft, Output(assembly.tables, plan.data.rows, assembly.results, plan.escape_formulas)
            )
            plan.data.check_unchanged()
            refuse_to_replace(plan.output, plan.overwrite)
        plan.journal.discard()
        return assembly
