"""What a row is known by: a digest of what the task reads of it. Rows with equal keys get equal results."""

import marshal
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.bundled import is_bundled
from pipeline.cache.digest import file_digest
from pipeline.data.arrays import is_list, to_numpy
from pipeline.data.dataset import Dataset
from pipeline.data.formats import MEDIA
from pipeline.data.rows import Rows
from pipeline.devices.cpu import usable_cores
from pipeline.tasks.base import Task

#: What stands for a file's content.
OfFile = Callable[[Path], Any]

KEY_BYTES = 16
FILES_PER_THREAD = 16
PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
#: It spells out each value's type and length. Later ones also record which equal values are one object.
MARSHAL_VERSION = 2


def row_keys(task: Task, data: Dataset, rows: Rows, of_file: OfFile = file_digest) -> NDArray[np.bytes_]:
    """Each row's key, from a prepared task. A row that cannot be read has the empty key, which must match nothing."""
    rows = replace(rows, problems=dict(rows.problems))
    content = task.row_content(rows) if says_what_it_reads(task) else None
    parts = [_as_plain(part, rows, of_file) for part in content or _everything(task, data, rows)]
    if task.is_seeded_by_row:
        parts.append(rows.numbers.tolist())
    dumps, cells = marshal.dumps, zip(*parts, strict=True)
    digests = [blake2b(dumps(row, MARSHAL_VERSION), digest_size=KEY_BYTES).digest() for row in cells]
    keys = np.frombuffer(bytearray().join(digests), f"S{KEY_BYTES}")
    keys[list(rows.problems)] = b""
    return keys


def equal_rows_agree(task: Task) -> bool:
    """Whether the rows of one job that have equal keys may be computed once."""
    return says_what_it_reads(task) and task.is_repeatable and not task.is_seeded_by_row


def cells_of(rows: Rows, name: str) -> list[Any]:
    """A column's values, with each list of numbers as an array, which is far quicker to make and to digest."""
    column = rows.table[name]
    kind = column.type
    while is_list(kind):
        kind = kind.value_type
    if not (is_list(column.type) and (pa.types.is_integer(kind) or pa.types.is_floating(kind))):
        return rows.values(name)
    if (whole := to_numpy(column)) is not None:
        return list(whole)
    singles = (column.slice(position, 1) for position in range(len(rows)))
    return [one.to_pylist()[0] if (array := to_numpy(one)) is None else array[0] for one in singles]


def says_what_it_reads(task: Task) -> bool:
    """A user's subclass may read more than its base does, so it inherits no `row_content`."""
    kind = type(task)
    is_own = is_bundled(kind) or "row_content" in vars(kind)
    return is_own and kind.row_content is not Task.row_content


def _everything(task: Task, data: Dataset, rows: Rows) -> list[Sequence[Any]]:
    parts: list[Sequence[Any]] = [[str(rows.table.schema.names + rows.table.schema.types)] * len(rows)]
    try:
        parts += [cells_of(rows, name) for name in rows.table.column_names]
    except (ValueError, OverflowError):
        # Such as a date past the year 9999, in a column that the task may never read.
        rows.problems.update(dict.fromkeys(range(len(rows)), "a column has no Python values"))
    if files := task.files_of(rows):
        parts.append([None if str(file) == os.devnull else Path(file) for file in files])
    elif data.media:
        parts.append([rows.folder / name for name in rows.values(MEDIA[data.media])])
    return parts


def _as_plain(part: Sequence[Any], rows: Rows, of_file: OfFile) -> Sequence[Any]:
    if PLAIN.issuperset(map(type, part)):
        return part
    cells: list[Any] = [None] * len(part)

    def fill(positions: range) -> None:
        for position in positions:
            try:
                cells[position] = _plain(part[position], of_file)
            except (OSError, ValueError, RecursionError):
                rows.problems.setdefault(position, "it cannot be read")

    # Reading and digesting a file leave Python's lock free, and no row can start until all are done.
    if (threads := min(usable_cores(), len(part) // FILES_PER_THREAD)) > 1 and isinstance(part[0], Path):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, (range(first, len(part), threads) for first in range(threads))))
    else:
        fill(range(len(part)))
    return cells


def _plain(cell: Any, of_file: OfFile) -> Any:
    """The cell in types that `marshal` tells apart. A tuple's first item says what it stands for."""
    if type(cell) in PLAIN:
        return cell
    if isinstance(cell, Path):
        # Reading a pipe or a device might never end.
        if not cell.is_file():
            raise FileNotFoundError(cell)
        return "file", of_file(cell)
    if isinstance(cell, np.ndarray | np.generic):
        values = _plain(cell.tolist(), of_file) if cell.dtype.hasobject else cell.tobytes()
        return "array", cell.dtype.str, cell.shape, values
    if isinstance(cell, dict):
        return "dict", _plain(list(cell.items()), of_file)
    return [_plain(each, of_file) for each in cell] if isinstance(cell, list | tuple) else ("repr", repr(cell))
