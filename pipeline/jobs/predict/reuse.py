"""Results that need no model: those that an earlier output has, and those of rows that repeat another."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import IntEnum
from itertools import pairwise
from pathlib import Path
from stat import S_ISREG
from typing import Protocol

import numpy as np
import pyarrow as pa

from pipeline.data.arrays import fixed_width
from pipeline.data.dataset import Dataset, InputChangedError
from pipeline.data.rows import Rows
from pipeline.jobs.predict.copier import Copier, by_window
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.matching import KeyFile, Pairs, match, targets
from pipeline.jobs.predict.result_file import KEY, as_saved, numbers_of
from pipeline.tasks.base import Task
from pipeline.tasks.row_keys import equal_rows_agree, row_keys


class Origin(IntEnum):
    COMPUTED, RESUMED, REUSED, REPEATED = range(4)


#: In place of an origin, for a row that repeats another and has not got that one's result yet.
WAITING = len(Origin)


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
        starts, self._stamps = [], list[int]()
        for rows in data.windows():
            starts.append(rows.first)
            self._stamps.append(_stamp_of(self._named_files(rows)))
            keys.add(row_keys(task, data, rows), np.arange(rows.first, rows.first + len(rows)))
            self.origins[rows.first + journal.saved(rows.first)] = Origin.RESUMED
        self._starts, self._spans = np.array(starts, np.int64), list(pairwise([*starts, data.rows]))
        self._repeats = self._copier(np.empty(0, np.uint64), Origin.REPEATED)
        #: How many windows, from the first, have handed their results to their repeats; and how many lack none.
        self._shared = self._whole = 0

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
            repeats = repeats[self.origins[targets(repeats)] == Origin.COMPUTED]
            self._repeats = self._copier(repeats, Origin.REPEATED)
            self.origins[waiting := np.sort(targets(repeats))] = WAITING
            self._journal.put_off = {window: rows for window, _, rows in by_window(waiting, self._starts)}

    def catch_up(self) -> int:
        """Copy what the rows that are saved by now give their repeats. Return the first row that may lack a result."""
        journal, spans = self._journal, self._spans
        while self._shared < len(spans):
            start, end = spans[self._shared]
            if journal.count(start) + np.count_nonzero(self.origins[start:end] == WAITING) < end - start:
                break
            if self._repeats.wants_any_of(start, end):
                self._repeats.add(journal.succeeded(start))
            # A row repeats one before it, so nothing more can come for this window.
            self._repeats.flush(start)
            self._shared += 1
        while self._whole < len(spans):
            start, end = spans[self._whole]
            if journal.count(start) < end - start:
                return start
            self._whole += 1
        return self._data.rows

    def copy_repeats(self) -> None:
        """A row whose like has failed is left to be run, since the message may name that one's file."""
        self.catch_up()
        self._journal.put_off = {}
        self.origins[self.origins == WAITING] = Origin.COMPUTED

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
            copier = self._copier(found, origin, source.files)
            copier.add((numbers_of(table), as_saved(table)) for table in source.tables())
            copier.flush()
        return repeats

    def _copier(self, pairs: Pairs, origin: Origin, files: str | None = None) -> Copier:
        def save(window: int, copies: pa.Table) -> None:
            self.origins[window + self._journal.adopt(window, copies, files)] = origin

        return Copier(pairs, self._starts, save)


def _stamp_of(files: Sequence[Path]) -> int:
    stamps = []
    for file in files:
        with suppress(OSError, ValueError):
            # A row that holds its bytes has a device for its path, whose time moves.
            stamps += [(stat.st_size, stat.st_mtime_ns)] if S_ISREG((stat := file.stat()).st_mode) else []
    return hash(tuple(stamps))
