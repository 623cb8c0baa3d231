"""One attempt at a predict job, from the saved progress to the finished file. An executor does the rows in between."""

import copy
import errno
import hashlib
import logging
import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from pipeline.data.dataset import InputChangedError
from pipeline.data.own_outputs import mark_of, write_mark
from pipeline.data.rows import Rows
from pipeline.data.writers import Output, npy_dtype, writer_for
from pipeline.errors import RequestError, RunError
from pipeline.files import replacing
from pipeline.jobs.predict.output import refuse_to_replace
from pipeline.jobs.predict.plan import Predicted, PredictPlan
from pipeline.jobs.usage import peak_rss_mb
from pipeline.predictor.batches import ERROR, Stopwatch, output_names, shown
from pipeline.process.child import Progress, tell_parent
from pipeline.records.answers import SAMPLED_ROWS, SAMPLED_VALUES, Answers, flattened

log = logging.getLogger(__name__)

REPORT_EVERY_S = 0.25
WORK = ("read", "preprocess", "infer", "write")
LISTED_FAILURES = 100


@contextmanager
def attempting(plan: PredictPlan, watch: Stopwatch | None = None) -> Iterator["Attempt"]:
    try:
        with plan.journal.held(), _watching_the_input(plan):
            # A job that this one waited for may have written it.
            refuse_to_replace(plan.upload_to or plan.output, plan.overwrite)
            yield Attempt(plan, watch or Stopwatch())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Cannot write to {plan.journal.home.parent}: {error.strerror}. "
            "Finished rows are kept: free some space and run the same command again."
        ) from error


@contextmanager
def _watching_the_input(plan: PredictPlan) -> Iterator[None]:
    """If the job fails and its input has changed, name that as the cause."""
    try:
        yield
    except Exception:
        try:
            plan.data.check_unchanged()
        except InputChangedError:
            # A table is checked before each window is run. Other files are read later, so their results are in doubt.
            if plan.data.media:
                shutil.rmtree(plan.journal.folder, ignore_errors=True)
            raise
        raise


class Assembly:
    """The saved results, joined to the input in its order."""

    def __init__(self, plan: PredictPlan) -> None:
        self._plan, self._data, self._totals = plan, plan.data, plan.task.totals
        self._schema = pa.unify_schemas([plan.journal.schema(), pa.schema([(ERROR, pa.string())])])
        # If every row failed there is nothing to make them from.
        self._final = plan.task.final_columns(self._saved()) if shown(self._schema.names) else {}
        self._made = shown(list(dict.fromkeys([*self._schema.names, *self._final])))
        self._names = output_names(plan.data.schema.names, self._made, plan.skip_errors)
        self.results = [self._names[name] for name in self._made]

    def tables(self) -> Iterator[pa.Table]:
        """The output. Reading it through also gathers the failures, the answers and the metrics."""
        self.failures: list[dict[str, object]] = []
        self._failed, self._sums, self._scorer = 0, Counter[str](), copy.deepcopy(self._plan.scorer)
        #: The results of some rows, spread evenly over the output.
        self.answers: Answers = {name: [] for name in self._made}
        label = self._data.label_column
        for rows, saved in self._saved():
            final = {name: column.slice(rows.first, len(rows)) for name, column in self._final.items()}
            results = pa.table(dict(zip(saved.column_names, saved.columns, strict=True)) | final)
            self._count(results, rows.first)
            self._sample(results, rows.first)
            if self._scorer and self._made:
                self._scorer.add(rows.values(label) if label else [], results)
            table = rows.table
            for name, free in self._names.items():
                table = table.append_column(free, results[name])
            yield table

    def _saved(self) -> Iterator[tuple[Rows, pa.Table]]:
        """The input in slices of bounded size, each with its saved results."""
        for rows in self._data.windows():
            start = 0
            for results in self._plan.journal.in_order(rows.first, len(rows), self._schema):
                table = rows.table.slice(start, results.num_rows)
                yield replace(rows, table=table, problems={}, first=rows.first + start), results
                start += results.num_rows

    def metrics(self) -> dict[str, float]:
        """The counts and scores of the whole output, resumed rows included."""
        counts: dict[str, float] = {"rows": self._data.rows, "rows_failed": self._failed}
        counts |= {total.metric: self._sums[name] for name, total in self._totals.items() if name in self._schema.names}
        return counts | (self._scorer.metrics() if self._scorer else {})

    def _count(self, results: pa.Table, first: int) -> None:
        for column in self._totals.keys() & results.column_names:
            self._sums[column] += sum(filter(None, results[column].to_pylist()))
        if failed := results.num_rows - results[ERROR].null_count:
            self._failed += failed
            errors = enumerate(results[ERROR].to_pylist(), start=first + 1)
            self.failures += [{"row": row, "error": error} for row, error in errors if error]
            del self.failures[LISTED_FAILURES:]

    def _sample(self, results: pa.Table, first: int) -> None:
        step = math.ceil(self._data.rows / SAMPLED_ROWS)
        for position in range(-first % step, results.num_rows, step):
            for name in self._made:
                self.answers[name].append(list(islice(_values(results[name][position]), SAMPLED_VALUES)))


