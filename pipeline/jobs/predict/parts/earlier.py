"""Results in earlier parts, found by key wherever their rows have moved."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.cache.digest import file_digest
from pipeline.data.arrays import fixed_width, to_arrow
from pipeline.jobs.predict.parts.folder import INDEXES
from pipeline.jobs.predict.parts.place import Place
from pipeline.jobs.predict.result_file import KEY, NUMBER, numbers_of, tables_of
from pipeline.jobs.predict.row_index import StoredResults, local_file
from pipeline.records.parts import PartFile

log = logging.getLogger(__name__)

#: The most earlier parts that a new one draws on. For a few rows each, reading more would take longer than the model.
MOST_SOURCES = 256


@dataclass(frozen=True)
class StoredPart:
    file: PartFile
    root: Place
    #: The folder that it waits in, if its job has not ended.
    waiting: Place | None = None

    def index(self, scratch: Path) -> Path | None:
        return self._found(self.root / INDEXES, self.file.index_name, self.file.index_sha256, scratch)

    def results(self, scratch: Path) -> StoredResults | None:
        """None if a file is no longer as it was written. Objects are copied to `scratch`."""
        file, index = self.file, self.index(scratch)
        part = self._found(self.root, file.name, file.sha256, scratch) if file.in_output else None
        if index is None or (file.in_output and part is None):
            return None
        return StoredResults(index, {}, file.in_output, part, first=file.start)

    def _found(self, home: Place, name: str, sha256: str, scratch: Path) -> Path | None:
        files = (local_file(place.where, name, scratch) for place in (self.waiting, home) if place)
        return next((file for file in files if file.is_file() and file_digest(file) == sha256), None)


@dataclass(frozen=True)
class JoinedResults:
    """Several parts' results, numbered as if they were one file's."""

    parts: Sequence[tuple[PartFile, StoredResults]]
    files: None = None

    def keyed(self) -> Iterator[pa.Table]:
        return self._joined(with_results=False)

    def tables(self) -> Iterator[pa.Table]:
        return self._joined(with_results=True)

    def _joined(self, with_results: bool) -> Iterator[pa.Table]:
        before = 0
        for file, results in self.parts:
            for table in results.tables() if with_results else results.keyed():
                numbers = to_arrow(numbers_of(table) - file.start + before)
                yield table.set_column(table.column_names.index(NUMBER), NUMBER, numbers)
            before += len(file.span)


class EarlierParts:
    """It holds 12 bytes for each of their rows: the start of its key, and its part."""

    def __init__(self, parts: Sequence[StoredPart], scratch: Path) -> None:
        self._parts, self._scratch = parts, scratch

    def with_any_of(self, keys: NDArray[np.bytes_]) -> JoinedResults:
        """The parts that may have these keys. Copies that the last call made are deleted."""
        starts, owners = self._lookup
        wanted = _starts_of(keys)
        places = starts.searchsorted(wanted)
        counts = np.bincount(owners[places[places < starts.searchsorted(wanted, side="right")]])
        chosen = [number for number in np.argsort(-counts, kind="stable")[:MOST_SOURCES] if counts[number]]
        shutil.rmtree(self._scratch, ignore_errors=True)
        found = [(self._parts[n].file, self._parts[n].results(self._scratch / str(n))) for n in sorted(chosen)]
        for file in (file for file, results in found if results is None):
            log.warning("Nothing is reused from %s: it has been changed.", file.name)
        return JoinedResults([(file, results) for file, results in found if results])

    @cached_property
    def _lookup(self) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        found = []
        for part in self._parts:
            if (index := part.index(self._scratch)) is None:
                log.warning("Nothing is reused from %s: its index is damaged or gone.", part.file.name)
            keys = [fixed_width(table[KEY], "S16") for table in tables_of(index, [KEY])] if index else []
            found.append(_starts_of(np.concatenate([np.empty(0, "S16"), *keys])))
            shutil.rmtree(self._scratch, ignore_errors=True)
        starts = np.concatenate([np.empty(0, np.uint64), *found])
        order = np.argsort(starts, kind="stable")
        return starts[order], np.repeat(np.arange(len(found), dtype=np.uint32), list(map(len, found)))[order]


def _starts_of(keys: NDArray[np.bytes_]) -> NDArray[np.uint64]:
    return np.frombuffer(keys[keys != b""].astype("S8"), np.uint64)
