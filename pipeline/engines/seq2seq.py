"""A decoder whose prompt is read by an encoder. An engine gives the logits of a step; every search is made here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.engines.decoder import Decoder, Request, Steps
from pipeline.generation.beams import BeamRules, BeamSearch, Ids, log_softmax
from pipeline.generation.logits import Logits
from pipeline.generation.options import likeliest

Sources = Sequence[Sequence[int]]
Integers = NDArray[np.int64]

#: The most candidate replies whose logits are held at once.
SCORED_REPLIES = 256


class Decoding(ABC):
    """A batch of encoded sources. Each row has as many replies in the making, its beams, and starts with one."""

    @abstractmethod
    def step(self, tokens: Integers) -> Logits:
        """Add a token to each beam of each row. The logits are rows by beams by vocabulary."""

    @abstractmethod
    def keep(self, rows: Integers, beams: Integers) -> None:
        """Go on with only these rows, in this order, and for each with copies of the beams in its row of `beams`."""


class Seq2SeqDecoder(Decoder):
    """The prompts of a request are the sources."""

    def __init__(self, start_id: int) -> None:
        self.start_id = start_id

    @abstractmethod
    def start(self, sources: Sources, count: int) -> Decoding:
        """Encode the sources, for at most `count` steps."""

    def stream(self, request: Request) -> Steps:
        decoding, rows = self.start(request.prompts, request.count), list(range(len(request.prompts)))
        made = dict.fromkeys(rows, self.start_id)
        choose = request.choose or (lambda _, logits: likeliest(logits))
        for _ in range(request.count):
            kept = _closed_up([row not in request.finished for row in rows])
            if not kept:
                return
            if len(kept) < len(rows):
                decoding.keep(np.array(kept), np.zeros((len(kept), 1), np.int64))
                rows = [rows[place] for place in kept]
            logits = decoding.step(np.array([[made[row]] for row in rows]))
            made = {row: choose(row, each[0]) for row, each in zip(rows, logits, strict=True)}
            yield made

    def search(self, sources: Sources, rules: BeamRules) -> list[Ids]:
        """The best reply to each source that beam search finds."""
        searches = going = [BeamSearch(rules) for _ in sources]
        decoding, tokens = self.start(sources, rules.count), np.full((len(sources), 1), self.start_id)
        while True:
            parents = [each.advance(logits) for each, logits in zip(going, decoding.step(tokens), strict=True)]
            if not (kept := _closed_up(list(map(bool, parents)))):
                return [each.best for each in searches]
            going = [going[place] for place in kept]
            decoding.keep(np.array(kept), _filled([parents[place] for place in kept]))
            tokens = _filled([[reply[-1] for reply in each.running] for each in going])

    def score(self, prompts: Sources, replies: Sequence[Sources]) -> list[list[float]]:
        size = max(1, SCORED_REPLIES // max(map(len, replies)))
        parts = (slice(first, first + size) for first in range(0, len(prompts), size))
        return [totals for part in parts for totals in self._score(prompts[part], replies[part])]

    def _score(self, sources: Sources, replies: Sequence[Sources]) -> list[list[float]]:
        """Each source is encoded once, and each distinct beginning of its replies is one beam."""
        totals = [[0.0] * len(each) for each in replies]
        longest = max(len(reply) for each in replies for reply in each)
        decoding, tokens = self.start(sources, longest), np.full((len(sources), 1), self.start_id)
        beams: dict[int, dict[Ids, int]] = {row: {(): 0} for row in range(len(sources))}
        for length in range(longest):
            following: dict[int, dict[Ids, int]] = {row: {} for row in beams}
            for row, logits in zip(beams, decoding.step(tokens), strict=True):
                scores = log_softmax(logits[: len(beams[row])])
                for number, reply in enumerate(replies[row]):
                    if length < len(reply):
                        totals[row][number] += float(scores[beams[row][tuple(reply[:length])], reply[length]])
                    if length + 1 < len(reply):
                        following[row].setdefault(tuple(reply[: length + 1]), len(following[row]))
            if kept := [place for place, row in enumerate(beams) if following[row]]:
                following = {row: starts for row, starts in following.items() if starts}
                parents = [[beams[row][start[:-1]] for start in starts] for row, starts in following.items()]
                decoding.keep(np.array(kept), _filled(parents))
                beams, tokens = following, _filled([[start[-1] for start in each] for each in following.values()])
        return totals


def padded(sources: Sources, pad_id: int = 0) -> tuple[Integers, NDArray[np.bool_]]:
    """The sources' ids, padded on the right, and which of them are real."""
    lengths = np.array([len(source) for source in sources])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(is_real.shape, pad_id, np.int64)
    ids[is_real] = np.concatenate(sources)
    return ids, is_real


def _closed_up(stays: Sequence[bool]) -> list[int]:
    """The places that stay. The last ones fill the gaps, so that few rows of a cache have to move."""
    count = sum(stays)
    last = (place for place in range(count, len(stays)) if stays[place])
    return [place if stays[place] else next(last) for place in range(count)]


def _filled(rows: Sequence[list[int]]) -> Integers:
    """Rows of one length. A row with fewer beams than the others repeats its last, whose logits nobody reads."""
    width = max(map(len, rows))
    return np.array([row + row[-1:] * (width - len(row)) for row in rows], np.int64)
