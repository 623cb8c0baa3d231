"""MLflow's /invocations."""

import base64
import datetime
import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.engines.endpoint.client import Client, Request
from pipeline.engines.endpoint.replies import Reply

#: The name of the one column of a model whose output has no names.
UNNAMED = "predictions"


def request(client: Client, table: pa.Table) -> Request[pa.Table]:
    """Raw rows. The answer has a row for each, with the types that JSON gives."""
    rows = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
    return _request(client, {"dataframe_split": {"columns": table.column_names, "data": rows}}, len(rows))


def tensor_request(client: Client, arrays: Mapping[str, NDArray[Any]]) -> Request[pa.Table]:
    """Tensors whose first axis is the rows. A lone one goes without its name, which any signature takes."""
    named = {name: array.tolist() for name, array in arrays.items()}
    first = next(iter(named.values()))
    return _request(client, {"inputs": named if len(named) > 1 else first}, len(first))


def _request(client: Client, data: dict[str, Any], count: int) -> Request[pa.Table]:
    params = {"params": client.options.body} if client.options.body else {}
    return Request(json.dumps(data | params, default=_as_text).encode(), partial(_read, count))


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _read(count: int, reply: Reply) -> pa.Table:
    columns = _columns(reply.json()["predictions"])
    if not columns or not all(isinstance(values, list) for values in columns.values()):
        raise ValueError("its predictions are neither rows nor columns")
    for values in columns.values():
        if len(values) != count:
            raise ValueError(f"it has {len(values)} predictions for {count} rows")
    table = pa.table(columns)
    if not all(_is_finite(column.combine_chunks()) for column in table.columns):
        raise ValueError("it holds NaN or an infinity")
    return table


def _columns(predictions: Any) -> dict[str, Any]:
    """A data frame comes as records, named tensors as a mapping, and one tensor or a list as itself."""
    if isinstance(predictions, dict):
        return predictions
    if not isinstance(predictions, list) or not predictions or not all(isinstance(row, dict) for row in predictions):
        return {UNNAMED: predictions}
    names = dict.fromkeys(name for row in predictions for name in row)
    return {name: [_cell(row.get(name)) for row in predictions] for name in names}


def _cell(value: Any) -> Any:
    """pandas writes a missing value as NaN, in a column of any type."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _is_finite(array: pa.Array) -> bool:
    if pa.types.is_list(array.type):
        return _is_finite(array.flatten())
    if pa.types.is_struct(array.type):
        return all(map(_is_finite, array.flatten()))
    return not pa.types.is_floating(array.type) or bool(pc.all(pc.is_finite(array), min_count=0).as_py())
