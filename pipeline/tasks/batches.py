"""Cut a window of rows into batches that waste little on padding."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.devices.device import Device, DeviceType
from pipeline.models.model import Arrays

Positions = NDArray[np.intp]
#: For each thing that is read of a row, its value in each row. A `Path` stands for that file's content.
RowContent = list[Sequence[Any]]

# On a CPU, a batch's activations should stay in the cache. An accelerator wants to be kept full.
CPU_TOKEN_BUDGET = 256
ACCELERATOR_TOKEN_BUDGET = 16_384
# For a very small model, the cost of a call outweighs the work in it.
SMALL_MODEL_WEIGHTS = 1_000_000
SMALL_MODEL_TOKEN_BUDGET = 4096
ROWS_PER_STREAM = 16


@dataclass
class Encoded:
    """A window of rows, ready to be cut into batches. Rows that cannot run are in `Rows.problems`."""

    #: The work in each row, in tokens or their equivalent. A batch costs its largest row times its length.
    costs: NDArray[np.int64]
    #: The model's inputs for the rows at these positions. May raise `RowError`.
    feeds: Callable[[Positions], Arrays]
    #: Only rows with equal keys can share a batch; None lets any.
    groups: Sequence[Hashable] | None = None
    truncated: NDArray[np.bool_] | None = None
    #: Where a row may be of any length: the same rows cut short, so that a long one costs a check no more.
    excerpts: "Callable[[], Encoded] | None" = None
    #: `feeds` for a graph that scales pixels itself.
    feeds_in_bytes: Callable[[Positions], Arrays] | None = None


@dataclass(frozen=True)
class Batching:
    budget: int
    max_rows: int | None = None
    #: The model takes this many rows and no other number.
    fixed_rows: int | None = None
    #: A batch takes seconds and next to no preparing, so no thread is set aside for that, and idle threads may spin.
    is_slow: bool = False
    #: With fewer rows than this for each stream, more threads only cost time.
    rows_per_stream: int = ROWS_PER_STREAM
    #: Of one batch, in the budget's units. A large batch would otherwise pad its short rows to its longest.
    most_padding: int | None = None

    @classmethod
    def for_model(cls, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> "Batching":
        on_cpu = SMALL_MODEL_TOKEN_BUDGET if weights < SMALL_MODEL_WEIGHTS else CPU_TOKEN_BUDGET
        return cls(on_cpu if device.type is DeviceType.CPU else ACCELERATOR_TOKEN_BUDGET, max_rows, fixed_rows)

    def shared_by(self, streams: int, rows: int) -> "Batching":
        """Slow batches made small enough that every stream gets as many of them."""
        if not (self.is_slow and self.max_rows and streams > 1 and rows):
            return self
        return replace(self, max_rows=math.ceil(rows / streams / math.ceil(rows / streams / self.max_rows)))

    def split(self, encoded: Encoded, positions: Iterable[int]) -> Iterator[Positions]:
        """The batches. The longest rows come first, so that the short ones at the end even out the streams."""
        for group in grouped(encoded, positions):
            ordered = group[np.argsort(-encoded.costs[group], kind="stable")] if len(group) > 1 else group
            while len(ordered):
                affordable = self.fixed_rows or max(1, self.budget // max(1, int(encoded.costs[ordered[0]])))
                count = min(affordable, self.max_rows or affordable)
                if self.most_padding:
                    padding = np.cumsum(encoded.costs[ordered[0]] - encoded.costs[ordered[:count]])
                    count = int(padding.searchsorted(self.most_padding, "right"))
                yield ordered[:count]
                ordered = ordered[count:]


def grouped(encoded: Encoded, positions: Iterable[int]) -> list[Positions]:
    if not encoded.groups:
        return [listed] if len(listed := np.fromiter(positions, np.intp)) else []
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position in positions:
        groups[encoded.groups[position]].append(position)
    return [np.array(members) for members in groups.values()]


def filled(feeds: Arrays, rows: int | None) -> Arrays:
    """Repeat rows until a batch has the size that the model insists on."""
    if rows is None:
        return feeds
    return {name: array[np.arange(rows) % len(array)] if array.ndim else array for name, array in feeds.items()}
