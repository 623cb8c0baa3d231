"""A bounded window of rows, and the interface of whatever reads one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.config.schema import DataConfig
from pipeline.data.arrays import taken
from pipeline.errors import RequestError

T = TypeVar("T")

# Saved progress is laid out by window, so these are part of its format.
WINDOW_ROWS = 4096
WINDOW_BYTES = 16 << 20
# Marks a column whose values have no one Arrow type, and so travel as JSON text.
AS_JSON = {b"content": b"json"}


@dataclass(frozen=True)
class CarriedFile:
    """A file that a row names, read where it lies for a machine that cannot."""

    path: Path
    #: None if there is no such file.
    content: bytes | OSError | None


@dataclass
class Rows:
    table: pa.Table
    #: What is wrong with a row, by its position in this window.
    problems: dict[int, str] = field(default_factory=dict)
    #: The position of the first row in the whole data set.
    first: int = 0
    #: What relative paths in these rows start from.
    folder: Path = Path()
    #: One for each row, if the rows have left the machine that holds their files.
    files: list[CarriedFile] | None = None
    #: The prefix in an object store that `folder` is a copy of.
    origin: str | None = None
    #: Which of the data set's `shards` these rows are from.
    shard: int = 0
    #: The `numbers` of rows that were picked from among others.
    picked: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def numbers(self) -> NDArray[np.int64]:
        """Each row's position in the user's input, for messages and seeds."""
        return np.arange(self.first, self.first + len(self), dtype=np.int64) if self.picked is None else self.picked

    def take(self, positions: NDArray[np.intp], first: int | None = None) -> "Rows":
        """Some of the rows. `first` is their place in a data set of only such rows."""
        listed = positions.tolist()
        problems = {new: self.problems[old] for new, old in enumerate(listed) if old in self.problems}
        files = self.files and [self.files[position] for position in listed]
        table, first = taken(self.table, positions), self.first if first is None else first
        return replace(self, table=table, first=first, problems=problems, files=files, picked=self.numbers[positions])

    def slice(self, start: int, length: int) -> "Rows":
        end = start + length
        problems = {position - start: text for position, text in self.problems.items() if start <= position < end}
        files, picked = self.files and self.files[start:end], None if self.picked is None else self.picked[start:end]
        table = self.table.slice(start, length)
        return replace(self, table=table, problems=problems, first=self.first + start, files=files, picked=picked)

    def values(self, column: str) -> list[Any]:
        values: list[Any] = self.table[column].to_pylist()
        if self.table.field(column).metadata == AS_JSON:
            return [None if value is None else json.loads(value) for value in values]
        return values

    def texts(self, column: str, max_bytes: int) -> list[str]:
        """The column as text. A cell that holds none is noted as a problem, and reads as empty."""
        texts = []
        for position, value in enumerate(self.values(column)):
            if value is None or isinstance(value, list | dict | bytes):
                held = "no value" if value is None else f"a {type(value).__name__}, not text"
                self.problems.setdefault(position, f"column '{column}' has {held}")
                value = ""
            elif len(value := str(value)) > max_bytes // 4 and (size := len(value.encode())) > max_bytes:
                self.problems.setdefault(
                    position, f"column '{column}' holds {size:,} bytes, and data.max_cell_bytes is {max_bytes:,}"
                )
                value = ""
            texts.append(value)
        return texts


class EmptyFileError(RequestError):
    """The file holds nothing, not even a header."""


class Reader(ABC):
    """One file, streamed. Making a reader reads no more than it takes to know the columns."""

    path: Path
    schema: pa.Schema
    #: False for a format whose columns of text may as well hold numbers.
    has_types = True
    #: Whether each pass over its windows holds all rows in memory.
    is_read_whole = False

    @abstractmethod
    def windows(self) -> Iterator[Rows]: ...

    def windows_near(self, row: int) -> tuple[int, Iterator[Rows]]:
        """The last position up to `row` at which reading can begin, and the windows from there. Nothing is read yet."""
        return 0, self.windows()

    def class_names(self, column: str) -> list[str] | None:
        """The names that the file gives to the ids in this column, if it gives any."""
        return None

    def count(self) -> int:
        """The number of rows. Reading them all once also finds a broken file before any model is loaded."""
        return sum(map(len, self.windows()))

    def is_empty(self) -> bool:
        return not self.count()

    def layout(self) -> str | None:
        """How the windows are cut, where that is not the usual way. Saved progress is keyed by it."""
        return None


def in_windows(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    window: list[T] = []
    size = 0
    for item in items:
        window.append(item)
        size += size_of(item)
        if len(window) == WINDOW_ROWS or size >= WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def json_field(name: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata=AS_JSON)


def json_column(values: Iterable[Any]) -> pa.Array:
    return pa.array([None if value is None else json.dumps(value, ensure_ascii=False) for value in values], pa.string())


def as_names(given: object) -> list[str]:
    return [] if given is None else [str(name) for name in (given if isinstance(given, list) else [given])]


def named_columns(config: DataConfig) -> list[str]:
    keys = (config.column, config.label, config.group, *config.inputs.values())
    return [name for given in keys for name in as_names(given)]


def plain_name(name: str) -> str:
    """A name without its case and spacing, for matching."""
    return " ".join(name.split()).casefold()