class Attempt:
    def __init__(self, plan: PredictPlan, watch: Stopwatch) -> None:
        self._plan, self.watch = plan, watch
        self._resumed = self._done = plan.journal.recover(plan.skip_errors, plan.task.keeps_nan)
        self._began = self._reported = time.perf_counter()
        self._rates = Counter[str]()
        self._first_results: pa.Table | None = None
        if self._resumed:
            log.info("resuming: %s of %s rows are done", f"{self._resumed:,}", f"{plan.data.rows:,}")

    @property
    def rows_left(self) -> int:
        return self._plan.data.rows - self._done

    def on_results(self, table: pa.Table) -> None:
        if self._plan.output.suffix.lower() == ".npy" and ERROR not in table.column_names:
            # Better now than after the last row.
            sample = table.slice(0, 1).select(shown(table.column_names))
            self._first_results = self._first_results or sample
            npy_dtype([self._first_results, sample])
        self._done += table.num_rows
        for name, total in self._plan.task.totals.items():
            if total.has_rate and name in table.column_names:
                self._rates[f"{total.metric}_per_s"] += sum(table[name].to_pylist())
        if time.perf_counter() - self._reported >= REPORT_EVERY_S and self._done < self._plan.data.rows:
            self._report()

    def finish(self, largest_batch: int) -> Predicted:
        """Write the output, once every row's result is in the journal."""
        plan = self._plan
        self._report()
        with self.watch("write"), ExitStack() as when_written:
            assembly = self._write(when_written)
        seconds = time.perf_counter() - self._began
        digest = _sha256(plan.output)
        plan.journal.discard()

        metrics = assembly.metrics() | {f"{work}_s": self.watch.seconds[work] for work in WORK}
        metrics |= {"rows_resumed": self._resumed, "predict_s": seconds, "peak_rss_mb": peak_rss_mb()}
        engine = {}
        if self._done > self._resumed:
            metrics["throughput_per_s"] = (self._done - self._resumed) / seconds
            metrics |= {name: count / seconds for name, count in self._rates.items()}
            engine["batch_size"] = plan.batching.fixed_rows or largest_batch
        return Predicted(metrics, engine, assembly.failures, assembly.answers, digest)

    def _report(self) -> None:
        self._reported = time.perf_counter()
        rate = (self._done - self._resumed) / (self._reported - self._began)
        tell_parent(Progress(self._done, self._plan.data.rows, rate))

    def _write(self, when_written: ExitStack) -> Assembly:
        plan = self._plan
        assembly = Assembly(plan)
        if not assembly.results:
            next(assembly.tables())
            plan.journal.recover(keep_failures=False)
            raise RequestError(f"Every row of {plan.data.path} failed. Row 1: {assembly.failures[0]['error']}.")
        with replacing(plan.output, drafts=plan.journal.home) as draft:
            output = Output(assembly.tables, plan.data.rows, assembly.results, plan.escape_formulas)
            writer_for(plan.output)(draft, output)
            plan.data.check_unchanged()
            refuse_to_replace(plan.upload_to or plan.output, plan.overwrite)
            when_written.enter_context(plan.journal.publishing(plan.overwrite))
            if needs_mark := plan.data.is_beside(plan.upload_to or plan.output):
                write_mark(plan.output, _sha256(draft))
        if plan.upload_to:
            from pipeline.data.objects import upload

            if needs_mark:
                prefix, _, name = plan.upload_to.rpartition("/")
                upload(mark_of(plan.output), f"{prefix}/{mark_of(PurePosixPath(name))}")
            upload(plan.output, plan.upload_to)
        return assembly


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _values(cell: pa.Scalar) -> Iterator[Any]:
    """The cell's values, one by one, since it may hold millions."""
    if cell.is_valid and isinstance(cell, pa.ListScalar):
        inner = cell.values[:SAMPLED_VALUES]
        for part in map(_values, inner) if pa.types.is_nested(inner.type) else [flattened(inner.to_pylist())]:
            yield from part
    else:
        yield from flattened(cell.as_py())
