"""Between the cells that MLflow hands over or sends back, and Arrow's columns."""

import base64
import binascii
import math
import re
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.arrays import is_list

#: No image or clip is wholly this.
BASE64 = re.compile(rb"[A-Za-z0-9+/\r\n]+=*\s*")


def cells_of(column: pd.Series, holds_files: bool) -> list[Any]:
    """The column's values, with None for every kind of gap."""
    cells = [
        None if cell is pd.NA or (isinstance(cell, float) and math.isnan(cell)) else cell for cell in column.tolist()
    ]
    return list(map(_decoded, cells)) if holds_files else cells


def _decoded(cell: Any) -> Any:
    """MLflow decodes base64 in `dataframe_split` and `dataframe_records`, but not in `inputs`, `instances` or CSV."""
    content = cell.encode(errors="replace") if isinstance(cell, str) else cell
    if isinstance(content, bytes) and BASE64.fullmatch(content):
        with suppress(binascii.Error):
            return base64.b64decode(content)
    return cell


def json_cells(column: pa.ChunkedArray) -> list[Any]:
    """`as_json` of each cell, with no walk through an embedding's numbers where all are finite."""
    cells: list[Any] = column.to_pylist()
    is_vectors = is_list(column.type) and pa.types.is_floating(column.type.value_type)
    is_plain = is_vectors and pc.all(pc.is_finite(pc.list_flatten(column))).as_py()
    return cells if is_plain else list(map(as_json, cells))


def as_json(value: Any) -> Any:
    """The value with base64 for bytes, and with null for NaN and infinity, as in a job's .jsonl."""
    if isinstance(value, list):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {key: as_json(child) for key, child in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
