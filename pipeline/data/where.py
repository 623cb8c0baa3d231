"""`where`: pick rows by the values in their columns."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.data.rows import AS_JSON, Rows
from pipeline.errors import RequestError

#: What YAML would have read as a boolean. Against a column of booleans it is one.
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def picks(rows: Rows, where: Mapping[str, Sequence[Any]]) -> NDArray[np.bool_]:
    """For each row, whether every column in `where` holds one of its values."""
    picked = np.ones(len(rows), dtype=np.bool_)
    for name, values in where.items():
        column = _as_text(rows, name) if rows.table.field(name).metadata == AS_JSON else rows.table[name]
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        picked &= _holds_any(column, name, values)
    return picked


def describe(where: Mapping[str, Sequence[Any]]) -> str:
    """The conditions in words, as in "mood is 'sad' or 'angry' and stars is 1"."""
    return " and ".join(f"{name} is {' or '.join(map(_shown, values))}" for name, values in where.items())


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}'"
    return "empty" if value is None else json.dumps(value)


def _holds_any(column: pa.ChunkedArray, name: str, values: Sequence[Any]) -> NDArray[np.bool_]:
    kind, given = column.type, [value for value in values if value is not None]
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        raise _not_single(name)
    if pa.types.is_null(kind):
        return np.full(len(column), None in values)
    tests = [pc.is_null(column, nan_is_null=True)] if None in values else []
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        tests += _text_tests(column.cast(pa.large_string()), values)
    elif given:
        wanted = pa.array([cell for value in given for cell in _as_cell(value, kind, name)], kind)
        if pa.types.is_floating(kind):
            # `is_in` has no half floats, and tells -0.0 from 0.0.
            column, wanted = (pc.add(each.cast(pa.float64()), 0.0) for each in (column, wanted))
        tests.append(pc.is_in(column, wanted))
    found = np.zeros(len(column), dtype=np.bool_)
    for test in tests:
        found |= test.fill_null(False).to_numpy()
    return found


def _text_tests(column: pa.ChunkedArray, values: Sequence[Any]) -> list[pa.ChunkedArray]:
    texts, patterns = [], []
    for value in values:
        if isinstance(value, bool):
            patterns.append(str(value))
        elif isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            # pandas writes 5 as 5.0 in a column with gaps.
            patterns.append(rf"{re.escape(str(int(value)))}(\.0+)?")
        else:
            texts.append("" if value is None else str(value))
    tests = [pc.is_in(column, pa.array(texts, column.type))]
    if patterns:
        tests.append(pc.match_substring_regex(column, f"^({'|'.join(patterns)})$", ignore_case=True))
    return tests


def _as_cell(value: Any, kind: pa.DataType, name: str) -> list[Any]:
    """The cell that the value stands for, or none if it is a number that the type has no room for."""
    text = str(value)
    with suppress(KeyError, InvalidOperation, pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if pa.types.is_boolean(kind):
            return [BOOLEANS[text.lower()]]
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
            return [pa.scalar(text).cast(kind).as_py()]
        number = Decimal(int(value) if isinstance(value, bool) else text)
        if pa.types.is_floating(kind):
            return [pa.scalar(float(number)).cast(kind).as_py()]
        with suppress(pa.ArrowInvalid):
            return [pa.scalar(str(number)).cast(pa.decimal256(76, 38)).cast(kind).as_py()]
        return []
    raise RequestError(f"where.{name} asks for {_shown(value)}, but the column holds {kind}. Give one of its values.")


def _as_text(rows: Rows, name: str) -> pa.ChunkedArray:
    """A column of mixed types, as a CSV file would hold it."""
    cells = rows.values(name)
    if any(isinstance(cell, list | dict) for cell in cells):
        raise _not_single(name)
    return pa.chunked_array([[None if cell is None else str(cell) for cell in cells]], pa.string())


def _not_single(name: str) -> RequestError:
    return RequestError(f"where.{name} names a column of lists or mappings. Name a column of single values.")
