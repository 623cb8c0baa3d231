"""The end of a chain: the input and every step's results, side by side in one output."""

import logging
import pickle
import time
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import as_mask, fixed_width, optional_texts
from pipeline.data.rows import Rows
from pipeline.jobs.chain.finished import FinishedStep
from pipeline.jobs.chain.step import Chain
from pipeline.jobs.predict.assembly import Failures, sample_answers
from pipeline.jobs.predict.attempt import explaining_no_room
from pipeline.jobs.predict.job import record_results
from pipeline.jobs.predict.journal import SLICE_BYTES
from pipeline.jobs.predict.plan import Predicted
from pipeline.jobs.predict.result_file import ORIGIN, no_rows, schema_of, tables_of, writing
from pipeline.jobs.predict.reuse import Origin
from pipeline.jobs.predict.row_index import StoredResults, left_to_output
from pipeline.jobs.usage import peak_rss_mb
from pipeline.predictor.batches import ERROR, output_names
from pipeline.process.child import Findings, tell_parent
from pipeline.records.answers import Answers
from pipeline.records.run import RunRecord

log = logging.getLogger(__name__)

#: A row counts under the first of these that any step gave it.
ORIGINS = (Origin.COMPUTED, Origin.RESUMED, Origin.REPEATED, Origin.REUSED)


def write_output(packed: bytes, record: RunRecord, shared: list[str]) -> None:
    """`shared` are the steps that another job of the sweep computed, which count as this one's work too."""
    chain: Chain = pickle.loads(packed)
    start, joined, home = time.perf_counter(), Joined(chain, shared), chain.folder.home
    journals = [step.journal for step in joined.steps if step.journal]
    with explaining_no_room(home), ExitStack() as stack:
        for journal in journals:
            stack.enter_context(journal.held())
        parts = {step.name: _for_index(step, chain) for step in joined.steps}
        digest = chain.output.publish(chain.data, joined.tables, joined.made, parts, journals, home)
    if chain.output.suffix == ".npy":
        _warn_of_blanks(joined.steps, chain.data.rows)
    metrics: dict[str, float] = {"rows": chain.data.rows, "rows_failed": joined.failures.count}
    metrics |= {f"rows_{origin.name.lower()}": count for origin, count in joined.counts.items()}
    metrics |= {"write_s": time.perf_counter() - start, "peak_rss_mb": peak_rss_mb()}
    record_results(record, Predicted(metrics, {}, joined.failures.listed, joined.answers, digest), chain.output)
    tell_parent(Findings(record.to_dict()))


class Joined:
    def __init__(self, chain: Chain, shared: list[str]) -> None:
        self._data, self._shared, self.steps = chain.data, shared, chain.before(None)
        self.made = [name for step in self.steps for name in step.columns]
        skips = chain.output.job.on_error == "skip"
        self._error = output_names([*chain.data.schema.names, *self.made], [], skips).get(ERROR)

    def tables(self) -> Iterator[pa.Table]:
        """The output. Reading it through also gathers the failures, the answers and the counts."""
        self.failures, self.counts = Failures(), dict.fromkeys(ORIGINS, 0)
        self.answers: Answers = {name: [] for name in self.made}
        cursors = [step.cursor([*step.columns.values()]) for step in self.steps]
        for rows in self._slices():
            table, origins = rows.table, []
            errors: list[str | None] = [None] * len(rows)
            for step, cursor in zip(self.steps, cursors, strict=True):
                results, was_taken = cursor.beside(rows.first, len(rows))
                for name, own in step.columns.items():
                    table = table.append_column(name, results[own])
                for position in np.flatnonzero(as_mask(results[ERROR].is_valid())).tolist():
                    errors[position] = f"step {step.name}: {results[ERROR][position]}"
                origin = Origin.COMPUTED if step.name in self._shared else fixed_width(results[ORIGIN], np.uint8)
                origins.append(np.where(was_taken, origin, len(Origin)))
            self._count(np.array(origins))
            self.failures.add(rows, column := optional_texts(errors))
            sample_answers(self.answers, table, rows.first, self._data.rows)
            yield table.append_column(self._error, column) if self._error else table

    def _count(self, origins: NDArray[np.uint8]) -> None:
        is_left = np.ones(origins.shape[1], np.bool_)
        for origin in ORIGINS:
            has_it = (origins == origin).any(axis=0) & is_left
            self.counts[origin] += int(has_it.sum())
            is_left &= ~has_it

    def _slices(self) -> Iterator[Rows]:
        row_bytes = sum(step.file.stat().st_size // step.note["rows"] for step in self.steps if step.note["rows"])
        length = max(1, SLICE_BYTES // max(1, row_bytes))
        for rows in self._data.windows():
            yield from (rows.slice(start, length) for start in range(0, len(rows), length))


def _warn_of_blanks(steps: list[FinishedStep], rows: int) -> None:
    for step in (step for step in steps if step.note["rows"] < rows):
        kinds = {name: str(step.schema.field(own).type) for name, own in step.columns.items()}
        if names := [name for name, kind in kinds.items() if "int" in kind or "bool" in kind]:
            problem = f"Rows that step {step.name} left out: {rows - step.note['rows']:,}. .npy has no null"
            log.warning("%s, so they hold 0 in %s. End job.output with .parquet.", problem, ", ".join(names))


def _for_index(step: FinishedStep, chain: Chain) -> StoredResults:
    """The step's result file, less the columns that the output can give back."""
    names = {own: name for name, own in step.columns.items() if own in step.note["as_saved"]}
    large = left_to_output(chain.output.suffix, schema := schema_of(step.file), names)
    with writing(file := step.file.with_suffix(".index"), emptied=large) as keep:
        keep(no_rows(schema))
        for table in tables_of(step.file):
            keep(table)
    return StoredResults(file, step.note["settings"], large, int8=step.note["int8"])
