"""A column of files: paths relative to the table, objects in a store, or the bytes themselves."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from pipeline.cache.digest import file_digest
from pipeline.data.dataset import Dataset
from pipeline.data.rows import CarriedFile, Rows
from pipeline.files import is_uri

LONGEST_PATH = 4096


@dataclass(frozen=True)
class FileColumn:
    column: str
    #: Holds the objects that a manifest names. It lies in the cache, so it is no part of the task's identity.
    copies: Path | None = field(default=None, repr=False)
    #: If not, a cell that names a file is a bad row. A server must not open what its callers choose.
    takes_paths: bool = field(default=True, repr=False)

    def with_copies(self, data: Dataset) -> Self:
        """Download the objects that the rows name."""
        windows = data.windows() if self.may_name_files(data) else ()
        if not (uris := {uri for rows in windows for uri in self.uris(rows) if uri}):
            return self
        from pipeline.data.objects import local_copies

        return replace(self, copies=local_copies(uris))

    def may_name_files(self, data: Dataset) -> bool:
        """Whether the rows may name files that are not the data set's own."""
        kind = data.schema.field(self.column).type
        return self.takes_paths and not data.media and (pa.types.is_nested(kind) or "binary" not in str(kind))

    def digest(self, data: Dataset) -> str:
        """Of the files that a table names, which its own digest does not cover."""
        digest = hashlib.sha256()
        for rows in data.windows():
            for source in self.sources(rows):
                # A file that cannot be read fails later, as its own row.
                with suppress(OSError, ValueError):
                    digest.update(
                        file_digest(source).encode() if isinstance(source, Path) and source.is_file() else b"-"
                    )
        return digest.hexdigest()

    def files_of(self, rows: Rows) -> list[Path]:
        """One for each row, or none if no row names one. A row that holds its bytes gets a path that is no file."""
        sources = self.sources(rows)
        names_any = any(isinstance(source, Path) for source in sources)
        return [source if isinstance(source, Path) else Path(os.devnull) for source in sources] if names_any else []

    def contents(self, rows: Rows) -> list[Path | bytes | CarriedFile]:
        """The `sources`, as this machine can read them."""
        pairs = enumerate(self.sources(rows))
        return [rows.files[at] if rows.files and isinstance(source, Path) else source for at, source in pairs]

    def sources(self, rows: Rows) -> list[Path | bytes]:
        """Each row's path or bytes. A row with neither is noted in `rows.problems`."""
        cells = self._cells(rows)
        if not self.copies:
            return [_resolve(rows.folder, cell) if isinstance(cell, str) else cell for cell in cells]
        from pipeline.data.objects import copy_name, local_copies

        copies, uris = self.copies, self.uris(rows)
        if not (rows.files or copies.is_dir()) and any(uris):
            # A worker that reads its own rows, on another node.
            copies = local_copies({*filter(None, uris)})
        return [
            copies / copy_name(uri) if uri else _resolve(rows.folder, cell) if isinstance(cell, str) else cell
            for cell, uri in zip(cells, uris, strict=True)
        ]

    def uris(self, rows: Rows) -> list[str | None]:
        """The object that each row names, if it names one."""
        names = [_tidy(cell) if isinstance(cell, str) else "" for cell in self._cells(rows)]
        if not (rows.origin or any(map(is_uri, names))):
            return [None] * len(rows)
        from pipeline.data.objects import object_named

        return [object_named(name, rows.origin) if name else None for name in names]

    def _cells(self, rows: Rows) -> list[str | bytes]:
        cells: list[str | bytes] = []
        for position, value in enumerate(map(_unpacked, rows.values(self.column))):
            if value is None or isinstance(value, list | dict):
                held = "no value" if value is None else f"a {type(value).__name__}, not a file's path or bytes"
                rows.problems.setdefault(position, f"column '{self.column}' has {held}")
                value = b""
            elif not (isinstance(value, bytes) or self.takes_paths):
                rows.problems.setdefault(
                    position, f"column '{self.column}' must hold a file's bytes, not a path or URL"
                )
                value = b""
            elif not isinstance(value, bytes) and len(value := str(value)) > LONGEST_PATH:
                rows.problems.setdefault(position, f"column '{self.column}' holds a text that is too long for a path")
                value = b""
            cells.append(value)
        return cells


def _unpacked(cell: Any) -> Any:
    """Hugging Face's data sets hold a file's bytes and its path, or only the path."""
    if not (isinstance(cell, dict) and cell.keys() & {"bytes", "path"}):
        return cell
    return cell["bytes"] if isinstance(cell.get("bytes"), bytes) else cell.get("path")


def _resolve(folder: Path, name: str) -> Path:
    tidy = _tidy(name)
    return folder / (name if tidy == name or os.path.lexists(folder / name) else tidy)


def _tidy(name: str) -> str:
    """The path without the backslashes that Windows writes, or stray spaces."""
    return name.strip().replace("\\", "/")
