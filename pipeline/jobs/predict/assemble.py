"""Join the saved results to the input, in its order, as the output file."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from pipeline.data.dataset import Dataset
from pipeline.data.rows import plain_name
from pipeline.jobs.answers import SAMPLED_ROWS, SAMPLED_VALUES, Answers, flattened
from pipeline.jobs.predict.journal import CLASS, ERROR, TRUNCATED, Journal
from pipeline.jobs.predict.quality import Score
from pipeline.tasks.generate import OUTPUT_TOKENS, UNFINISHED

log = logging.getLogger(__name__)

LISTED_FAILURES = 100
#: Our own columns that are summed into a metric.
SUMS = {TRUNCATED: "rows_truncated", UNFINISHED: "rows_unfinished", OUTPUT_TOKENS: "output_tokens"}


class Assembly:
    def __init__(self, data: Dataset, journal: Journal, with_errors: bool, classes: dict[str, list[int]] | None):
        self._data, self._journal, self._classes = data, journal, classes
        self._schema = pa.unify_schemas([journal.schema(), pa.schema([(ERROR, pa.string())])])
        made = [name for name in self._schema.names if not name.startswith(":")]
        self._names = self._free_names([*made, ERROR] if with_errors else made)
        self.results = [self._names[name] for name in made]
        self.failures: list[dict[str, object]] = []
        self._failed, self._sums = 0, Counter[str]()
        self._score = Score(classes)
        self._made = made
        #: Of rows spread evenly over the output.
        self.answers: Answers = {}

    def tables(self) -> Iterator[pa.Table]:
        self.failures, self._failed, self._sums, self._score = [], 0, Counter(), Score(self._classes)
        self.answers = {name: [] for name in self._made}
        label = self._data.label_column
        for rows in self._data.windows():
            start = 0
            labels = rows.values(label) if label else []
            for results in self._journal.in_order(rows.first, len(rows), self._schema):
                self._count(results, rows.first + start)
                self._sample(results, rows.first + start)
                if label and CLASS in results.column_names:
                    self._score.add(labels[start : start + results.num_rows], results[CLASS].to_pylist())
                table = rows.table.slice(start, results.num_rows)
                for name, shown in self._names.items():
                    table = table.append_column(shown, results[name])
                start += results.num_rows
                yield table

    def metrics(self) -> dict[str, float]:
        """Of the whole output, resumed rows included."""
        counts: dict[str, float] = {"rows": self._data.rows, "rows_failed": self._failed}
        counts |= {name: self._sums[column] for column, name in SUMS.items() if column in self._schema.names}
        return counts | (self._score.metrics() if self._data.label_column else {})

    def _count(self, results: pa.Table, first: int) -> None:
        for column in SUMS.keys() & results.column_names:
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

    def _free_names(self, made: list[str]) -> dict[str, str]:
        """An input column keeps its name. Many tools ignore case, so a clash does too."""
        taken, names = {*map(plain_name, self._data.schema.names)}, {}
        for name in made:
            free = wanted = name.removeprefix(":")
            while plain_name(free) in taken:
                free += "_output"
            if free != wanted:
                log.warning("There is already a column '%s', so the result is in '%s'.", wanted, free)
            names[name] = free
            taken.add(plain_name(free))
        return names


def _values(cell: pa.Scalar) -> Iterator[Any]:
    """Lazily, since one cell may hold millions."""
    if cell.is_valid and isinstance(cell, pa.ListScalar):
        inner = cell.values[:SAMPLED_VALUES]
        for part in map(_values, inner) if pa.types.is_nested(inner.type) else [flattened(inner.to_pylist())]:
            yield from part
    else:
        yield from flattened(cell.as_py())
