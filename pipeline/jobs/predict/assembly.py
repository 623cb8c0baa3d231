"""The saved results, joined to the input in its order, and what the record says of them."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.arrays import as_mask, to_arrow
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.label_counts import LabelCounts
from pipeline.jobs.predict.result_file import FINAL, KEY, NUMBER, ORIGIN, as_final, key_column, no_rows
from pipeline.jobs.predict.reuse import Reuse
from pipeline.predictor.batches import ERROR, ROW, shown
from pipeline.records.answers import SAMPLED_ROWS, SAMPLED_VALUES, Answers, flattened
from pipeline.records.row_scores import RowScores
from pipeline.tasks.base import Task
from pipeline.tasks.scoring import Scorer

LISTED_FAILURES = 100


class Failures:
    """The count of failed rows, and the first of them."""

    def __init__(self) -> None:
        self.count, self.listed = 0, list[dict[str, object]]()

    def add(self, rows: Rows, errors: pa.Array | pa.ChunkedArray) -> None:
        if failed := len(errors) - errors.null_count:
            self.count += failed
            numbered = zip(rows.numbers.tolist(), errors.to_pylist(), strict=True)
            self.listed += [{"row": row + 1, "error": error} for row, error in numbered if error]
            del self.listed[LISTED_FAILURES:]


def sample_answers(answers: Answers, results: pa.Table, first: int, total: int) -> None:
    """Add those of these rows that are among the few spread evenly over the output."""
    step = math.ceil(total / SAMPLED_ROWS) or 1
    for position in range(-first % step, results.num_rows, step):
        for name, rows in answers.items():
            rows.append(list(islice(_values(results[name][position]), SAMPLED_VALUES)))


class SavedJob(NamedTuple):
    """A job's input, and the results that it has saved so far."""

    task: Task
    data: Dataset
    journal: Journal
    reuse: Reuse
    scorer: Scorer | None = None


class Assembly:
    def __init__(self, job: SavedJob, blank: pa.Schema | None = None) -> None:
        """`blank` gives the columns where no row has a result to show them."""
        self._task, self._data, self._journal, self._reuse, self._unused_scorer = job
        self._totals = job.task.totals
        own = [job.journal.schema(), pa.schema([(ROW, pa.int64()), (ERROR, pa.string())])]
        self.schema = pa.unify_schemas([blank, *own] if blank else own)
        # If every row failed there is nothing to make them from.
        self._final = job.task.final_columns(self._saved()) if shown(self.schema.names) else {}
        #: The columns of the output, and those of them that are just as they were saved.
        self.made = shown(list(dict.fromkeys([*self.schema.names, *self._final])))
        self.as_saved = [name for name in self.made if name not in self._final]

    def slices(self) -> Iterator[tuple[Rows, pa.Table]]:
        """The input, with the rows of its result file. Reading it through gathers failures, answers and metrics."""
        self.failures, self.labels = Failures(), LabelCounts(self._task)
        # A scorer may hold the task, which other threads are using.
        shared = {id(self._task): self._task} if self._task.is_bundled else {}
        self._sums, self._scorer = Counter[str](), copy.deepcopy(self._unused_scorer, shared)
        self.answers: Answers = {name: [] for name in self.made}
        label = self._data.label_column
        for rows, saved in self._saved():
            stored = self._stored(rows, saved)
            results = as_final(stored)
            for column in self._totals.keys() & results.column_names:
                self._sums[column] += sum(filter(None, results[column].to_pylist()))
            self.failures.add(rows, results[ERROR])
            sample_answers(self.answers, results, rows.first, self._data.rows)
            if self.made:
                self.labels.add(results)
            if self._scorer and self.made:
                self._scorer.add(rows.values(label) if label else [], results)
            yield rows, stored

    def timed(self) -> AbstractContextManager[None]:
        """For work on the slices that the job's own thread does not wait for, and so does not time."""
        return nullcontext()

    def counts(self) -> dict[str, float]:
        """The counts of the whole output, resumed and reused rows included."""
        totals = {total.metric: self._sums[name] for name, total in self._totals.items() if name in self.schema.names}
        return {"rows": self._data.rows, "rows_failed": self.failures.count, **totals}

    def scores(self) -> dict[str, float]:
        return self._scorer.metrics() if self._scorer else {}

    def row_scores(self) -> RowScores | None:
        # A user's scorer need not derive from `Scorer`.
        return self._scorer.row_scores() if isinstance(self._scorer, Scorer) else None

    def _stored(self, rows: Rows, saved: pa.Table) -> pa.Table:
        keys = self._reuse.keys.read(rows.first, len(rows))["key"].copy()
        keys[as_mask(saved[ERROR].is_valid())] = b""
        columns = {name: saved[name] for name in saved.column_names if name != ROW}
        columns |= {FINAL + name: column.slice(rows.first, len(rows)) for name, column in self._final.items()}
        origins = self._reuse.origins[rows.first : rows.first + len(rows)]
        return pa.table(columns | {NUMBER: to_arrow(rows.numbers), KEY: key_column(keys), ORIGIN: to_arrow(origins)})

    def _saved(self) -> Iterator[tuple[Rows, pa.Table]]:
        """The input in slices of bounded size, each with its saved results. There is always one."""
        if not self._data.rows:
            yield Rows(no_rows(self._data.schema)), no_rows(self.schema)
        for window in self._data.windows():
            yield from self._with_results(window)

    def _with_results(self, window: Rows) -> Iterator[tuple[Rows, pa.Table]]:
        start, window.problems = 0, {}
        for results in self._journal.in_order(window.first, len(window), self.schema):
            yield window.slice(start, results.num_rows), results
            start += results.num_rows


def _values(cell: pa.Scalar) -> Iterator[Any]:
    """The cell's values, one by one, since it may hold millions."""
    if cell.is_valid and isinstance(cell, pa.ListScalar):
        inner = cell.values[:SAMPLED_VALUES]
        for part in map(_values, inner) if pa.types.is_nested(inner.type) else [flattened(inner.to_pylist())]:
            yield from part
    else:
        yield from flattened(cell.as_py())
