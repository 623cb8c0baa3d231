"""Results that are files, one for each row, such as speech. The output holds their paths.

They wait in the journal until the job ends. A file's name is its row's number and its digest, so it never takes the
place of one that an earlier output names, and a file that is ours can be told from one of the user's.
"""

import hashlib
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import fs

from pipeline.data.arrays import bytes_column, text_column
from pipeline.data.objects import in_parallel, opened_anywhere, upload
from pipeline.errors import RequestError, RunError
from pipeline.files import replacing
from pipeline.jobs.predict.journal import Journal, positions_of
from pipeline.predictor.batches import ROW

log = logging.getLogger(__name__)

DIGITS = 12
OUR_NAME = re.compile(rf"[0-9]{{6,}}-(?P<digest>[0-9a-f]{{{DIGITS}}})\.\w+")


def folder_for(output: Path | str, column: str) -> str:
    """The name of the files' folder, which lies beside the output: lines.csv has lines_csv_audio."""
    name = PurePosixPath(output)
    # A spreadsheet would take a path that starts with one of these for a formula.
    return f"{name.stem}_{name.suffix[1:]}_{column}".lstrip("=+-@\t\r ")


def check_folder(output: Path | str, column: str) -> None:
    if PurePosixPath(output).suffix.lower() == ".npy":
        raise RequestError(f"The column '{column}' names files. End job.output with .csv, .jsonl or .parquet.")
    if isinstance(output, Path) and (folder := output.with_name(folder_for(output, column))).is_file():
        raise RequestError(f"{folder} is a file, and the job needs a folder of that name. Change job.output.")


class FileJournal(Journal):
    """A journal that saves one column's bytes as files, and keeps their names."""

    def __init__(self, home: Path, key: str, output: Path | str, column: str, suffix: str, prefix: str = "") -> None:
        """`prefix` comes before the column's name in the output."""
        super().__init__(home, key)
        self.column, self.suffix, self._name = column, suffix, folder_for(output, prefix + column)
        self._place = output.with_name(self._name) if isinstance(output, Path) else None
        self._uri = f"{str(output).rpartition('/')[0]}/{self._name}"

    def commit(self, window: int, results: Sequence[pa.Table]) -> None:
        super().commit(window, [self._saved(window, table) for table in results])

    @property
    def _waiting(self) -> Path:
        return self.folder / self.column

    @property
    def waiting_files(self) -> str:
        return str(self._waiting)

    @property
    def files(self) -> str:
        """The folder or the prefix that the files end up in."""
        return str(self._place or self._uri)

    def file_for(self, path: str) -> Path | None:
        """Where a result's file is now. An attempt that ended at the last moment has moved some to their place."""
        files = (home / path.rpartition("/")[2] for home in (self._waiting, self._place) if home)
        return next((file for file in files if file.is_file()), None)

    def adopt(self, window: int, copies: pa.Table, files: str | None) -> NDArray[np.int64]:
        """Each file gets its new row's name. A row whose file is gone or changed is left to be run."""
        kept, at = [], copies.column_names.index(self.column)
        with opened_anywhere(files or self.files) as (store, folder):
            for position, name in enumerate(self._names_in(copies)):
                with suppress(FileNotFoundError):
                    file = self.file_for(name)
                    content = file.read_bytes() if file else store.open_input_file(f"{folder}/{name}").read()
                    if _is_ours(name, content):
                        row = copies.slice(position, 1).set_column(at, self.column, bytes_column([content]))
                        kept.append(self._saved(window, row))
        if not kept:
            return np.empty(0, np.int64)
        super().commit(window, kept)
        return positions_of(pa.concat_tables(kept))

    def _saved(self, window: int, table: pa.Table) -> pa.Table:
        if self.column not in table.column_names:
            return table
        self._waiting.mkdir(exist_ok=True)
        paths = []
        for row, cell in zip(table[ROW].to_pylist(), table[self.column], strict=True):
            name = f"{window + row + 1:06}-{_digest(cell.as_buffer())}{self.suffix}"
            with replacing(self._waiting / name) as draft:
                draft.write_bytes(cell.as_buffer())
            paths.append(f"{self._name}/{name}")
        return table.set_column(table.column_names.index(self.column), self.column, text_column(paths))

    def is_whole(self, table: pa.Table) -> bool:
        return all(map(self._is_kept, self._names_in(table)))

    def _is_kept(self, name: str) -> bool:
        return (file := self.file_for(name)) is not None and _is_ours(name, file.read_bytes())

    def _names_in(self, table: pa.Table) -> list[str]:
        paths = table[self.column].to_pylist() if self.column in table.column_names else []
        return [path.rpartition("/")[2] for path in paths if path]

    @contextmanager
    def publishing(self, overwrite: bool) -> Iterator[None]:
        names = {name for table in self.tables() for name in self._names_in(table)}
        where, earlier = self.files, self._already_there()
        if not overwrite and (edited := next(self._edited(earlier & names), None)):
            raise RequestError(
                f"{where}/{edited} has been changed since a job wrote it. Move it away, or set job.overwrite=true. "
                "Finished rows are kept."
            )
        if self._place:
            self._move(names, self._place)
        else:
            self._upload(names)
        yield
        if (stale := earlier - names) and overwrite:
            # One that has been changed is the user's now.
            self._delete(stale.difference(self._edited(stale)))
        elif stale:
            log.warning("Files of an earlier job in %s: %d. job.overwrite=true removes them.", where, len(stale))

    def _move(self, names: set[str], place: Path) -> None:
        place.mkdir(exist_ok=True)
        for name in names:
            if (self._waiting / name).exists():
                # The folder may be on another disk, where a move is a copy.
                with replacing(place / name) as draft:
                    shutil.move(self._waiting / name, draft)
            elif not (place / name).exists():
                raise RunError(f"{self._waiting / name} was deleted during the job. Run the same command again.")

    def _upload(self, names: set[str]) -> None:
        in_parallel(lambda name: upload(self._waiting / name, f"{self._uri}/{name}"), sorted(names))

    def _already_there(self) -> set[str]:
        with opened_anywhere(self.files) as (store, folder):
            listed = store.get_file_info(fs.FileSelector(folder, allow_not_found=True))
        return {file.base_name for file in listed if file.is_file and OUR_NAME.fullmatch(file.base_name)}

    def _edited(self, names: set[str]) -> Iterator[str]:
        with opened_anywhere(self.files) as (store, folder):
            for name in sorted(names):
                with store.open_input_file(f"{folder}/{name}") as file:
                    if not _is_ours(name, file.read()):
                        yield name

    def _delete(self, names: set[str]) -> None:
        with opened_anywhere(self.files) as (store, folder):
            for name in names:
                store.delete_file(f"{folder}/{name}")


def _digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGITS]


def _is_ours(name: str, content: bytes) -> bool:
    return (match := OUR_NAME.fullmatch(name)) is not None and match["digest"] == _digest(content)
