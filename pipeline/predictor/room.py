"""How large a batch the device has memory for, learnt from the batches that did not fit."""

import logging
import math
import threading
from collections.abc import Callable

from pipeline.errors import NoMemoryError

log = logging.getLogger(__name__)

#: Another program may have held the memory only for a while, so after this many batches twice the size is tried.
TRY_AGAIN_AFTER = 100


class Room:
    """A batch's size is its rows times the cost of the largest."""

    def __init__(self) -> None:
        #: The most rows that were run together, or that failed together for some other reason.
        self.most_rows = 0
        self._ceiling, self._ran_since, self._has_warned = math.inf, 0, False
        self._run_the_last_again: Callable[[], object] = lambda: None
        self._lock = threading.Lock()

    def may_hold(self, size: int) -> bool:
        return size <= self._ceiling

    def is_as_before(self) -> bool:
        """Whether the last batch that ran still fits. If so, a row that does not is itself the cause."""
        try:
            self._run_the_last_again()
        except NoMemoryError:
            return False
        self._ceiling = math.inf
        return True

    def note_tried(self, rows: int) -> None:
        with self._lock:
            self.most_rows = max(self.most_rows, rows)

    def note_ran(self, again: Callable[[], object]) -> None:
        with self._lock:
            self._run_the_last_again, self._ran_since = again, self._ran_since + 1
            if self._ran_since == TRY_AGAIN_AFTER:
                self._ceiling, self._ran_since = 2 * self._ceiling, 0

    def note_too_large(self, size: int, rows: int) -> None:
        with self._lock:
            if not self._has_warned:
                self._has_warned = True
                log.warning("A batch of %d rows ran out of memory, so batches are halved until they fit.", rows)
            self._ceiling, self._ran_since = min(self._ceiling, math.ceil(size / rows) * math.ceil(rows / 2)), 0
