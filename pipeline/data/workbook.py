"""One sheet of an Excel workbook."""

import datetime
import logging
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from pipeline.config.schema import DataConfig
from pipeline.data.dialect import SAMPLE_ROWS, find_sheet_header
from pipeline.data.rows import AS_JSON, Reader, Rows, in_windows, json_column, json_field
from pipeline.errors import RequestError, brief, suggest

log = logging.getLogger(__name__)

# The library holds a whole sheet in memory, with room for every cell up to the last one in use.
LARGEST_UNPACKED_BYTES = 512 << 20
MOST_CELLS = 20_000_000
CELL = re.compile(rb"""[<:]c\s(?:[^<>]{0,200}\s)?r=["']([A-Z]{1,3})(\d{1,10})["'](?:[^<>]{0,200}[^/<>])?>""")
# An error such as #N/A, or a formula that no spreadsheet has calculated. The library reads both as empty.
NO_VALUE = re.compile(
    rb"""<c\s[^<>]*\bt="e"|<c\s(?![^<>]*\bt="str")[^<>]*><f[^<>]*>[^<>]*</f>(?:<v ?/>|<v></v>)?</c>"""
)


class WorkbookReader(Reader):
    """A column of numbers stays numbers. Dates and times become ISO text."""

    has_types, is_read_whole = False, True

    def __init__(self, path: Path, config: DataConfig, wanted: Collection[str], usual: Collection[str]) -> None:
        self.path = path
        with self._open(is_first=True) as book:
            self._sheet = _choose_sheet(book, path, config.sheet)
            cells = _cells_of(book, self._sheet)
        sample = [list(map(_text, row)) for row in islice(cells, SAMPLE_ROWS + (config.header_line or 0))]
        self._header = find_sheet_header(path, sample, config, wanted, usual)
        self._count, kinds = 0, defaultdict[int, set[type]](set)
        for _, row in self._records():
            self._count += 1
            for position, value in enumerate(row):
                kinds[position].add(type(value))
        self.schema = pa.schema(_field(name, kinds[at] - {type(None)}) for at, name in enumerate(self._header.names))

    def count(self) -> int:
        return self._count

    def windows(self) -> Iterator[Rows]:
        width = len(self.schema)
        for window in in_windows(self._records(), lambda record: sum(len(_text(cell)) for cell in record[1])):
            problems = {
                position: f"row {number} of the sheet has a cell to the right of the header's last"
                for position, (number, row) in enumerate(window)
                if any(cell is not None for cell in row[width:])
            }
            columns = [_column([row[at] for _, row in window], field) for at, field in enumerate(self.schema)]
            yield Rows(pa.table(columns, schema=self.schema), problems)

    def _records(self) -> Iterator[tuple[int, list[Any]]]:
        """Each row under the header that is not blank, with its number in the sheet."""
        with self._open() as book:
            cells = _cells_of(book, self._sheet)
        for number, row in islice(enumerate(cells, start=1), self._header.skipped_lines, None):
            if any(_text(cell).strip() for cell in row):
                yield number, row

    @contextmanager
    def _open(self, is_first: bool = False) -> Iterator[Any]:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            if is_first:
                _inspect(self.path)
            with self.path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
                yield book
        except (CalamineError, zipfile.BadZipFile, zlib.error, OSError, EOFError) as error:
            raise RequestError(
                f"{self.path} is truncated, has a password, or is not an .xlsx workbook: {brief(error)}. Save it again."
            ) from error


def _choose_sheet(book: Any, path: Path, named: str | None) -> str:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names: list[str] = [sheet.name for sheet in sheets]
    if named is not None:
        if named not in names:
            raise RequestError(f"{path} has no sheet '{named}'. Check data.sheet. {suggest(named, names)}")
        return named
    shown: list[str] = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    filled = [name for name in shown if book.get_sheet_by_name(name).height] or shown[:1] if len(shown) > 1 else shown
    if len(filled) != 1:
        raise RequestError(f"Which sheet of {path} holds the rows? Set data.sheet to one of: {', '.join(names)}.")
    return filled[0]


def _cells_of(book: Any, name: str) -> Iterator[list[Any]]:
    """The rows from the sheet's first, less the empty columns at the left."""
    sheet = book.get_sheet_by_name(name)
    above = [[""] * sheet.width] * (sheet.start[0] if sheet.start else 0)
    return (list(map(_value, row)) for row in above + sheet.to_python())


def _value(cell: Any) -> Any:
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    # A workbook stores every number as a float.
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)
    return None if cell == "" else cell


def _text(value: Any) -> str:
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)


def _field(name: str, kinds: set[type]) -> pa.Field:
    if kinds == {bool}:
        return pa.field(name, pa.bool_())
    if kinds and kinds <= {int, float}:
        return pa.field(name, pa.float64() if float in kinds else pa.int64())
    # As text, a fraction's point could be taken for a mark that groups thousands.
    return json_field(name) if float in kinds else pa.field(name, pa.string())


def _column(values: list[Any], field: pa.Field) -> pa.Array:
    if field.metadata == AS_JSON:
        return json_column(values)
    return pa.array(list(map(_text, values)) if field.type == pa.string() else values, field.type)


def _inspect(path: Path) -> None:
    """Refuse a workbook that is too large to load, and warn of cells that have no value."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.lower().endswith(".xml")]
        if (size := sum(part.file_size for part in parts)) > LARGEST_UNPACKED_BYTES:
            raise RequestError(
                f"{path} unpacks to {size:,} bytes, and the limit is {LARGEST_UNPACKED_BYTES:,}. Save it as CSV."
            )
        for part in parts:
            with archive.open(part) as file:
                rows, columns, lacks_values = _scan(file)
            if lacks_values:
                log.warning(
                    "%s has cells with an error, such as #N/A, or a formula that was never calculated. They read as "
                    "empty.",
                    path.name,
                )
            if rows * columns > MOST_CELLS:
                raise RequestError(
                    f"A sheet of {path} spans {rows:,} rows and {columns:,} columns, and the limit is {MOST_CELLS:,} "
                    "cells. Delete what lies far outside the table, or save it as CSV."
                )


def _scan(file: IO[bytes]) -> tuple[int, int, bool]:
    """The last row and column in use, which a sheet often declares wrongly; and whether a cell lacks its value."""
    rows, letters, text, lacks_values = 0, {b""}, b"", False
    while more := file.read(1 << 20):
        if found := CELL.findall(text := text[-512:] + more):
            letters.update(column for column, _ in found)
            rows = max(rows, *(int(row) for _, row in found))
            lacks_values = lacks_values or bool(NO_VALUE.search(text))
    last = max(letters, key=lambda column: (len(column), column))
    columns = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(last)))
    return rows, columns, lacks_values
