"""Real rows as batches of tensors, for verifying, calibrating and timing a build."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.build.graph import Graph
from pipeline.build.parity import Parity
from pipeline.build.samples import Samples
from pipeline.data.arrays import copied, taken, to_arrow
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.devices.device import Device
from pipeline.errors import RequestError
from pipeline.models.model import Arrays
from pipeline.tasks.base import RowError, Task
from pipeline.tasks.batches import Encoded, filled, grouped
from pipeline.tasks.released import released_identity
from pipeline.tasks.row_keys import KEY_BYTES, row_keys

CALIBRATION_ROWS = 32
TYPICAL_AMONG = 9
TIMED_ROWS = 1024
TIMED_BYTES = 16 << 20
#: The most that is drawn from the input, in rows (unless a batch has more) and in bytes.
DRAWN_ROWS, DRAWN_BYTES = 256, 64 << 20
SKETCHED_BYTES = 4096
STRETCHES, STRETCH_ROWS = 32, 1024


class _EncodedRows:
    def __init__(self, task: Task, rows: Rows) -> None:
        self.rows, self.encoded = rows, task.encode(rows)

    @cached_property
    def checked(self) -> Encoded:
        return self.encoded.excerpts() if self.encoded.excerpts else self.encoded

    def readable(self, positions: Sequence[int]) -> list[int]:
        """Those of the rows that give tensors. A broken image shows only when it is opened; the job reports it."""
        for position in (position for position in positions if position not in self.rows.problems):
            try:
                self.encoded.feeds(np.array([position]))
            except RowError as error:
                self.rows.problems[position] = str(error)
        return [position for position in positions if position not in self.rows.problems]


@dataclass
class TaskSamples(Samples):
    """From the data, or the task's own rows. Nothing is read until a check needs it.

    Checks draw on the whole input. Calibration and timing take its first window.
    """

    task: Task
    data: Dataset | None
    #: Exact, as a benchmark runs it; None cuts batches the way predict does.
    batch_size: int | None
    max_rows: int | None
    fixed_rows: int | None
    weights: int
    answer: Callable[[Graph, Arrays], Arrays] = field()
    #: Whether checks draw on stretches of a large input, for a job in which this machine does not read all of it.
    skims: bool = False

    def __post_init__(self) -> None:
        self.origin = "data" if self.data else "built-in"
        self.skims = self.skims and self.data is not None and self.data.rows > 2 * STRETCHES * STRETCH_ROWS
        # Whole rows do not run as the batch's tensors, and exact batches would leave some out of a check.
        self.batch_size = None if self.task.times_whole_rows else self.batch_size

    def identity(self) -> Any:
        return [self.rows_identity(), self.batch_size, self.max_rows, self.fixed_rows, *["skims"] * self.skims]

    def rows_identity(self) -> Any:
        return [self.data.identity() if self.data else None, released_identity(self.task)]

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays]) -> Parity:
        return self.task.compare(expected, actual, self.origin)

    def calibration(self) -> list[Arrays]:
        chosen = self._first.readable(self._shuffled[: self._calibration_rows]) if self.data else []
        return [filled(self._first.checked.feeds(np.array([p])), self.fixed_rows) for p in chosen]

    def checks(self, rows: int, device: Device, calibrated: bool) -> list[Arrays]:
        count, start = max(rows, self.batch_size or 0), self._calibration_rows if calibrated else 0
        left_out = set(self._shuffled[:start] if start else ())
        drawn = [row for row in self._drawn if row.first not in left_out][:count]
        parts = [_EncodedRows(self.task, joined) for joined in _joined(drawn)]
        chosen = [(part.checked, positions) for part in parts if (positions := part.readable(range(len(part.rows))))]
        if not chosen:
            if not (positions := self._first.readable(self._shuffled[start : start + count])):
                raise self._nothing_to_run()
            chosen = [(self._first.checked, positions)]
        return self._batches(chosen, device)

    def further_checks(self, answers: Sequence[Arrays], device: Device) -> list[Arrays]:
        if not self.data or self.task.shows_enough(answers) or (rows := self.task.natural_rows()) is None:
            return []
        self.origin, natural = "data and built-in", _EncodedRows(self.task, rows)
        return self._batches([(natural.checked, natural.readable(range(len(rows))))], device)

    def _batches(self, chosen: Sequence[tuple[Encoded, Sequence[int]]], device: Device) -> list[Arrays]:
        if self.batch_size:
            return [batch for each in chosen for batch in _exact_batches(*each, self.batch_size)]
        batching = self.task.batching(self.weights, device, self.max_rows, self.fixed_rows)
        return [
            filled(encoded.feeds(batch), self.fixed_rows)
            for encoded, positions in chosen
            for batch in batching.split(encoded, positions)
        ]

    def timed(self, batch_size: int) -> list[Arrays]:
        """The first rows in file order, as a service would meet them, as far as a small memory allows."""
        batches: list[Arrays] = []
        size = 0
        usable = sorted(self._shuffled)[: max(TIMED_ROWS, batch_size)]
        step = max(batch_size, 16 // batch_size * batch_size)
        for start in range(0, len(usable), step):
            # A last batch that would need repeated rows is left out, unless it is the only one.
            if batches and (size >= TIMED_BYTES or len(usable) - start < batch_size):
                break
            positions = self._first.readable(usable[start : start + step])
            for batch in _exact_batches(self._first.encoded, positions, batch_size):
                batches.append(batch)
                size += sum(array.nbytes for array in batch.values())
        if not batches:
            raise self._nothing_to_run()
        return batches

    def typical_row(self) -> tuple[Arrays, int] | None:
        """The tensors and the cost of a row of middling cost, if any of the first can be run."""
        encoded = self._first.encoded
        if not (usable := self._first.readable(self._shuffled[:TYPICAL_AMONG])):
            return None
        middle = sorted(usable, key=encoded.costs.__getitem__)[len(usable) // 2]
        return encoded.feeds(np.array([middle])), max(1, int(encoded.costs[middle]))

    def first_usable(self, count: int) -> Rows:
        """Up to `count` rows of the first window that give tensors."""
        return _taken(self._first.rows, self._first.readable(self._shuffled[: 4 * count])[:count])

    @cached_property
    def _first(self) -> _EncodedRows:
        rows = next(self.data.windows()) if self.data else self.task.natural_rows()
        assert rows is not None
        return _EncodedRows(self.task, rows)

    @cached_property
    def _shuffled(self) -> list[int]:
        """The first window's usable positions, shuffled, since files are often sorted by class or length."""
        order = np.random.default_rng(0).permutation(len(self._first.encoded.costs)).tolist()
        return [position for position in order if position not in self._first.rows.problems]

    @cached_property
    def _drawn(self) -> list[Rows]:
        """Single rows, all different, from anywhere in the input: those with the lowest keys, lowest first.

        That is a fair sample which hardly changes as the input grows or is reordered. One drawn by position would
        give a build that is near a limit another verdict every night.
        """
        if not (data := self.data):
            return []
        count, kept = max(DRAWN_ROWS, (self.batch_size or 0) + CALIBRATION_ROWS), dict[bytes, Rows]()
        size, lowest_dropped = 0, b"\xff" * KEY_BYTES
        for rows in _stretches(data) if self.skims else data.windows():
            keys = row_keys(self.task, data, rows, _file_sketch)
            candidates = np.flatnonzero((keys != b"") & (keys < lowest_dropped))
            firsts = np.unique(keys[candidates], return_index=True)[1][:count]
            for position in candidates[firsts].tolist():
                if (key := bytes(keys[position])) in kept or key >= lowest_dropped:
                    continue
                kept[key] = replace(_taken(rows, [position]), first=rows.first + position)
                size += kept[key].table.nbytes
                while len(kept) > count or (size > DRAWN_BYTES and len(kept) > 1):
                    size -= kept.pop(lowest_dropped := max(kept)).table.nbytes
        return [kept[key] for key in sorted(kept)]

    @property
    def _calibration_rows(self) -> int:
        return min(CALIBRATION_ROWS, len(self._shuffled) // 2)

    def _nothing_to_run(self) -> RequestError:
        first, problem = min(self._first.rows.problems.items())
        return RequestError(f"None of the first rows can be run. Row {self._first.rows.numbers[first] + 1}: {problem}.")


def _stretches(data: Dataset) -> Iterator[Rows]:
    """Evenly spread, from the first row to the last."""
    from pipeline.data.ranges import RangeReader, Ranges

    reader = RangeReader(Ranges(data))
    for start in np.linspace(0, data.rows - STRETCH_ROWS, STRETCHES, dtype=np.int64).tolist():
        yield from reader.read(range(start, start + STRETCH_ROWS)).in_place()


def _file_sketch(path: Path) -> tuple[int, bytes]:
    """Enough of a file to draw it by, where its digest would mean reading every file of the input once more."""
    with path.open("rb") as file:
        file.seek((size := path.stat().st_size) // 2)
        return size, file.read(SKETCHED_BYTES)


def _taken(rows: Rows, positions: Sequence[int]) -> Rows:
    """A copy of some rows, which does not keep their window in memory."""
    indices = np.array(positions, np.int64)
    try:
        table = rows.table.take(to_arrow(indices))
    except pa.ArrowNotImplementedError:
        table = copied(taken(rows.table, indices))
    return replace(rows, table=table, problems={}, picked=None)


def _joined(single: Sequence[Rows]) -> Iterator[Rows]:
    """The rows together, as far as they share a file, which decides their decimal mark and their relative paths."""
    by_file = defaultdict[tuple[Path, int], list[Rows]](list)
    for row in single:
        by_file[row.folder, row.shard].append(row)
    for rows in by_file.values():
        yield replace(rows[0], table=pa.concat_tables([row.table for row in rows]), problems={})


def _exact_batches(encoded: Encoded, positions: Sequence[int], size: int) -> Iterator[Arrays]:
    for group in grouped(encoded, positions):
        for start in range(0, max(1, len(group) - size + 1), size):
            yield filled(encoded.feeds(group[start : start + size]), size)
