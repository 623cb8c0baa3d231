"""Any range of a data set's rows, read on any machine that sees its files or their store."""

import copy
import hashlib
import shutil
import socket
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from pipeline.data.dataset import Dataset, InputChangedError
from pipeline.data.formats import MEDIA
from pipeline.data.objects import download_all, opened_anywhere
from pipeline.data.parquet import ParquetReader
from pipeline.data.rows import Reader, Rows
from pipeline.errors import RequestError

#: A Parquet file's end has the offsets and the statistics of all that it holds.
TAIL_BYTES = 64 << 10


class Ranges:
    """What the machine that opened a data set tells the others."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.starts = data, [0, *accumulate(data.shard_rows)]
        #: By these a table is known to be the same one elsewhere, where its times may differ.
        self.fingerprints = [] if data.media else [_fingerprint(shard.reader.path) for shard in data.shards]

    def shards_of(self, span: range) -> range:
        return range(bisect_right(self.starts, span.start) - 1, bisect_right(self.starts, span.stop - 1))

    def files_of(self, span: range) -> list[Path]:
        if self.data.media:
            return self.data.files[span.start : span.stop]
        return [self.data.shards[number].reader.path for number in self.shards_of(span)]


class RowRange(Dataset):
    """Some rows in memory, as a data set of their own. Their `numbers` are still those of the whole."""

    def __init__(self, whole: Dataset, start: int, windows: list[Rows]) -> None:
        vars(self).update(vars(whole))
        self.start, self._windows, self.rows = start, windows, sum(map(len, windows))

    def windows(self) -> Iterator[Rows]:
        for rows in self.in_place():
            yield replace(rows, first=rows.first - self.start, picked=rows.numbers)

    def in_place(self) -> Iterator[Rows]:
        """The windows with their `first` in the whole input, from which a user's task may count."""
        return (replace(rows, problems=dict(rows.problems)) for rows in self._windows)


@dataclass
class _Cursor:
    shard: int
    #: Where the file is read from: a path, or a URI.
    place: Path | str
    reader: Reader
    windows: Iterator[Rows]
    #: The rows that were read and not yet given out, and the position in the file of the first.
    position: int = 0
    held: Rows | None = None

    def between(self, start: int, stop: int) -> Iterator[Rows]:
        nearest, windows = self.reader.windows_near(start)
        if not nearest <= self.position <= start:
            self.position, self.windows, self.held = nearest, windows, None
        while self.position < stop:
            if (rows := self.held or next(self.windows, None)) is None:
                raise InputChangedError(f"{self.place} changed while the job was reading it. Run the job again.")
            first, last = max(0, start - self.position), min(len(rows), stop - self.position)
            self.held, self.position = rows.slice(last, len(rows) - last), self.position + last
            if first < last:
                yield rows.slice(first, last - first)


class RangeReader:
    """It keeps its place, so ranges that come in rising order cost one pass over a file that cannot seek."""

    def __init__(self, ranges: Ranges, copies: Path | None = None) -> None:
        """`copies` is a folder for objects, which the machine that opened the data set has no need of."""
        self._ranges, self._data, self._copies = ranges, ranges.data, copies
        self._cursor: _Cursor | None = None

    def read(self, span: range) -> RowRange:
        windows, starts = list[Rows](), self._ranges.starts
        for number in self._ranges.shards_of(span):
            cursor, first = self._cursor_in(number), max(span.start, starts[number])
            for rows in cursor.between(first - starts[number], min(span.stop, starts[number + 1]) - starts[number]):
                windows.append(self._data.placed(rows, number, first))
                first += len(rows)
            self._check(cursor.place, number)
        if self._data.media:
            self._find_files(windows)
        assert np.array_equal(np.concatenate([rows.numbers for rows in windows]), span)
        return RowRange(self._data, span.start, windows)

    def _cursor_in(self, number: int) -> _Cursor:
        if self._cursor is None or self._cursor.shard != number:
            place, reader = self._reader_for(number)
            self._check(place, number)
            self._cursor = _Cursor(number, place, reader, reader.windows_near(0)[1])
        return self._cursor

    def _reader_for(self, number: int) -> tuple[Path | str, Reader]:
        data, reader = self._data, self._data.shards[number].reader
        if data.media or reader.path.is_file():
            return reader.path, reader
        if not (self._copies and (origin := data.selection.origin)):
            raise out_of_sight(reader.path)
        name = data.selection.name_of(reader.path)
        if isinstance(reader, ParquetReader):
            return f"{origin}/{name}", reader.in_store(f"{origin}/{name}")
        (reader := copy.copy(reader)).path = self._downloaded([name]) / name
        return reader.path, reader

    def _find_files(self, windows: list[Rows]) -> None:
        """A file that only this machine lacks must not pass for a bad row."""
        assert self._data.media
        root, column = self._data.selection.root, MEDIA[self._data.media]
        names = [name for rows in windows for name in rows.values(column)]
        if (missing := next((name for name in names if not (root / name).is_file()), None)) is None:
            return
        if not (self._copies and self._data.selection.origin):
            raise out_of_sight(root / missing)
        folder = self._downloaded(names)
        for rows in windows:
            rows.folder = folder

    def _downloaded(self, names: list[str]) -> Path:
        """A folder with copies of these objects, in place of the earlier ones."""
        assert self._copies and self._data.selection.origin
        shutil.rmtree(self._copies, ignore_errors=True)
        download_all(self._data.selection.origin, names, self._copies)
        return self._copies

    def _check(self, place: Path | str, number: int) -> None:
        with suppress(FileNotFoundError):
            if self._data.media or _fingerprint(place) == self._ranges.fingerprints[number]:
                return
        file = self._data.shards[number].reader.path
        raise InputChangedError(
            f"{self._data.origin_of(file) or file} has changed, or is another file on {socket.gethostname()}. "
            "Run the job again once every node sees the same input."
        )


def _fingerprint(place: Path | str) -> tuple[int, bytes]:
    with opened_anywhere(place) as (store, path), store.open_input_file(path) as file:
        size = file.size()
        return size, hashlib.sha256(file.read_at(min(size, TAIL_BYTES), max(0, size - TAIL_BYTES))).digest()


def out_of_sight(file: Path) -> RequestError:
    return RequestError(
        f"{socket.gethostname()} cannot see {file}. With a folder as job.output, workers read the input themselves: "
        "put it on a disk or in a store that all nodes share, or name one file in job.output."
    )
