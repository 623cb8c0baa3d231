"""Copies of saved results for the rows that equal theirs, gathered by the window that they go to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import taken, to_arrow
from pipeline.jobs.predict.checkpoints import COMMIT_BYTES
from pipeline.jobs.predict.matching import Pairs, sources, targets, with_sources
from pipeline.predictor.batches import ERROR, ROW

BUFFER_BYTES = COMMIT_BYTES // 2
# Shuffled rows give every window a chunk at each flush, so a very large job gets a larger buffer.
MOST_FLUSHES = 40


class Copier:
    def __init__(self, pairs: Pairs, starts: NDArray[np.int64], save: Callable[[int, pa.Table], None]) -> None:
        """`starts` are the windows' first rows, and `save` takes one of them and copies for its window."""
        self._pairs, self._starts, self._save = pairs, starts, save
        self._held, self._held_bytes = defaultdict[int, list[pa.Table]](list), 0

    def wants_any_of(self, start: int, end: int) -> bool:
        return bool(len(with_sources(self._pairs, start, end - 1)))

    def add(self, results: Iterable[tuple[NDArray[np.int64], pa.Table]]) -> None:
        """Each table comes with the sorted numbers of its rows."""
        for numbers, table in results if len(self._pairs) else ():
            table = table.select([name for name in table.column_names if name != ERROR])
            near = with_sources(self._pairs, int(numbers[0]), int(numbers[-1]))
            row_bytes = max(1, table.nbytes // len(table))
            for start in range(0, len(near), step := max(1, BUFFER_BYTES // row_bytes)):
                some = near[start : start + step]
                some = some[np.isin(sources(some), numbers)]
                some = some[np.argsort(targets(some))]
                copies = taken(table, numbers.searchsorted(sources(some)))
                for window, at, rows in by_window(targets(some), self._starts):
                    positions = to_arrow(rows.astype(np.int64))
                    self._held[window].append(copies.slice(at, len(rows)).append_column(ROW, positions))
                # A slice keeps all of its table in memory.
                self._held_bytes += copies.get_total_buffer_size()
                if self._held_bytes >= max(BUFFER_BYTES, row_bytes * len(self._pairs) // MOST_FLUSHES):
                    self.flush()

    def flush(self, *windows: int) -> None:
        """Save what is held for these windows, or for all."""
        for window in windows or list(self._held):
            if copies := self._held.pop(window, None):
                self._save(window, pa.concat_tables(copies))
        if not self._held:
            self._held_bytes = 0


def by_window(rows: NDArray[np.uint32], starts: NDArray[np.int64]) -> Iterator[tuple[int, int, NDArray[np.uint32]]]:
    """For each window that has some of these sorted rows: its start, where they are, and their positions in it."""
    bounds = np.append(rows.searchsorted(starts), len(rows))
    for number in np.flatnonzero(np.diff(bounds)):
        window = int(starts[number])
        yield window, int(bounds[number]), rows[bounds[number] : bounds[number + 1]] - np.uint32(window)
