"""What one step reads: the input and the earlier steps' columns, in the rows that it takes."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa

from pipeline.cache.store import key_of
from pipeline.config.schema import DataConfig
from pipeline.config.steps import Step
from pipeline.data.arrays import as_mask, text_column
from pipeline.data.dataset import Dataset
from pipeline.data.formats import MEDIA
from pipeline.data.listing import Wants
from pipeline.data.rows import Rows, named_columns
from pipeline.data.where import describe, picks
from pipeline.errors import RequestError
from pipeline.jobs.chain.finished import FinishedStep
from pipeline.predictor.batches import ERROR

log = logging.getLogger(__name__)


class StepData(Dataset):
    """It leaves out the rows that failed earlier, that `where` does not pick, or that a step it reads did not take."""

    def __init__(self, source: Dataset, step: Step, earlier: Sequence[FinishedStep]) -> None:
        vars(self).update({name: value for name, value in vars(source).items() if name != "label_names"})
        self._source, self._earlier, self.config = source, earlier, DataConfig(**step.config["data"])
        fields = {
            name: each.schema.field(own).with_name(name) for each in earlier for name, own in each.columns.items()
        }
        self.schema = pa.schema([*source.schema, *fields.values()])
        self._read = {*map(self.column, [*step.columns, *named_columns(self.config)])}
        self._where = {self.column(name): values for name, values in step.where.items()}
        # Like the columns from folders' names, they are in no file, and a task takes them only when told to.
        added = [name for name in fields if name in self._read]
        self.partition_columns = [*source.partition_columns, *added]
        self.schema = pa.schema([*source.schema, *(fields[name] for name in added)])
        if source.media and {*map(self.column, step.columns)} - {MEDIA[source.media]}:
            self.media = None
        if earlier or self._where:
            self._survey(added)

    def require(self, wants: Wants) -> None:
        if self.media and self._earlier and wants not in (None, self.media):
            columns = ", ".join(name for each in self._earlier for name in each.columns)
            raise RequestError(f"The input holds only {self.media}. Set data.column to one of: {columns}.")
        super().require(wants)

    def identity(self) -> list[object]:
        return [self.sha256, asdict(replace(self.config, path=None)), *self._source.identity()]

    def windows(self) -> Iterator[Rows]:
        for rows in self._picked():
            for step in self._earlier:
                rows.table = _with_files_found(rows.table, step)
            yield rows

    def _picked(self) -> Iterator[Rows]:
        needed = self._read | self._where.keys()
        wanted = [{name: own for name, own in each.columns.items() if name in needed} for each in self._earlier]
        cursors = [each.cursor([*names.values()]) for each, names in zip(self._earlier, wanted, strict=True)]
        first = 0
        for rows in self._source.windows():
            is_taken = np.ones(len(rows), np.bool_)
            for cursor, names in zip(cursors, wanted, strict=True):
                results, was_taken = cursor.beside(rows.first, len(rows))
                is_taken &= as_mask(results[ERROR].is_null())
                if self._read & names.keys():
                    is_taken &= was_taken
                for name, own in names.items():
                    rows.table = rows.table.append_column(name, results[own])
            is_picked = picks(rows, self._where)
            # The cells of a row that could not be read say nothing, so it is reported whatever `where` asks.
            is_picked[list(rows.problems)] = True
            if len(positions := np.flatnonzero(is_taken & is_picked)):
                yield replace(rows, table=rows.table.select(self.schema.names)).take(positions, first)
                first += len(positions)

    def _survey(self, added: list[str]) -> None:
        """Count the rows, and digest what the input's own digest does not cover."""
        digest, self.rows = hashlib.sha256(), 0
        for rows in self._picked():
            self.rows += len(rows)
            digest.update(rows.numbers.tobytes())
            for name in added:
                # A copy of its own has no trace of the tables that it was cut from.
                column = pa.concat_arrays(rows.table[name].chunks)
                digest.update(pa.record_batch([column], [name]).serialize())
        self.sha256 = key_of(self._source.sha256, digest.hexdigest())
        if self._where and not self.rows:
            log.warning("No row is left where %s, so the step's columns are empty.", describe(self._where))


def _with_files_found(table: pa.Table, step: FinishedStep) -> pa.Table:
    """The output will name a step's files by where they end up, and until then they are in its journal."""
    if (journal := step.journal) is None or (name := f"{step.name}_{journal.column}") not in table.column_names:
        return table
    paths = [str(journal.file_for(path) or path) for path in table[name].to_pylist()]
    return table.set_column(table.column_names.index(name), name, text_column(paths))
