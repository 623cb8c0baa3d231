"""What an engine implements for continuous batching: a cache with one slot for each row in flight.

`RunningBatch` decides which row has which slot, what is copied, and how large the cache may be.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.engines.likelihood import Ids, Logits
from pipeline.generation.options import Draw


class Feed(NamedTuple):
    """One slot's part in a step: some of a prompt, or the token that was chosen last."""

    #: At least one.
    tokens: Ids
    #: The position of the first. The slot holds at least so many tokens, and any further ones are dropped.
    start: int
    #: Whether a token is chosen after these. If not, more of the prompt follows.
    wants_logits: bool
    #: Whether that token is simply the likeliest.
    is_greedy: bool
    #: If that token is sampled from the logits as they are: how.
    draw: Draw | None = None


class Slots(ABC):
    """There are none until the first `resize`. Calls come one at a time, though not always from the same thread."""

    #: A slot's length is a multiple of this, so it may exceed the model's context. No position does.
    length_step = 64
    #: The most prompt tokens in a step. The rows that are decoding wait for them.
    prefill_tokens = 512
    #: Where a step with a prompt in it is much slower than one without: how many of those new rows wait for.
    steps_between_joins = 0

    def can_keep(self, count: int) -> bool:
        """Whether `resize` to so many slots can keep anything. If not, the rows in flight are read again."""
        return True

    @abstractmethod
    def resize(self, count: int, length: int, kept: Sequence[tuple[int, int]]) -> None:
        """Replace the cache by `count` slots of `length` tokens.

        If `kept[i]` is `(slot, n)`, the new slot i holds the first n tokens of that old slot. Nothing else survives,
        not even under a mask, since this is also how a failed row's NaN is cleared.
        """

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Make `target` hold the first `length` tokens of `source`. A `forward` follows before any `resize`."""

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits | int]:
        """Add `feeds[i]` to slot i. The slots after the last feed keep what they hold.

        Returns the last token's logits for each feed that wants them, valid until the next call. For a greedy feed
        it may return the likeliest token instead, if that token's score is finite. So it may for a feed with a `draw`,
        if it does so for all of them.
        """
