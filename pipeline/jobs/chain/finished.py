"""A step that has finished, as the later ones and the output see it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import taken
from pipeline.files import read_json
from pipeline.jobs.chain.folder import ChainFolder
from pipeline.jobs.predict.result_file import FINAL, NUMBER, ORIGIN, Cursor, as_final, no_rows, numbers_of, schema_of
from pipeline.jobs.predict.row_files import FileJournal
from pipeline.predictor.batches import ERROR


@dataclass(frozen=True)
class FinishedStep:
    name: str
    folder: ChainFolder
    #: The chain's output.
    output: Path | str

    @cached_property
    def note(self) -> dict[str, Any]:
        """Its `settings` and `rows`, the columns that it `made`, those `as_saved`, and any column of `files`."""
        return dict(read_json(self.folder.note(self.name)))

    @property
    def file(self) -> Path:
        return self.folder.results(self.name)

    @property
    def columns(self) -> dict[str, str]:
        """Its own name for each column of the output."""
        return {f"{self.name}_{column}": column for column in self.note["made"]}

    @cached_property
    def schema(self) -> pa.Schema:
        return as_final(no_rows(schema_of(self.file))).schema

    @cached_property
    def journal(self) -> FileJournal | None:
        """The journal that holds its rows' files, if it makes any."""
        if not (files := self.note["files"]):
            return None
        home = self.folder.journal(self.name)
        return FileJournal(home, files["key"], self.output, files["column"], files["suffix"], f"{self.name}_")

    def cursor(self, columns: list[str]) -> "AlignedCursor":
        wanted = {*columns, NUMBER, ORIGIN, ERROR}
        stored = [name for name in schema_of(self.file).names if name.removeprefix(FINAL) in wanted]
        return AlignedCursor(Cursor(self.file, stored))


class AlignedCursor:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def beside(self, first: int, length: int) -> tuple[pa.Table, NDArray[np.bool_]]:
        """A row for each of these of the input, and whether the step took it. The others hold nulls."""
        table, was_taken = as_final(self._cursor.until(first + length)), np.zeros(length, np.bool_)
        was_taken[numbers_of(table) - first] = True
        if len(table) == length:
            return table, was_taken
        blank = pa.Table.from_arrays([pa.nulls(1, field.type) for field in table.schema], schema=table.schema)
        return taken(pa.concat_tables([blank, table]), np.cumsum(was_taken) * was_taken), was_taken
