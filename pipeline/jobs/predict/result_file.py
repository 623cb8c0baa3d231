"""A finished job's results in the input's order, with what a later job needs to use them: an Arrow stream."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import copied, fixed_width

#: A row's position in the input, its key, and its `Origin`. A row that failed has the empty key.
NUMBER, KEY, ORIGIN = ":number", ":key", ":origin"
#: Starts the name of a column that was made from all rows, such as a rank. It may stand in for a saved one.
FINAL = ":final:"


def numbers_of(table: pa.Table) -> NDArray[np.int64]:
    return fixed_width(table[NUMBER], np.int64)


def key_column(keys: NDArray[np.bytes_]) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(keys.itemsize), len(keys), [None, pa.py_buffer(keys.tobytes())])


def as_saved(table: pa.Table) -> pa.Table:
    """The columns that a journal holds."""
    names = table.column_names
    return table.select([name for name in names if name not in (NUMBER, KEY, ORIGIN) and not name.startswith(FINAL)])


def as_final(table: pa.Table) -> pa.Table:
    """The table with each final column under its own name."""
    return pa.table({name.removeprefix(FINAL): table[name] for name in table.column_names})


@contextmanager
def writing(path: Path, emptied: Collection[str] = ()) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows. Of the columns in `emptied`, only the name and the type are kept."""
    with ExitStack() as stack:
        writer = None

        def append(table: pa.Table) -> None:
            nonlocal writer
            for name in emptied:
                blank = pa.nulls(len(table), table[name].type)
                table = table.set_column(table.column_names.index(name), name, blank)
            writer = writer or stack.enter_context(pa.ipc.new_stream(file, table.schema))
            writer.write_table(table)

        file = stack.enter_context(path.open("wb"))
        yield append


def schema_of(path: Path) -> pa.Schema:
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_stream(file).schema


def tables_of(path: Path, columns: Collection[str] | None = None) -> Iterator[pa.Table]:
    """With `columns`, the others are not kept in memory."""
    with pa.OSFile(str(path)) as file:
        for batch in filter(len, pa.ipc.open_stream(file)):
            # All columns of a batch lie in one buffer.
            is_part = columns is not None and len(columns) < batch.num_columns
            table = pa.Table.from_batches([batch])
            yield copied(table.select(list(columns or ()))) if is_part else table


class Cursor:
    """Reads a file beside the input, which has more rows."""

    def __init__(self, path: Path, columns: Collection[str] | None = None) -> None:
        self._tables, blank = tables_of(path, columns), no_rows(schema_of(path))
        self._held = blank if columns is None or len(columns) == blank.num_columns else blank.select(list(columns))

    def until(self, end: int) -> pa.Table:
        """The next rows, as far as their numbers are below `end`."""
        parts = [self._held]
        while not (len(parts[-1]) and numbers_of(parts[-1])[-1] + 1 >= end):
            if (table := next(self._tables, None)) is None:
                break
            parts.append(table)
        count = int(numbers_of(parts[-1]).searchsorted(end))
        self._held = parts[-1].slice(count)
        return pa.concat_tables([*parts[:-1], parts[-1].slice(0, count)])


def no_rows(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
