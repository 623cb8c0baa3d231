"""A user's data: one file, a folder or a glob, as one stream of rows."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from pipeline.cache.digest import files_digest
from pipeline.config.schema import DataConfig
from pipeline.data.delimited import DelimitedReader
from pipeline.data.formats import MEDIA, format_of
from pipeline.data.listing import Listing, Wants
from pipeline.data.opening import open_readers
from pipeline.data.rows import Rows, as_names as as_names, named_columns, plain_name
from pipeline.data.shards import Shard, Shards
from pipeline.errors import RequestError, suggest
from pipeline.files import is_uri

TEXT_COLUMNS = ("text", "sentence")
PROMPT_COLUMNS = ("prompt", "messages")
IMAGE_COLUMNS = ("image", "path", "file", "filename")
AUDIO_COLUMNS = ("audio", "path", "file", "filename", "file_name", "audio_filepath")
#: The settings that the first release had. Any other is part of a data set's identity only once it is set.
FIRST_SETTINGS = (
    *("column", "label", "limit", "inputs", "format", "encoding", "delimiter", "header_line", "quoted", "decimal"),
    *("max_cell_bytes", "max_pixels", "sequence_length", "shapes", "dtypes"),
)


class InputChangedError(RequestError):
    """A file of the input was written to or deleted during the job."""


class Dataset:
    #: The files that have rows, and the columns that their folders' names give.
    shards: Sequence[Shard] = ()
    partition_columns: Sequence[str] = ()

    def __init__(self, config: DataConfig, wants: Wants = None, listing: Listing | None = None) -> None:
        """`wants` is the kind of file that the task reads. `listing` saves listing data.path a second time."""
        self.config = config
        if config.encoding and not _is_encoding(config.encoding):
            raise RequestError(f"Unknown data.encoding '{config.encoding}'. Try cp1252, latin-1 or utf-16.")
        if config.delimiter and len(config.delimiter.replace("\\t", "\t")) != 1:
            raise RequestError(f"data.delimiter is one character, or \\t, not '{config.delimiter}'.")
        listing = listing or Listing(config)
        #: As the user named it; `files` are always on this machine.
        self.path: Path | str = listing.path
        self.is_one_file, self.selection = listing.is_one_file, listing.select(wants)
        self.files = self.selection.files
        kind = format_of(self.files[0], config.format)
        #: "images" or "audio" if each of the files is one row, and None if they are tables.
        self.media = kind if kind in MEDIA else None
        self.require(wants)
        if config.sheet is not None and not any(format_of(file, config.format) == "xlsx" for file in self.files):
            raise RequestError(f"data.sheet names a sheet, and {self.path} is no workbook. Remove it.")
        self._stamps = {file: _stamp(file) for file in self.files}
        readers = open_readers(self.selection, config, TEXT_COLUMNS + PROMPT_COLUMNS + IMAGE_COLUMNS)
        if not self.is_one_file:
            self.selection.report()
        if readers:
            self._table = Shards(readers, self.selection.root)
            self.shards, self.partition_columns = self._table.all, self._table.partition_columns
            self.schema: pa.Schema = self._table.schema
            for name in named_columns(config) if self.schema.names else ():
                self.column(name)
        if not self.rows:
            raise RequestError(f"{self.path} has no rows. Check data.path.")

    def require(self, wants: Wants) -> None:
        """Refuse images or audio for a task that reads other files, or would take their names for its text."""
        if self.media and wants not in (None, self.media) and self.config.format == "auto":
            read = "tables or text" if wants == "tables" else wants
            raise RequestError(
                f"{self.path} holds only {self.media}, and the task reads {read}. Check data.path and the model, "
                f"or set data.format={self.media} to give the task the files' names."
            )

    @property
    def is_images(self) -> bool:
        return self.media == "images"

    @cached_property
    def shard_rows(self) -> list[int]:
        return [shard.reader.count() for shard in self.shards]

    @cached_property
    def rows(self) -> int:
        total = sum(self.shard_rows)
        return min(total, self.config.limit or total)

    @cached_property
    def sha256(self) -> str:
        return files_digest({self.selection.name_of(file): file for file in self.files})

    @property
    def objects(self) -> list[str]:
        """The URIs that `files` are copies of; none if they are the originals."""
        return [uri for file in self.files if (uri := self.origin_of(file))]

    def identity(self) -> list[object]:
        """The content, and every setting that decides how it is read."""
        given = {key: value for key, value in asdict(self.config).items() if key != "path"}
        settings = {key: value for key, value in given.items() if key in FIRST_SETTINGS or value is not None}
        return [self.sha256, settings, *self._table.layout()]

    def is_beside(self, output: Path | str) -> bool:
        """Whether a job on the input's folder would find this file or URI in it."""
        if is_uri(output) != is_uri(self.path):
            return False
        home = Path(self.selection.origin or self.selection.root.resolve())
        folder = Path(output).parent if is_uri(output) else Path(output).parent.resolve()
        return folder == home or (not self.is_one_file and home in folder.parents)

    @property
    def chosen_columns(self) -> list[str]:
        return [self.column(name) for name in as_names(self.config.column)]

    @property
    def label_column(self) -> str | None:
        return self.column(self.config.label) if self.config.label is not None else None

    @property
    def group_column(self) -> str | None:
        return self.column(self.config.group) if self.config.group is not None else None

    @cached_property
    def label_names(self) -> list[str] | None:
        """The name of each id in the label column, where the files give them."""
        if (label := self.label_column) is None or label in self.partition_columns or not self.shards:
            return None
        column, first = self.schema.names.index(label), self.shards[0].reader.path
        found = [shard.reader.class_names(shard.field(column).name) for shard in self.shards]
        for shard, names in zip(self.shards, found, strict=True):
            if names != found[0]:
                raise RequestError(
                    f"{shard.reader.path} names the ids in '{label}' {names or 'not at all'}, and {first.name} "
                    f"{found[0] or 'not at all'}. Run them apart."
                )
        return found[0]

    @property
    def unnamed_choices(self) -> list[str]:
        """The columns that a task may take without being told: all but the label, and those from folders' names."""
        return [name for name in self.schema.names if name != self.label_column and name not in self.partition_columns]

    @property
    def delimiters(self) -> list[str | None]:
        """What separates the cells of each shard, if anything does."""
        return [s.reader.dialect.delimiter if isinstance(s.reader, DelimitedReader) else None for s in self.shards]

    @property
    def _header_hint(self) -> str:
        return " If that is not the header, set data.header_line." if any(self.delimiters[:1]) else ""

    def find_column(self, name: str) -> str | None:
        names: list[str] = self.schema.names
        # A repeated header is told apart as NAME#POSITION.
        twins = [known for known in names if known.startswith(f"{name}#")]
        matches = [name, *twins] if name in names else [n for n in names if plain_name(n) == plain_name(name)]
        if len(matches) > 1:
            raise RequestError(f"{self.path} has several columns like '{name}': {', '.join(matches)}. Rename one.")
        return matches[0] if matches else None

    def column(self, name: str) -> str:
        if (found := self.find_column(name)) is None:
            raise RequestError(
                f"{self.path} has no column '{name}'. {suggest(name, self.schema.names)}{self._header_hint}"
            )
        return found

    def main_column(self, usual: Sequence[str], what: str) -> str:
        """The column to read when data.column is unset: the only one there is, or the one with a usual name."""
        others = self.unnamed_choices
        candidates = others if len(others) == 1 else [found for name in usual if (found := self.find_column(name))]
        if len(candidates) != 1:
            raise RequestError(
                f"Which column of {self.path} holds the {what}? Set data.column to one of: {', '.join(others)}."
                f"{self._header_hint}"
            )
        return str(candidates[0])

    def windows(self) -> Iterator[Rows]:
        first = 0
        for number, shard in enumerate(self.shards):
            path = shard.reader.path
            for rows in shard.reader.windows():
                # Results of changed rows must not be saved under the old content's key.
                self.check_unchanged([] if self.media else [path])
                first += len(self.placed(rows, number, first))
                if self.config.limit and first >= self.config.limit:
                    rows.table = rows.table.slice(0, self.config.limit - rows.first)
                    rows.problems = {position: text for position, text in rows.problems.items() if position < len(rows)}
                    yield rows
                    return
                yield rows

    def placed(self, rows: Rows, shard: int, first: int) -> Rows:
        """Make rows that a shard's reader gave into rows of the whole table, at this position."""
        folder = self.shards[shard].reader.path.parent
        rows.table, rows.shard = self._table.aligned(rows.table, self.shards[shard]), shard
        rows.first, rows.folder, rows.origin = first, folder, self.origin_of(folder)
        return rows

    def check_unchanged(self, files: Sequence[Path] | None = None) -> None:
        for file in self.files if files is None else files:
            if _stamp(file) != self._stamps[file]:
                raise InputChangedError(f"{file} changed while the job was reading it. Run the job again.")

    def origin_of(self, copy: Path) -> str | None:
        """The URI that a file or a folder is a copy of, if it is one."""
        origin = self.selection.origin
        return origin and "/".join([origin, *copy.relative_to(self.selection.root).parts])


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


def _is_encoding(name: str) -> bool:
    try:
        codecs.lookup(name)
    except LookupError:
        return False
    return True
