"""Between NumPy arrays and Arrow columns, whose rows are nested lists."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def to_arrow(array: NDArray[Any]) -> pa.Array:
    """Built from buffers: `pa.array` would import pandas, which takes longer than a small job."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    if flat.dtype.kind in "OUS":
        column = text_column([str(value) for value in (flat.astype(str) if flat.dtype.kind == "S" else flat).tolist()])
    elif flat.dtype.kind == "b":
        column = _from_buffer(flat.view(np.uint8)).cast(pa.bool_())
    else:
        # Parquet readers seldom take half floats.
        column = _from_buffer(flat.astype(np.float32) if "float16" in flat.dtype.name else flat)
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * np.int32(array.shape[axis])
        column = pa.ListArray.from_arrays(_from_buffer(offsets), column)
    return column


def text_column(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(encoded), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    )


def to_numpy(column: pa.Array | pa.ChunkedArray) -> NDArray[Any] | None:
    """None if the rows differ in shape, or a value is missing."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    shape = [len(column)]
    while is_list(column.type) and not column.null_count:
        lengths = np.unique(column.value_lengths().to_numpy(zero_copy_only=False))
        if len(lengths) > 1:
            return None
        shape.append(int(lengths[0]) if len(lengths) else 0)
        column = column.flatten()
    return None if column.null_count else np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def _from_buffer(flat: NDArray[Any]) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])
