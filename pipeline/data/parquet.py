"""Parquet files, in windows that are bounded by their decoded size."""

import copy
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from pipeline.data.arrays import is_list
from pipeline.data.binary import explained, rows_per_window
from pipeline.data.rows import WINDOW_BYTES, WINDOW_ROWS, Reader, Rows

#: Windows have one length, from the mean stored size of a row, unless one of them would decode to more than this.
LARGEST_WINDOW_BYTES = 4 * WINDOW_BYTES
#: The rows that are decoded at once where their sizes may differ widely.
CAREFUL_ROWS = 64
VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


class ParquetReader(Reader):
    _uri: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.schema, self._count = file.schema_arrow.remove_metadata(), int(file.metadata.num_rows)
            self._features = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        self._group_starts = [0, *accumulate(group.num_rows for group in groups[:-1])]
        self._window_rows = rows_per_window(sum(group.total_byte_size for group in groups) / max(self._count, 1))

    def in_store(self, uri: str) -> Self:
        """A reader of the object that the file is a copy of, which fetches only the row groups that it is asked for."""
        (reader := copy.copy(self))._uri = uri
        return reader

    def count(self) -> int:
        return self._count

    def class_names(self, column: str) -> list[str] | None:
        """The names of a ClassLabel, as the `datasets` library stores them."""
        try:
            feature = json.loads(self._features)["info"]["features"][column]
            # A list of them, such as a tag for each word.
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [str(name) for name in feature["names"]] if feature["_type"] == "ClassLabel" else None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None

    def layout(self) -> str | None:
        return "windows by decoded size" if self._is_cut_by_size else None

    def windows(self) -> Iterator[Rows]:
        if self._is_cut_by_size:
            yield from self._windows_by_size()
            return
        with self._open() as file:
            for batch in file.iter_batches(self._window_rows, use_threads=False):
                yield Rows(pa.table(batch))

    def windows_near(self, row: int) -> tuple[int, Iterator[Rows]]:
        group = bisect_right(self._group_starts, row) - 1
        return self._group_starts[group], self._windows_by_size(group)

    def _windows_by_size(self, first_group: int = 0) -> Iterator[Rows]:
        held: list[pa.RecordBatch] = []
        rows = size = 0
        for batch, weight in self._small_batches(first_group):
            if held and (rows + len(batch) > WINDOW_ROWS or size + weight > WINDOW_BYTES):
                yield Rows(pa.Table.from_batches(held))
                held, rows, size = [], 0, 0
            held.append(batch)
            rows, size = rows + len(batch), size + weight
        if held:
            yield Rows(pa.Table.from_batches(held))

    @cached_property
    def _is_cut_by_size(self) -> bool:
        """Whether a window of the usual length would be too large. The footer settles it, or else a pass does."""
        groups = list(self._groups(0)) if self._window_rows > 1 else []
        if sum(rows * size for rows, size, _ in groups) <= LARGEST_WINDOW_BYTES:
            return False
        if all(is_even and size * self._window_rows <= LARGEST_WINDOW_BYTES for _, size, is_even in groups):
            return False
        first, sizes = 0, Counter[int]()
        for batch, weight in self._small_batches():
            for window in range(first // self._window_rows, (first + len(batch) - 1) // self._window_rows + 1):
                start, end = window * self._window_rows, (window + 1) * self._window_rows
                sizes[window] += weight * (min(end, first + len(batch)) - max(start, first)) // len(batch)
                if sizes[window] > LARGEST_WINDOW_BYTES:
                    return True
            first += len(batch)
        return False

    def _small_batches(self, first_group: int = 0) -> Iterator[tuple[pa.RecordBatch, int]]:
        """The rows, in batches that are safe to decode, each with its decoded size."""
        with self._open() as file:
            for number, (rows, size, is_even) in enumerate(self._groups(first_group), first_group):
                step = rows_per_window(size)
                step = step if is_even or rows * size <= WINDOW_BYTES else min(step, CAREFUL_ROWS)
                for batch in file.iter_batches(step, [number], use_threads=False) if rows else ():
                    yield batch, sum(map(_decoded_bytes, batch.columns))

    def _groups(self, first: int) -> Iterator[tuple[int, float, bool]]:
        """For each row group: its rows, a bound on their mean decoded size, and whether all have one size."""
        with self._open() as file:
            leaves = [file.schema.column(n) for n in range(file.metadata.num_columns)]
        texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
        is_even = not texts and not any(leaf.max_repetition_level for leaf in leaves)
        with self._open(read_dictionary=texts) as file:
            for number in range(first, file.num_row_groups):
                group, size = file.metadata.row_group(number), 0
                for position, leaf in enumerate(leaves):
                    chunk = group.column(position)
                    size += chunk.num_values * (leaf.length or VALUE_BYTES.get(leaf.physical_type, 8))
                    if leaf.physical_type == "BYTE_ARRAY" and chunk.num_values:
                        size += chunk.total_uncompressed_size + chunk.num_values * _shared_bytes(file, number, chunk)
                yield group.num_rows, size / max(group.num_rows, 1), is_even

    @contextmanager
    def _open(self, **options: Any) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        from pipeline.data.objects import opened

        # Unbuffered, Arrow would hold a whole row group, which may be the whole file.
        options |= {"buffer_size": 1 << 20, "pre_buffer": False}
        source = opened(self._uri) if self._uri else nullcontext((None, self.path))
        with (
            explained(self.path, "Parquet"),
            source as (store, path),
            ParquetFile(path, filesystem=store, **options) as file,
        ):
            yield file


def _shared_bytes(file: Any, group: int, chunk: Any) -> int:
    """The most that one value takes from bytes that are stored once: a dictionary's entry, or a common prefix."""
    stored = int(chunk.total_uncompressed_size)
    is_prefixed = "DELTA_BYTE_ARRAY" in chunk.encodings
    if not (is_prefixed or any("DICTIONARY" in encoding for encoding in chunk.encodings)):
        return 0
    if is_prefixed or stored * chunk.num_values <= WINDOW_BYTES:
        return stored
    # The whole dictionary comes with the first value.
    for batch in file.iter_batches(CAREFUL_ROWS, [group], [chunk.path_in_schema], use_threads=False):
        for leaf in _leaves(batch.column(0)):
            if not pa.types.is_dictionary(leaf.type):
                return stored
            if len(leaf.dictionary):
                return int(_lengths(leaf.dictionary).max())
    return 0


def _leaves(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _leaves(child)
    elif is_list(array.type) or pa.types.is_map(array.type):
        yield from _leaves(array.values)
    else:
        yield array


def _lengths(values: pa.Array) -> Any:
    import pyarrow.compute as pc

    return pc.binary_length(values).to_numpy(zero_copy_only=False)


def _decoded_bytes(array: pa.Array) -> int:
    """The array's size once each row has its own copy of a category, as it has in Python and in the output."""
    if "dictionary" not in str(array.type):
        return int(array.nbytes)
    size = 0
    for leaf in _leaves(array):
        if pa.types.is_dictionary(leaf.type) and not pa.types.is_primitive(leaf.type.value_type):
            size += int(_lengths(leaf.dictionary)[leaf.indices.drop_null().to_numpy()].sum())
        else:
            size += leaf.nbytes
    return size
