"""Results that need no model: those that an earlier output has, and those of rows that repeat another."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from stat import S_ISREG
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import fixed_width, taken, to_arrow
from pipeline.data.dataset import Dataset, InputChangedError
from pipeline.data.rows import Rows
from pipeline.jobs.predict.journal import COMMIT_BYTES, Journal
from pipeline.jobs.predict.matching import KeyFile, Pairs, match, sources, targets, with_sources
from pipeline.jobs.predict.result_file import KEY, as_saved, numbers_of
from pipeline.predictor.batches import ERROR, ROW
from pipeline.tasks.base import Task
from pipeline.tasks.row_keys import equal_rows_agree, row_keys

BUFFER_BYTES = COMMIT_BYTES // 2
# Shuffled rows give every window a chunk at each flush, so a very large job gets a larger buffer.
MOST_FLUSHES = 40

#: Results, each with the sorted numbers of its rows.
Numbered = Iterable[tuple[NDArray[np.int64], pa.Table]]


class Origin(IntEnum):
    COMPUTED, RESUMED, REUSED, REPEATED = range(4)


class Source(Protocol):
    """Results that were saved with their rows' numbers and keys."""

    @property
    def files(self) -> str | None:
        """The folder of the rows' own files, if it is not the job's."""

    def keyed(self) -> Iterator[pa.Table]: ...

    def tables(self) -> Iterator[pa.Table]: ...


@contextmanager
def keyed(task: Task, data: Dataset, journal: Journal) -> Iterator["Reuse"]:
    with tempfile.TemporaryFile(dir=journal.home) as file:
        yield Reuse(task, data, journal, KeyFile(file))


class Reuse:
    """Copies results into the journal, and knows where each row's came from."""

    def __init__(self, task: Task, data: Dataset, journal: Journal, keys: KeyFile) -> None:
        self._task, self._data, self._journal, self.keys = task, data, journal, keys
        self.origins = np.full(data.rows, Origin.COMPUTED, np.uint8)
        self._repeats: Pairs = np.empty(0, np.uint64)
        starts, self._stamps = [], list[int]()
        for rows in data.windows():
            starts.append(rows.first)
            self._stamps.append(_stamp_of(self._named_files(rows)))
            keys.add(row_keys(task, data, rows), np.arange(rows.first, rows.first + len(rows)))
            self.origins[rows.first + journal.saved(rows.first)] = Origin.RESUMED
        self._starts = np.array(starts, np.int64)

    def check_named_files(self) -> None:
        """A file that a table names is read once for its key, and again for the model. Both must have seen the same."""
        has_files = any(stamp != _stamp_of(()) for stamp in self._stamps)
        for rows, stamp in zip(self._data.windows(), self._stamps, strict=True) if has_files else ():
            if _stamp_of(self._named_files(rows)) != stamp:
                shutil.rmtree(self._journal.folder, ignore_errors=True)
                raise InputChangedError(f"A file that {self._data.path} names changed during the job. Run it again.")

    def _named_files(self, rows: Rows) -> Sequence[Path]:
        return () if self._data.media else self._task.files_of(replace(rows, problems={}))

    def count(self, origin: Origin) -> int:
        return int(np.count_nonzero(self.origins == origin))

    def take_from(self, earlier: Source | None, interrupted: Sequence[Source] = ()) -> None:
        """Copy what these have, and put off the rows that repeat another until that one is done."""
        for each in interrupted:
            self._take_from(each, Origin.RESUMED)
        repeats = self._take_from(earlier, Origin.REUSED)
        if equal_rows_agree(self._task):
            self._repeats = repeats[self.origins[targets(repeats)] == Origin.COMPUTED]
            self.origins[waiting := np.sort(targets(self._repeats))] = Origin.REPEATED
            self._journal.put_off = {window: rows for window, _, rows in self._by_window(waiting)}

    def copy_repeats(self) -> None:
        """A row whose like has failed is left to be run, since the message may name that one's file."""
        self._journal.put_off = {}
        self.origins[targets(self._repeats)] = Origin.COMPUTED
        self._copy(self._journal.succeeded(), self._repeats, Origin.REPEATED)

    def _take_from(self, source: Source | None, origin: Origin) -> Pairs:
        """Return the repeats among the rows that it lacks."""
        with tempfile.TemporaryFile(dir=self._journal.home) as file:
            theirs = KeyFile(file)
            for table in source.keyed() if source else ():
                theirs.add(fixed_width(table[KEY], "S16"), numbers_of(table))
            found, repeats = match(self.keys, theirs)
        if source and len(found):
            is_saved = self.origins[targets(found)] == Origin.RESUMED
            self.origins[targets(found[is_saved])] = origin
            found = found[~is_saved] if is_saved.any() else found
            self._copy(((numbers_of(table), as_saved(table)) for table in source.tables()), found, origin, source.files)
        return repeats

    def _copy(self, results: Numbered, pairs: Pairs, origin: Origin, files: str | None = None) -> None:
        held, size = defaultdict[int, list[pa.Table]](list), 0

        def flush() -> None:
            while held:
                window, tables = held.popitem()
                self.origins[window + self._journal.adopt(window, pa.concat_tables(tables), files)] = origin

        for numbers, table in results if len(pairs) else ():
            table = table.select([name for name in table.column_names if name != ERROR])
            near = with_sources(pairs, int(numbers[0]), int(numbers[-1]))
            row_bytes = max(1, table.nbytes // len(table))
            for start in range(0, len(near), step := max(1, BUFFER_BYTES // row_bytes)):
                some = near[start : start + step]
                some = some[np.isin(sources(some), numbers)]
                some = some[np.argsort(targets(some))]
                copies = taken(table, numbers.searchsorted(sources(some)))
                for window, at, rows in self._by_window(targets(some)):
                    held[window].append(copies.slice(at, len(rows)).append_column(ROW, to_arrow(rows.astype(np.int64))))
                # A slice keeps all of its table in memory.
                if (size := size + copies.get_total_buffer_size()) >= max(
                    BUFFER_BYTES, row_bytes * len(pairs) // MOST_FLUSHES
                ):
                    flush()
                    size = 0
        flush()

    def _by_window(self, rows: NDArray[np.uint32]) -> Iterator[tuple[int, int, NDArray[np.uint32]]]:
        """For each window that has some of these sorted rows: its start, where they are, and their positions in it."""
        bounds = np.append(rows.searchsorted(self._starts), len(rows))
        for number in np.flatnonzero(np.diff(bounds)):
            window = int(self._starts[number])
            yield window, int(bounds[number]), rows[bounds[number] : bounds[number + 1]] - np.uint32(window)


def _stamp_of(files: Sequence[Path]) -> int:
    stamps = []
    for file in files:
        with suppress(OSError, ValueError):
            # A row that holds its bytes has a device for its path, whose time moves.
            stamps += [(stat.st_size, stat.st_mtime_ns)] if S_ISREG((stat := file.stat()).st_mode) else []
    return hash(tuple(stamps))
