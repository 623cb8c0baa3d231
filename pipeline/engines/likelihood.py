"""The log-probabilities of candidate replies: which tokens an engine must run for them, and the sums."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from pipeline.generation.options import likeliest

Ids = Sequence[int]
#: For each prompt, its candidate replies.
Candidates = Sequence[Sequence[Ids]]
Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Branch:
    """A prompt and the start of some of its replies, which one forward pass covers."""

    row: int
    prompt: tuple[int, ...]
    reply: tuple[int, ...]
    #: How many of its last positions give logits that no earlier branch of the row gives.
    wanted: int

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.reply


class Likelihoods:
    """Replies that begin alike share a branch. No reply's last token is run, since nothing follows it."""

    def __init__(self, prompts: Sequence[Ids], replies: Candidates) -> None:
        self._replies = [[tuple(reply) for reply in row] for row in replies]
        self._next: dict[tuple[int, tuple[int, ...]], dict[int, float]] = {}
        self.branches: list[Branch] = []
        for row, (prompt, own) in enumerate(zip(prompts, self._replies, strict=True)):
            # The longest come first, so that each takes in those that it begins with.
            for reply in sorted(own, key=len, reverse=True):
                if wanted := sum((row, reply[:length]) not in self._next for length in range(len(reply))):
                    self.branches.append(Branch(row, tuple(prompt), reply[:-1], wanted))
                for length, token in enumerate(reply):
                    self._next.setdefault((row, reply[:length]), {})[token] = math.nan
        # Depth first: a branch has most in common with the one before it.
        self.branches.sort(key=lambda branch: branch.tokens)
        self.longest = max(len(branch.tokens) for branch in self.branches)

    def by_row(self) -> list[list[Branch]]:
        """Each row's branches, with rows that begin alike next to each other."""
        ordered = sorted(self.branches, key=lambda branch: (branch.prompt, branch.row))
        return [list(own) for _, own in groupby(ordered, lambda branch: branch.row)]

    def read(self, branch: Branch, logits: Iterable[Logits]) -> None:
        """Take the logits at the branch's `wanted` last positions."""
        lengths = range(len(branch.reply) + 1 - branch.wanted, len(branch.reply) + 1)
        for length, scores in zip(lengths, logits, strict=True):
            self.read_at(branch, length, scores)

    def read_at(self, branch: Branch, length: int, logits: Logits) -> None:
        """Take the logits that follow this many tokens of the branch's reply."""
        best = logits[likeliest(logits)]
        log_total = math.log(np.exp(logits - best).sum(dtype=np.float64))
        following = self._next[branch.row, branch.reply[:length]]
        following.update({token: float(logits[token] - best) - log_total for token in following})

    def totals(self) -> list[list[float]]:
        return [
            [sum(self._next[row, reply[:length]][token] for length, token in enumerate(reply)) for reply in own]
            for row, own in enumerate(self._replies)
        ]
