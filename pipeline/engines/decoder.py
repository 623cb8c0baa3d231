"""What an engine implements to generate text. It sees token ids only: no text, no stop strings, no clock."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby

from pipeline.engines.likelihood import Branch, Candidates, Ids, Likelihoods, Logits
from pipeline.engines.placement import Placement
from pipeline.engines.slots import Slots
from pipeline.generation.options import Choose
from pipeline.generation.prefix import shared_length

#: A stream of decoding steps. Each holds the new token of each row that took part.
Steps = Generator[dict[int, int], None, None]
#: The most candidate replies that are forced through `stream` at once.
FORCED_ROWS = 32


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Sequence[int]]
    #: How many tokens to make for each row. The longest prompt and these fit in the context together.
    count: int
    #: Picks each next token from the model's own logits, not from log-probabilities.
    #: None leaves it to the runtime to take the likeliest.
    choose: Choose | None = None
    #: Whether to make all `count` tokens, as a benchmark needs, even if the model would end its text sooner.
    past_the_end: bool = False
    #: The rows that the caller needs no more of, added as it reads. An engine may stop working on those.
    finished: set[int] = field(default_factory=set)


class Decoder(ABC):
    """One language model, opened. It serves one request at a time."""

    #: The thread count that the runtime reports, where it has one to report.
    threads: int | None = None
    placement: Mapping[str, int] = {}
    #: On an accelerator, what runs there and what does not, if the runtime tells.
    operators: Placement | None = None
    #: Seconds spent capturing CUDA graphs so far, for an engine that does.
    compile_s: float | None = None

    @abstractmethod
    def stream(self, request: Request) -> Steps:
        """Start from an empty cache, and yield each step once its tokens are on the host."""

    def slots(self) -> Slots | None:
        """A cache for continuous batching, or None if this engine or model has none. It is cheap until it is resized.

        `stream` and `score` may destroy it, so after either the caller asks for a new one.
        """
        return None

    def score(self, prompts: Sequence[Ids], replies: Candidates) -> list[list[float]]:
        """For each prompt, the log-probability of each of its candidate replies, from the model's own logits.

        This default forces each reply through `stream`. An engine that can keep a prefix's cache does better.
        """
        table = Likelihoods(prompts, replies)
        ordered = sorted(table.branches, key=lambda branch: len(branch.reply))
        for _, group in groupby(ordered, lambda branch: len(branch.reply)):
            alike = list(group)
            for start in range(0, len(alike), FORCED_ROWS):
                self._force(table, alike[start : start + FORCED_ROWS])
        return table.totals()

    def device_bytes(self) -> int | None:
        """The most device memory held so far, if the runtime knows."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Release what dropping the object would not."""

    def _force(self, table: Likelihoods, branches: Sequence[Branch]) -> None:
        lengths = [0] * len(branches)

        def force(row: int, logits: Logits) -> int:
            branch, length = branches[row], lengths[row]
            table.read_at(branch, length, logits)
            lengths[row] += 1
            return branch.reply[length] if length < len(branch.reply) else 0

        request = Request([branch.prompt for branch in branches], len(branches[0].reply) + 1, force, past_the_end=True)
        with closing(self.stream(request)) as steps:
            for _ in steps:
                pass


class RewindingDecoder(Decoder):
    """It scores on one sequence, whose cache it cuts back to what the next branch shares, from call to call too."""

    #: The tokens that this cache begins with.
    _held: Ids = ()
    #: A row takes up the cache only at a multiple of this. If `extend` cuts its calls there too, a row's arithmetic is
    #: the same whatever ran before it.
    block = 1

    @abstractmethod
    def rewind(self, length: int, room: int) -> bool:
        """Cut the cache to `length` tokens, with room for `room` in all. Where it cannot, empty it and return False."""

    @abstractmethod
    def extend(self, tokens: Ids, start: int, wanted: int) -> Iterable[Logits]:
        """Add tokens to the `start` in the cache, and give the logits of the `wanted` last, each valid in its turn."""

    def score(self, prompts: Sequence[Ids], replies: Candidates) -> list[list[float]]:
        table = Likelihoods(prompts, replies)
        for branches in table.by_row():
            prompt = branches[0].prompt
            kept = shared_length(self._held, prompt[:-1]) // self.block * self.block
            # After a failure, nothing is known of the cache.
            self._held = before = prompt[:0]
            for branch in branches:
                tokens = branch.tokens
                if before:
                    kept = min(shared_length(before, tokens), len(tokens) - branch.wanted)
                kept *= self.rewind(kept, table.longest)
                table.read(branch, self.extend(tokens[kept:], kept, branch.wanted))
                before = tokens
            self._held = prompt[:-1]
        return table.totals()
