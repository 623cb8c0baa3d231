"""How large a batch the device has memory for, learnt from the batches that did not fit."""

import logging
import math
import threading

log = logging.getLogger(__name__)

#: Another program may have held the memory only for a while, so after this many batches twice the size is tried.
TRY_AGAIN_AFTER = 100


class Room:
    """A batch's size is its rows times the cost of the largest."""

    def __init__(self) -> None:
        #: The most rows that were run together, or that failed together for some other reason.
        self.most_rows = 0
        self._ceiling, self._largest_that_ran, self._ran_since = math.inf, 0, 0
        self._lock = threading.Lock()

    def may_hold(self, size: int) -> bool:
        return size <= self._ceiling

    def has_held(self, size: int) -> bool:
        return size <= self._largest_that_ran

    def note_tried(self, rows: int) -> None:
        with self._lock:
            self.most_rows = max(self.most_rows, rows)

    def note_ran(self, size: int) -> None:
        with self._lock:
            self._largest_that_ran, self._ran_since = max(self._largest_that_ran, size), self._ran_since + 1
            if self._ran_since == TRY_AGAIN_AFTER:
                self._ceiling, self._ran_since = 2 * self._ceiling, 0

    def note_too_large(self, size: int, rows: int) -> None:
        with self._lock:
            if self._ceiling == math.inf:
                log.warning("A batch of %d rows ran out of memory, so batches are halved until they fit.", rows)
            self._ceiling, self._ran_since = min(self._ceiling, math.ceil(size / rows) * math.ceil(rows / 2)), 0
