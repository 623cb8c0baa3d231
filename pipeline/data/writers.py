"""Stream tables into one output file. Making the rows, encoding them and storing the bytes go on at the same time."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.ahead import map_on_threads, one_ahead
from pipeline.data.arrays import is_list, is_text, to_numpy
from pipeline.data.subtitles import SUBTITLE_SUFFIXES, subtitles
from pipeline.data.text_lines import csv_header, csv_lines, json_lines
from pipeline.devices.cpu import usable_cores
from pipeline.errors import RequestError

#: How much of a table one thread turns into text at a time, and all together. That takes some 20 times the memory.
PIECE_BYTES, PIECES_BYTES = 256 << 10, 8 << 20
#: The disk is made to keep up, or it would do all its work after the last row.
SYNC_EVERY_BYTES = 32 << 20

#: A file's content, a few buffers at a time.
Content = Iterator[list[bytes]]


@dataclass(frozen=True)
class Output:
    #: Makes the rows afresh each time it is called.
    tables: Callable[[], Iterator[pa.Table]]
    rows: int
    #: The columns that the model made.
    results: list[str]
    escape_formulas: bool
    #: Entered, on any thread, for each step of encoding or storing.
    timed: Callable[[], AbstractContextManager[object]] = nullcontext
    #: The most that make text. None is one for each core.
    threads: int | None = None


def writer_for(path: Path) -> Callable[[Path, Output], str]:
    """The writer returns the file's sha256."""
    encoders: dict[str, Callable[[Output], Content]]
    encoders = {".parquet": _parquet, ".jsonl": _json_lines, ".csv": _csv, ".npy": _npy}
    encoders |= {suffix: partial(_subtitles, suffix) for suffix in SUBTITLE_SUFFIXES}
    if path.suffix.lower() not in encoders:
        raise RequestError(
            f"job.output is {path.name}. End its name with one of: {', '.join(encoders)}, or with / for a folder."
        )
    return partial(_store, encoders[path.suffix.lower()])


def _store(encode: Callable[[Output], Content], path: Path, output: Output) -> str:
    digest, synced = hashlib.sha256(), 0
    with path.open("wb") as file, closing(one_ahead(encode(output))) as encoded:
        for buffers in encoded:
            with output.timed():
                for buffer in buffers:
                    digest.update(buffer)
                    file.write(buffer)
                if file.tell() - synced >= SYNC_EVERY_BYTES:
                    os.fsync(file.fileno())
                    synced = file.tell()
    return digest.hexdigest()


class _Buffers(io.RawIOBase):
    """A file that keeps what is written to it until that is taken."""

    def __init__(self) -> None:
        self._held: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, buffer: Any) -> int:
        self._held.append(buffer)
        return len(buffer)

    def take(self) -> list[bytes]:
        held, self._held = self._held, []
        return held


def _parquet(output: Output) -> Content:
    """Arrow can encode a file on only one thread."""
    from pyarrow.parquet import ParquetWriter

    with closing(one_ahead(output.tables())) as tables:
        schema, sink = (table := next(tables)).schema, _Buffers()
        # Looking for repeats among floats costs more than writing them.
        repeating = [field.name for field in schema if is_text(field.type)]
        with ParquetWriter(sink, schema, use_dictionary=repeating) as writer:
            while table is not None:
                with output.timed():
                    writer.write_table(table)
                yield sink.take()
                table = next(tables, None)
        yield sink.take()


def _json_lines(output: Output) -> Content:
    yield from _as_text(json_lines, next(tables := output.tables()), tables, output)


def _csv(output: Output) -> Content:
    first = next(tables := output.tables())
    yield [csv_header(first.column_names, output.escape_formulas)]
    yield from _as_text(partial(csv_lines, escape_formulas=output.escape_formulas), first, tables, output)


def _as_text(
    lines_of: Callable[[pa.Table], bytes], first: pa.Table, rest: Iterator[pa.Table], output: Output
) -> Content:
    # Each column of a piece has a fixed cost.
    piece_bytes = PIECE_BYTES * max(1, first.num_columns // 8)

    def pieces() -> Iterator[pa.Table]:
        for table in chain([first], rest):
            step = max(1, piece_bytes // _row_bytes(table))
            yield from (table.slice(start, step) for start in range(0, len(table), step))

    def encode(piece: pa.Table) -> list[bytes]:
        with output.timed():
            return [lines_of(piece)]

    threads = min(output.threads or usable_cores(), PIECES_BYTES // max(piece_bytes, _row_bytes(first))) or 1
    return map_on_threads(encode, pieces(), threads, 2 * threads)


def _row_bytes(table: pa.Table) -> int:
    return int(table.get_total_buffer_size() // (len(table) or 1)) or 1


def _subtitles(suffix: str, output: Output) -> Content:
    # It is segments_output if the input has such a column.
    (column,) = (name for name in output.results if name.startswith("segments"))
    (segments,) = (cell for table in output.tables() for cell in table[column].to_pylist())
    yield [subtitles(segments, suffix).encode()]


def _npy(output: Output) -> Content:
    """One result is a plain array; several are the fields of a structured one."""

    def results() -> Iterator[pa.Table]:
        return (table.select(output.results) for table in output.tables())

    first = next(rest := results())
    dtype, tables = npy_dtype([first]), chain([first], rest)
    # The header comes first. The longest text, and the shape of a column that is null so far, take a pass to find.
    if any(dtype[name].base.kind not in "biuf" or first[name].null_count == len(first) for name in output.results):
        dtype, tables = npy_dtype(tables), chain(results())
    plain, header = dtype[0] if len(output.results) == 1 else dtype, io.BytesIO()
    described = {"descr": np.lib.format.dtype_to_descr(plain.base), "fortran_order": False}
    np.lib.format.write_array_header_2_0(header, {**described, "shape": (output.rows, *plain.shape)})
    yield [header.getvalue()]
    for table in tables:
        with output.timed():
            block = np.zeros(table.num_rows, dtype)
            for name in output.results:
                if dtype[name].base.kind == "f":
                    block[name] = np.nan
                if (valid := table[name].is_valid().to_numpy()).any():
                    block[name][valid] = _as_array(name, table[name].drop_null(), dtype[name].shape)
        yield [block.tobytes()]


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
            array = _as_array(name, column, fields[name][1] if name in fields else None)
            dtype = array.astype(str).dtype if array.dtype.kind == "O" else array.dtype
            fields[name] = np.promote_types(dtype, fields.get(name, (dtype,))[0]), array.shape[1:]
    # A step that took no row has no shape to show.
    return np.dtype([(name, *fields.get(name, (np.float32, ()))) for name in names])


def _as_array(name: str, column: pa.ChunkedArray, row_shape: tuple[int, ...] | None) -> NDArray[Any]:
    is_plain = not pa.types.is_nested(column.type) or (is_list(column.type) and "struct<" not in str(column.type))
    array = to_numpy(column) if is_plain else None
    if array is None or row_shape not in (None, array.shape[1:]):
        raise RequestError(
            f"The values of '{name}' differ in shape or are maps, which .npy cannot hold. "
            "End job.output with .parquet, or choose other task.outputs."
        )
    return array
