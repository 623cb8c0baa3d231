"""Finished results on disk, so that a job can be ended at any moment and carry on.

A chunk holds results for some rows of one window, in the order they finished. The input is not copied.
"""

import copy
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import as_mask, fixed_width, taken, to_arrow
from pipeline.errors import RequestError
from pipeline.files import replacing
from pipeline.jobs.predict.progress_folder import empty, has_saved_rows, holding
from pipeline.predictor.batches import ERROR, ROW

JOURNAL_FORMAT = 1
SLICE_BYTES = 32 << 20


class Journal:
    def __init__(self, home: Path, key: str, former: "Journal | None" = None) -> None:
        """`home` belongs to one output. Each model, input and config has a folder of its own in it.

        `former` is where an earlier release would have saved the same job.
        """
        self.key, self._former = key, former
        self.home, self.folder = home, home / f"v{JOURNAL_FORMAT}-{key[:32]}"
        self._chunks: dict[int, list[Path]] = defaultdict(list)
        self._lengths: dict[Path, int] = {}
        #: By window, the positions of rows that are not to be run for now.
        self.put_off: dict[int, NDArray[np.uint32]] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        with holding(self.home, lambda: has_saved_rows(self.home)):
            self.folder.mkdir(exist_ok=True)
            self._adopt_former()
            for draft in self.home.glob("**/.*.tmp"):
                draft.unlink()
            self._list_chunks()
            yield

    def _list_chunks(self) -> None:
        self._chunks = defaultdict(list)
        for chunk in self.folder.glob("*.arrow"):
            self._chunks[int(chunk.name.partition("-")[0])].append(chunk)

    def others(self) -> Iterator[Self]:
        """This output's journals of other inputs or settings. Call it while this one is held."""
        for folder in sorted({*self.home.glob(f"v{JOURNAL_FORMAT}-*")} - {self.folder}):
            (other := copy.copy(self)).folder = folder
            other._list_chunks()
            yield other

    @property
    def waiting_files(self) -> str | None:
        """The folder in which the files that the results name wait, if there are any."""
        return None

    def has_rows(self) -> bool:
        return any(self.folder.glob("*.arrow")) or bool(self._former and self._former.has_rows())

    def _adopt_former(self) -> None:
        if (former := self._former) and former.folder.is_dir() and not any(self.folder.glob("*.arrow")):
            shutil.rmtree(self.folder)
            former.folder.rename(self.folder)
            if former.home != self.home:
                shutil.rmtree(former.home, ignore_errors=True)

    def recover(self, keep_failures: bool, keep_nan: bool = True) -> int:
        """Drop what cannot be used again, and return how many rows are done."""
        done = 0
        for chunks in self._chunks.values():
            for chunk in list(chunks):
                try:
                    table = _read(chunk)
                except (OSError, pa.ArrowException):
                    table = None
                # The first release saved NaN as a result.
                is_sound = table is not None and (keep_nan or all(map(_is_finite, table.columns)))
                is_sound = is_sound and table is not None and self.is_whole(table)
                if table is not None and is_sound and (keep_failures or ERROR not in table.column_names):
                    done += table.num_rows
                else:
                    chunk.unlink()
                    chunks.remove(chunk)
        return done

    def is_whole(self, table: pa.Table) -> bool:
        """Whether all that these results refer to is still there."""
        return True

    def publishing(self, overwrite: bool) -> AbstractContextManager[None]:
        """Put the files that the results name in their place. The output itself is to appear inside this block."""
        return nullcontext()

    def tables(self) -> Iterator[pa.Table]:
        return (_read(chunk) for chunks in self._chunks.values() for chunk in chunks)

    def succeeded(self, *windows: int) -> Iterator[tuple[NDArray[np.int64], pa.Table]]:
        """The results that these windows, or all, have by now. Each part comes with its rows' sorted numbers."""
        for window, chunk in [(each, chunk) for each in windows or self._chunks for chunk in self._chunks[each]]:
            if ERROR in (table := _read(chunk)).column_names:
                table = taken(table, np.flatnonzero(as_mask(table[ERROR].is_null())))
            if len(order := np.argsort(positions := positions_of(table))):
                yield window + positions[order], taken(table, order).drop_columns(ROW)

    def saved(self, window: int) -> NDArray[np.int64]:
        """Positions, in the window that starts at this row, that have a result."""
        chunks = self._chunks.get(window, ())
        return np.concatenate([np.empty(0, np.int64), *(positions_of(_read(chunk)) for chunk in chunks)])

    def count(self, window: int) -> int:
        """How many rows of the window have a result."""
        chunks = self._chunks.get(window, ())
        self._lengths |= {chunk: len(_read(chunk)) for chunk in chunks if chunk not in self._lengths}
        return sum(self._lengths[chunk] for chunk in chunks)

    def done(self, window: int) -> set[int]:
        """The window's positions that are not to be run."""
        return {*self.saved(window).tolist(), *(self.put_off[window].tolist() if window in self.put_off else ())}

    def adopt(self, window: int, copies: pa.Table, files: str | None) -> NDArray[np.int64]:
        """Commit results that were saved for other rows, and return the positions of those that could be used.

        `files` is another folder in which to look for the files that they name.
        """
        self.commit(window, [copies])
        return positions_of(copies)

    def commit(self, window: int, results: Sequence[pa.Table]) -> None:
        table = _joined(results).combine_chunks()
        chunk = self.folder / f"{window:012}-{uuid.uuid4().hex[:12]}.arrow"
        with replacing(chunk) as draft, draft.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        self._chunks[window].append(chunk)
        self._lengths[chunk] = len(table)

    def schema(self) -> pa.Schema:
        """The schema of all chunks together. Failed rows have no result columns, so any one chunk may lack some."""
        schemas = {table.schema for table in self.tables()}
        return pa.unify_schemas(sorted(schemas or [pa.schema([])], key=len, reverse=True))

    def in_order(self, window: int, length: int, schema: pa.Schema) -> Iterator[pa.Table]:
        """The window's results in the order of its rows, in slices of bounded size."""
        table = _joined([pa.Table.from_batches([], schema), *map(_read, self._chunks[window])])
        rows = positions_of(table)
        order = np.argsort(rows)
        if not np.array_equal(rows[order], np.arange(length)):
            raise RequestError(f"The saved progress in {self.folder} does not match the input. Delete that folder.")
        step = max(1, SLICE_BYTES * length // max(table.nbytes, 1))
        for start in range(0, length, step):
            part = table if step >= length else table.filter(to_arrow((rows >= start) & (rows < start + step)))
            yield taken(part, np.argsort(rows[(rows >= start) & (rows < start + step)]))

    def discard(self) -> None:
        empty(self.home)


def positions_of(results: pa.Table) -> NDArray[np.int64]:
    return fixed_width(results[ROW], np.int64)


def _is_finite(column: pa.ChunkedArray) -> bool:
    import pyarrow.compute as pc

    while pa.types.is_list(column.type):
        column = pc.list_flatten(column)
    return not pa.types.is_floating(column.type) or bool(pc.all(pc.is_finite(column), min_count=0).as_py())


def _read(chunk: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(chunk))).read_all()


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")
