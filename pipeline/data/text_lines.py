"""A table's rows as lines of JSON or CSV.

Lists of numbers, such as vectors, are most of a large output. Arrow spells them out, which leaves Python's lock free.
"""

import csv
import json
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.arrays import as_mask, fixed_width, text_column, to_arrow, with_nulls
from pipeline.data.rows import Rows
from pipeline.data.spreadsheets import as_text_cell

#: Between these sizes, Arrow and Python spell a fraction alike. Beyond, they go to an exponent at different points.
SPELT_ALIKE = 0.000101, 1e9


def json_lines(table: pa.Table) -> bytes:
    def members(part: pa.Table) -> list[str]:
        names = part.column_names
        return [_json(dict(zip(names, row, strict=True)))[1:-1] for row in _python_rows(part)]

    def member(name: str, lists: list[str | None]) -> list[str]:
        key = _json(name)
        return [f"{key}: {text or 'null'}" for text in lists]

    return "".join(f"{{{', '.join(row)}}}\n" for row in _in_pieces(table, members, member)).encode()


def csv_lines(table: pa.Table, escape_formulas: bool) -> bytes:
    def cells(part: pa.Table) -> list[str]:
        return _csv_cells(_python_rows(part), escape_formulas)

    def cell(_: str, lists: list[str | None]) -> list[str]:
        return [f'"{text}"' if text and "," in text else text or "" for text in lists]

    return _csv_text(map(",".join, _in_pieces(table, cells, cell)))


def csv_header(names: list[str], escape_formulas: bool) -> bytes:
    return _csv_text(_csv_cells([names], escape_formulas))


def _csv_text(lines: Iterable[str]) -> bytes:
    # A lone empty cell would pass for a blank line.
    return "".join((line or '""') + "\r\n" for line in lines).encode()


def _csv_cells(rows: Iterable[Iterable[Any]], escape_formulas: bool) -> list[str]:
    def cell(value: Any) -> Any:
        if isinstance(value, list | dict):
            return _json(value)
        return as_text_cell(value) if escape_formulas else value

    lines: list[str] = []
    # With one more cell, an empty one is never alone, and so is not quoted.
    csv.writer(SimpleNamespace(write=lines.append)).writerows([*map(cell, row), ""] for row in rows)
    return [line.removesuffix(",\r\n") for line in lines]


def _in_pieces(
    table: pa.Table, of_columns: Callable[[pa.Table], list[str]], of_lists: Callable[[str, list[str | None]], list[str]]
) -> Iterator[tuple[str, ...]]:
    """For each row, the text of each list of numbers, and of each run of other columns between those."""
    pieces = []
    for are_lists, fields in groupby(table.schema, lambda field: _holds_numbers(field.type)):
        names = [field.name for field in fields]
        if are_lists:
            pieces += [of_lists(name, _spelt(table[name].combine_chunks()).to_pylist()) for name in names]
        else:
            pieces.append(of_columns(table.select(names)))
    return zip(*pieces, strict=True)


def _holds_numbers(kind: pa.DataType) -> bool:
    if not pa.types.is_list(kind):
        return False
    inner = kind.value_type
    return inner in (pa.float32(), pa.float64()) or pa.types.is_integer(inner) or _holds_numbers(inner)


def _spelt(column: pa.Array) -> pa.Array:
    """Each number, or list of them, as Python's `json` writes it. A null stays one."""
    import pyarrow.compute as pc

    if not pa.types.is_list(column.type):
        return _spelt_floats(column) if pa.types.is_floating(column.type) else column.cast(pa.large_string())
    null, comma, opening, closing, nothing = _texts(["null", ", ", "[", "]", ""])
    offsets = fixed_width(column.offsets, np.int32).astype(np.int64)
    items = _spelt(column.values[offsets[0] : offsets[-1]])
    items = pc.coalesce(items, null) if items.null_count else items
    joined = pc.binary_join(pa.LargeListArray.from_arrays(to_arrow(offsets - offsets[0]), items), comma)
    lists = pc.binary_join_element_wise(opening, joined, closing, nothing)
    return with_nulls(lists, as_mask(column.is_valid())) if column.null_count else lists


def _spelt_floats(column: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    texts, values = column.cast(pa.large_string()), fixed_width(column, f"f{column.type.byte_width}")
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values)
        is_usual = (sizes > SPELT_ALIKE[0]) & (sizes < SPELT_ALIKE[1]) & (np.floor(sizes) != sizes)
    if is_usual.all():
        return texts
    # Each distinct one is spelt once, since a sparse vector is nearly all zeros.
    others = texts.filter(mask := to_arrow(~is_usual)).dictionary_encode()
    numbers = map(float, others.dictionary.to_pylist())
    respelt = _texts([repr(number) if math.isfinite(number) else "null" for number in numbers])
    return pc.replace_with_mask(texts, mask, respelt.take(others.indices))


def _texts(texts: list[str]) -> pa.Array:
    return text_column(texts).cast(pa.large_string())


def _python_rows(table: pa.Table) -> Iterable[tuple[Any, ...]]:
    # By way of text, so that float32's 0.1 is not written as 0.10000000149011612.
    for position, field in enumerate(table.schema):
        if (as_text := _with_floats_as(field.type, pa.string())) != field.type:
            column = table[position].cast(as_text).cast(_with_floats_as(field.type, pa.float64()))
            table = table.set_column(position, field.name, column)
    return zip(*map(Rows(table).values, table.column_names), strict=True)


def _with_floats_as(kind: pa.DataType, replacement: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_with_floats_as(kind.value_type, replacement))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_floats_as(field.type, replacement)) for field in kind])
    return replacement if kind == pa.float32() else kind


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        return _json(_finite(value))


def _finite(value: Any) -> Any:
    """The value with null for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
