"""Stream tables into one output file."""

import csv
import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.ahead import one_ahead
from pipeline.data.arrays import is_list, is_text, to_numpy
from pipeline.data.rows import Rows
from pipeline.data.spreadsheets import as_text_cell
from pipeline.data.subtitles import SUBTITLE_SUFFIXES, subtitles
from pipeline.errors import RequestError


@dataclass(frozen=True)
class Output:
    #: Makes the rows afresh each time it is called.
    tables: Callable[[], Iterator[pa.Table]]
    rows: int
    #: The columns that the model made.
    results: list[str]
    escape_formulas: bool


def writer_for(path: Path) -> Callable[[Path, Output], None]:
    writers: dict[str, Callable[[Path, Output], None]]
    writers = {".parquet": _parquet, ".jsonl": _json_lines, ".csv": _csv, ".npy": _npy}
    writers |= {suffix: partial(_subtitles, suffix) for suffix in SUBTITLE_SUFFIXES}
    if path.suffix.lower() not in writers:
        raise RequestError(
            f"job.output is {path.name}. End its name with one of: {', '.join(writers)}, or with / for a folder."
        )
    return writers[path.suffix.lower()]


def _parquet(path: Path, output: Output) -> None:
    from pyarrow.parquet import ParquetWriter

    with closing(one_ahead(output.tables())) as tables:
        first = next(tables)
        # Looking for repeats among floats costs more than writing them.
        repeating = [field.name for field in first.schema if is_text(field.type)]
        with path.open("wb") as file, ParquetWriter(file, first.schema, use_dictionary=repeating) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _json_lines(path: Path, output: Output) -> None:
    with path.open("w", encoding="utf-8") as file:
        for table in output.tables():
            names = table.column_names
            file.writelines(_json(dict(zip(names, row, strict=True))) + "\n" for row in _python_rows(table))


def _csv(path: Path, output: Output) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, list | dict):
            return _json(value)
        return as_text_cell(value) if output.escape_formulas else value

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, table in enumerate(output.tables()):
            if number == 0:
                writer.writerow(map(cell, table.column_names))
            writer.writerows(map(cell, row) for row in _python_rows(table))


def _subtitles(suffix: str, path: Path, output: Output) -> None:
    # It is segments_output if the input has such a column.
    (column,) = (name for name in output.results if name.startswith("segments"))
    (segments,) = (cell for table in output.tables() for cell in table[column].to_pylist())
    path.write_text(subtitles(segments, suffix), encoding="utf-8")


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


def _npy(path: Path, output: Output) -> None:
    """One result is a plain array; several are the fields of a structured one."""
    dtype = npy_dtype(table.select(output.results) for table in output.tables())
    plain = dtype[0] if len(output.results) == 1 else dtype
    header = {"descr": np.lib.format.dtype_to_descr(plain.base), "fortran_order": False}
    with path.open("wb") as file:
        np.lib.format.write_array_header_2_0(file, {**header, "shape": (output.rows, *plain.shape)})
        for table in output.tables():
            block = np.zeros(table.num_rows, dtype)
            for name in output.results:
                if dtype[name].base.kind == "f":
                    block[name] = np.nan
                if (valid := table[name].is_valid().to_numpy()).any():
                    block[name][valid] = to_numpy(table[name].drop_null())
            file.write(block.tobytes())


def npy_dtype(tables: Iterable[pa.Table]) -> np.dtype[Any]:
    fields: dict[str, tuple[Any, tuple[int, ...]]] = {}
    names: list[str] = []
    for table in tables:
        for name in (names := table.column_names):
            if not len(column := table[name].drop_null()):
                # A column of text, such as `language`, may be null in every row.
                if is_text(column.type):
                    fields.setdefault(name, (np.dtype("U1"), ()))
                continue
            is_plain = not pa.types.is_nested(column.type) or (
                is_list(column.type) and "struct<" not in str(column.type)
            )
            array = to_numpy(column) if is_plain else None
            if array is None or array.shape[1:] != fields.get(name, (None, array.shape[1:]))[1]:
                raise RequestError(
                    f"The values of '{name}' differ in shape or are maps, which .npy cannot hold. "
                    "End job.output with .parquet, or choose other task.outputs."
                )
            dtype = array.astype(str).dtype if array.dtype.kind == "O" else array.dtype
            fields[name] = np.promote_types(dtype, fields.get(name, (dtype,))[0]), array.shape[1:]
    # A step that took no row has no shape to show.
    return np.dtype([(name, *fields.get(name, (np.float32, ()))) for name in names])
