"""Between NumPy arrays and Arrow columns, whose rows are nested lists."""

import functools
import math
from array import array as packed
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray


def to_arrow(array: NDArray[Any]) -> pa.Array:
    """The array as a column. It is built from buffers, since `pa.array` would import pandas, which is slow."""
    flat, kind = array.ravel(), array.dtype.kind
    if kind in "OUS":
        column = text_column([str(value) for value in (flat.astype(str) if kind == "S" else flat).tolist()])
    elif kind == "b":
        column = pa.Array.from_buffers(
            pa.bool_(), len(flat), [None, pa.py_buffer(np.packbits(flat, bitorder="little"))]
        )
    else:
        dtype, arrow_type = _stored_as(flat.dtype)
        column = pa.Array.from_buffers(arrow_type, len(flat), [None, pa.py_buffer(flat.astype(dtype, copy=False))])
    for axis in range(array.ndim - 1, 0, -1):
        column = pa.ListArray.from_arrays(_offsets(math.prod(array.shape[:axis]), array.shape[axis]), column)
    return column


def text_column(texts: Sequence[str]) -> pa.Array:
    return bytes_column([text.encode() for text in texts]).view(pa.string())


def with_nulls(column: pa.Array, is_valid: NDArray[np.bool_]) -> pa.Array:
    """A flat column that was just made, with null wherever `is_valid` is false."""
    return pa.Array.from_buffers(column.type, len(column), [to_arrow(is_valid).buffers()[1], *column.buffers()[1:]])


def optional_texts(texts: Sequence[str | None]) -> pa.Array:
    return with_nulls(text_column([text or "" for text in texts]), np.array([text is not None for text in texts], bool))


def bytes_column(cells: Sequence[bytes]) -> pa.Array:
    offsets = pa.py_buffer(packed("i", accumulate(map(len, cells), initial=0)))
    return pa.Array.from_buffers(pa.binary(), len(cells), [None, offsets, pa.py_buffer(b"".join(cells))])


def records_column(counts: Sequence[int], fields: Mapping[str, NDArray[Any]]) -> pa.Array:
    """A list of structs for each row. `fields` hold the structs of all rows, and `counts` how many each row has."""
    records = pa.StructArray.from_arrays([to_arrow(values) for values in fields.values()], list(fields))
    return pa.ListArray.from_arrays(to_arrow(np.cumsum([0, *counts], dtype=np.int32)), records)


def nullable_integers(values: Sequence[int | None]) -> pa.Array:
    numbers = to_arrow(np.array([value or 0 for value in values], np.int64))
    return with_nulls(numbers, np.array([value is not None for value in values], bool))


def to_numpy(column: pa.Array | pa.ChunkedArray) -> NDArray[Any] | None:
    """The column as one array; None if the rows differ in shape, or a value is missing."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    shape = [len(column)]
    while is_list(column.type) and not column.null_count:
        lengths = np.unique(column.value_lengths().to_numpy(zero_copy_only=False))
        if len(lengths) > 1:
            return None
        shape.append(int(lengths[0]) if len(lengths) else 0)
        column = column.flatten()
    return None if column.null_count else np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)


def fixed_width(column: pa.Array | pa.ChunkedArray, dtype: DTypeLike) -> NDArray[Any]:
    """A column of numbers or keys with no nulls. Arrow's own `to_numpy` would import pandas."""
    size, chunks = np.dtype(dtype).itemsize, column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    parts = (np.frombuffer(part.buffers()[1], dtype, len(part), part.offset * size) for part in chunks if len(part))
    return np.concatenate([np.empty(0, dtype), *parts])


def as_mask(column: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """A column of booleans with no nulls."""
    return fixed_width(column.cast(pa.uint8()), np.bool_)


def taken(table: pa.Table, positions: NDArray[Any]) -> pa.Table:
    """The rows at these positions. One run of them is cut out with no copy, and so are types that `take` lacks."""
    starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
    if len(starts) > 1:
        with suppress(pa.ArrowNotImplementedError):
            return table.take(to_arrow(positions))
    runs = zip(positions[starts].tolist(), np.diff(starts, append=len(positions)).tolist(), strict=True)
    return pa.concat_tables([table.slice(*run) for run in runs] or [table.slice(0, 0)])


def copied(table: pa.Table) -> pa.Table:
    """The table in buffers of its own. A slice would keep the whole in memory, and take it along when pickled."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.ipc.open_stream(sink.getvalue()).read_all()


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


@functools.cache
def _stored_as(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], pa.DataType]:
    # Parquet readers seldom take half floats.
    dtype = np.dtype(np.float32) if "float16" in dtype.name else dtype.newbyteorder("=")
    return dtype, pa.from_numpy_dtype(dtype)


@functools.lru_cache(16)
def _offsets(lists: int, length: int) -> pa.Array:
    return to_arrow(np.arange(lists + 1, dtype=np.int32) * np.int32(length))
