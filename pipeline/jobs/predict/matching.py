"""Which rows are equal to which, found from their keys without holding all of those in memory."""

import math
import shutil
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

ENTRY = np.dtype([("key", "S16"), ("row", np.uint32)])
KEYS_AT_ONCE = 1 << 17
# Each share takes a pass over all keys, so beyond 8 million rows the shares grow instead.
MOST_SHARES = 64

#: Sorted. Each is a row that has a result, shifted up by 32 bits, and a row that takes it.
Pairs = NDArray[np.uint64]


class KeyFile:
    """Rows' keys in a scratch file. The empty key matches nothing."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0

    def add(self, keys: NDArray[np.bytes_], rows: NDArray[np.int64]) -> None:
        entries = np.empty(len(keys), ENTRY)
        entries["key"], entries["row"] = keys, rows
        self._file.write(entries.tobytes())
        self.count += len(keys)

    def read(self, start: int, count: int) -> NDArray[np.void]:
        self._file.seek(start * ENTRY.itemsize)
        return np.frombuffer(self._file.read(count * ENTRY.itemsize), ENTRY)

    def copy_to(self, file: IO[bytes]) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)

    def share(self, number: int, shares: int) -> Iterator[NDArray[np.void]]:
        """One of so many shares of the entries. Equal keys fall in the same one."""
        for start in range(0, self.count, KEYS_AT_ONCE):
            entries = self.read(start, KEYS_AT_ONCE)
            leading = entries["key"].astype("S4").view(np.uint32)
            yield entries[(leading % shares == number) & (entries["key"] != b"")]


def match(own: KeyFile, earlier: KeyFile) -> tuple[Pairs, Pairs]:
    """The rows that equal an earlier output's, and of the rest those that equal one before them."""
    reused, repeated = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
    for number in range(shares := min(MOST_SHARES, math.ceil((own.count + earlier.count) / KEYS_AT_ONCE))):
        old = list(earlier.share(number, shares))
        both, start = np.concatenate([*old, *own.share(number, shares)], dtype=ENTRY), sum(map(len, old))
        _, firsts, groups = np.unique(both["key"], return_index=True, return_inverse=True)
        first = firsts[groups[start:]]
        pairs = both["row"][first].astype(np.uint64) << np.uint64(32) | both["row"][start:]
        reused.append(pairs[first < start])
        repeated.append(pairs[(first >= start) & (first != np.arange(start, len(both)))])
    return _sorted(reused), _sorted(repeated)


def sources(pairs: Pairs) -> NDArray[np.uint32]:
    return (pairs >> np.uint64(32)).astype(np.uint32)


def targets(pairs: Pairs) -> NDArray[np.uint32]:
    return pairs.astype(np.uint32)


def with_sources(pairs: Pairs, first: int, last: int) -> Pairs:
    start, end = pairs.searchsorted(np.array([first << 32, last + 1 << 32], np.uint64))
    return pairs[start:end]


def _sorted(parts: list[Pairs]) -> Pairs:
    pairs = np.concatenate(parts)
    pairs.sort()
    return pairs
