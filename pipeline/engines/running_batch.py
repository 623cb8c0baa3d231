"""Continuous batching: rows join and leave between steps, and a prefix that the cache holds is not computed again."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from pipeline.engines.likelihood import Ids, Logits
from pipeline.engines.memory import ran_out_of_memory
from pipeline.engines.slots import Feed, Slots
from pipeline.errors import brief
from pipeline.generation.options import Draw, likeliest

log = logging.getLogger(__name__)

Tokens = NDArray[np.int64]

NOTHING: Tokens = np.zeros(0, np.int64)
#: The fewest tokens that are worth a copy from another slot, and a step's wait for another row to compute them.
WORTH_A_COPY, WORTH_A_WAIT = 4, 16


@dataclass(eq=False)
class Row:
    prompt: Ids
    #: The most tokens to make. They and the prompt fit in the context together.
    count: int
    #: Picks the next token from logits that are valid only during the call. None takes the likeliest.
    choose: Callable[[Logits], int] | None = None
    #: Whether it may start from what other rows have computed. A benchmark's rows may not.
    reuses: bool = True
    #: If `choose` only samples: its draw, given the number of tokens made.
    draw: Callable[[int], Draw] | None = None
    #: It was in a step that failed.
    runs_alone: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.length, self.room = len(self.prompt), len(self.prompt) + self.count
        self._tokens = np.zeros(self.room, np.int64)
        self._tokens[: self.length] = self.prompt

    @property
    def tokens(self) -> Tokens:
        """The prompt and the reply so far."""
        return self._tokens[: self.length]

    def add(self, token: int) -> None:
        self._tokens[self.length] = token
        self.length += 1


@dataclass
class _Slot:
    row: Row | None = None
    #: The tokens in its cache. They stay when the row leaves.
    held: Tokens = field(default_factory=NOTHING.copy)
    #: Whether they have given a token. Until then they may hold NaN, so no other row starts from them.
    is_sound: bool = True
    #: How many of them another row may start from: those read as a prompt. A decoding step rounds in another way.
    offered: int = 0


class RunningBatch:
    """Rows start in their order of arrival. The cache has at most `budget` tokens, unless one row alone needs more."""

    def __init__(self, cache: Slots, most_rows: int, budget: int) -> None:
        self.most_rows, self.budget = most_rows, budget
        self._cache, self._length = cache, 0
        self._slots: list[_Slot] = []
        self._waiting: deque[Row] = deque()
        #: The steps since the last that read a prompt.
        self._decoding_for = 0
        #: After a step ran out of memory, the most rows until the batch is empty or a row fails alone.
        self._fitting: int | None = None

    def __len__(self) -> int:
        return len(self._waiting) + len(self.running)

    @property
    def running(self) -> list[Row]:
        return [slot.row for slot in self._slots if slot.row]

    def add(self, row: Row) -> None:
        if self._fitting and not len(self):
            self._fitting = None
        self._waiting.append(row)

    def remove(self, row: Row) -> None:
        """Take a row out before its `count` is reached. One that has left already is passed over."""
        if row in self._waiting:
            self._waiting.remove(row)
        for slot in self._slots:
            if slot.row is row:
                slot.row = None

    def step(self) -> dict[Row, int | Exception | None]:
        """For each row that took part: its new token, why it failed, or None while its prompt is being read.

        A row leaves with its last token, or when it fails.
        """
        joining = self._joining()
        if not (rows := [*self.running, *joining]):
            return {}
        try:
            if not self._make_room(rows):
                self._waiting.extendleft(reversed(rows))
                return {}
            self._seat(joining)
            feeds = self._feeds(seated := self._slots[: len(rows)])
            outputs = iter(self._cache.forward(feeds))
        except Exception as error:
            return self._after_failure(rows, error)
        self._decoding_for = 0 if any(len(feed.tokens) > 1 for feed in feeds) else self._decoding_for + 1
        made: dict[Row, int | Exception | None] = {}
        for slot, feed in zip(seated, feeds, strict=True):
            row = slot.row
            assert row
            slot.held, slot.is_sound = row.tokens[: feed.start + len(feed.tokens)], False
            made[row] = self._choose(slot, row, next(outputs)) if feed.wants_logits else None
        return made

    def _joining(self) -> list[Row]:
        """Take the waiting rows that there is room for, in the cache and in this step."""
        rows, joining = self.running, list[Row]()
        unread = {slot.row: slot.row.length - len(slot.held) for slot in self._slots if slot.row and not slot.is_sound}
        if rows and not unread and self._decoding_for < self._cache.steps_between_joins:
            return []
        while self._waiting and sum(unread.values()) < self._cache.prefill_tokens:
            together = [*rows, *joining, row := self._waiting[0]]
            if len(together) > (1 if together[0].runs_alone or row.runs_alone else self._most_beside(together)):
                break
            known = max(self._reusable(row), default=0)
            if row.reuses and any(_shared(row, other.tokens) >= known + WORTH_A_WAIT for other in unread):
                break
            unread[row] = row.length - known
            joining.append(self._waiting.popleft())
        return joining

    def _most_beside(self, rows: list[Row]) -> int:
        most, now = self._shape(rows)[0], len(self._slots)
        # A few more slots do not pay for reading the rows in flight again.
        return now if now < most < 2 * now and self.running and not self._cache.can_keep(most) else most

    def _shape(self, rows: list[Row]) -> tuple[int, int]:
        """The most slots that are allowed beside these rows, and the length that they need."""
        step = self._cache.length_step
        length = -(-max(row.room for row in rows) // step) * step
        return max(1, min(self._fitting or self.most_rows, self.most_rows, self.budget // length)), length

    def _make_room(self, rows: list[Row]) -> bool:
        """False if the cache had to be emptied, and so no row has a slot."""
        most, length = self._shape(rows)
        is_tainted = any(not (slot.row or slot.is_sound) for slot in self._slots)
        if len(rows) <= len(self._slots) and length <= self._length and not is_tainted:
            return True
        # A power of two, so that a cache grows only a few times and a lone row gets a small one.
        wanted = max(len(self._slots), 1 << (len(rows) + len(self._waiting) - 1).bit_length())
        count = max(len(rows), most if 2 * wanted > most else wanted)
        if count * self._length <= self.budget:
            length = max(length, self._length)
        useful = [at for at, slot in enumerate(self._slots) if slot.row or (slot.is_sound and len(slot.held))]
        keeps = self._cache.can_keep(count)
        kept = sorted(useful, key=lambda at: not self._slots[at].row)[:count] if keeps else []
        slots = [self._slots[at] for at in kept]
        for slot in slots:
            slot.held = slot.held[:length]
        self._cache.resize(count, length, [(at, len(slot.held)) for at, slot in zip(kept, slots, strict=True)])
        self._slots, self._length = slots + [_Slot() for _ in range(count - len(slots))], length
        return keeps

    def _seat(self, joining: list[Row]) -> None:
        """Give each new row the first free slot, and close the gaps that are left with the last rows."""
        slots, count = self._slots, len(self.running) + len(joining)
        free = (at for at in range(count) if not slots[at].row)
        for row in joining:
            at, shared = next(free), self._reusable(row)
            known = shared[at]
            if max(shared) >= known + WORTH_A_COPY:
                self._cache.copy(shared.index(known := max(shared)), at, known)
            slots[at] = _Slot(row, row.tokens[:known], offered=len(row.prompt) - 1)
        for last in range(count, len(slots)):
            if (slot := slots[last]).row:
                self._cache.copy(last, at := next(free), len(slot.held))
                slots[at], slots[last] = slot, replace(slot, row=None) if slot.is_sound else _Slot()

    def _reusable(self, row: Row) -> list[int]:
        """For each slot, how many of the row's tokens it holds."""
        return [_shared(row, s.held[: s.offered]) if row.reuses and s.is_sound else 0 for s in self._slots]

    def _feeds(self, seated: list[_Slot]) -> list[Feed]:
        """Prompts share the step's tokens. One that was begun comes first, and every row gets at least one."""
        feeds, left = {}, self._cache.prefill_tokens
        for at, slot in sorted(enumerate(seated), key=lambda each: each[1].is_sound):
            row = slot.row
            assert row
            start = len(slot.held)
            end = min(row.length, start + max(1, left))
            left -= end - start if row.length - start > 1 else 0
            draw = row.draw(row.length - len(row.prompt)) if row.draw else None
            feeds[at] = Feed(row.tokens[start:end].tolist(), start, end == row.length, row.choose is None, draw)
        return [feeds[at] for at in range(len(seated))]

    def _choose(self, slot: _Slot, row: Row, output: Logits | int) -> int | Exception:
        try:
            row.add(token := output if isinstance(output, int) else (row.choose or likeliest)(output))
        except Exception as error:
            slot.row = None
            return error
        slot.row, slot.is_sound = row if row.length < row.room else None, True
        return token

    def _after_failure(self, rows: list[Row], error: Exception) -> dict[Row, int | Exception | None]:
        """Nothing is known of the cache now. The rows go on in smaller steps, which leaves the error to its cause."""
        self._slots, self._length = [], 0
        if len(rows) == 1:
            self._fitting = None
            return {rows[0]: error}
        if ran_out_of_memory(error):
            self._fitting = len(rows) // 2
            log.warning("A step of %d rows ran out of memory, so %d run at a time.", len(rows), self._fitting)
        else:
            log.warning("A step of %d rows failed, so each goes on alone: %s", len(rows), brief(error))
            for row in rows:
                row.runs_alone = True
        self._waiting.extendleft(reversed(rows))
        return {}


def _shared(row: Row, held: Tokens) -> int:
    """How many tokens both begin with. The row's last is left out, since its logits are needed."""
    length = min(row.length - 1, len(held))
    differing = np.flatnonzero(row.tokens[:length] != held[:length])
    return int(differing[0]) if len(differing) else length
