"""Beam search for one row, step for step as transformers' `generate` does it, for any engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.errors import RunError
from pipeline.generation.logits import Logits, RowLogits
from pipeline.generation.options import NOT_FINITE
from pipeline.generation.seq2seq import Seq2SeqSettings

Ids = tuple[int, ...]


def log_softmax(logits: Logits) -> Logits:
    if not np.isfinite(best := logits.max(axis=-1, keepdims=True)).all():
        raise RunError(NOT_FINITE)
    shifted: Logits = logits - best
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


@dataclass(frozen=True)
class BeamRules:
    search: Seq2SeqSettings
    #: The model's penalties and bans. With beams they act on log-probabilities.
    settings: Mapping[str, Any]
    #: The most tokens in a reply.
    count: int
    end_ids: Sequence[int]
    #: Whether a reply is whole with its last token.
    is_whole: Callable[[Ids], bool]

    def scores(self, reply: Ids, logits: Logits) -> Logits:
        """What each next token adds to the reply's score."""
        row = RowLogits(self.settings, [self.search.decoder_start_token_id], self.count, self.end_ids)
        for token in reply:
            row.add(token)
        scores = row.processed(log_softmax(logits))
        return log_softmax(scores) if self.search.renormalize_logits else scores


class BeamSearch:
    def __init__(self, rules: BeamRules) -> None:
        self._rules = rules
        #: The replies that are still growing, the likeliest first. None are left once the search is over.
        self.running: list[Ids] = [()]
        self._totals = [np.float32(0)]
        self._finished: list[tuple[float, Ids]] = []

    @property
    def best(self) -> Ids:
        if not self._finished:
            raise RunError("The model's generation settings ban every reply. Leave some out with ignore_settings.")
        return self._finished[0][1]

    def advance(self, logits: Logits) -> list[int]:
        """Take the logits after each running reply, and return the reply that each new one continues."""
        rules, width = self._rules, self._rules.search.num_beams
        before, length = self.running, len(self.running[0]) + 1
        totals = np.concatenate(
            [rules.scores(reply, logits[beam]) + self._totals[beam] for beam, reply in enumerate(before)]
        )
        self.running, self._totals = [], []
        parents: list[int] = []
        # So many that enough go on, even if every beam could end here.
        for rank, index in enumerate(_largest(totals, max(2, 1 + len(rules.end_ids)) * width)):
            beam, token = divmod(index, logits.shape[-1])
            reply = (*before[beam], token)
            if length == rules.count or rules.is_whole(reply):
                if rank < width:
                    self._finished.append((self._penalised(totals[index], length), reply))
            elif len(parents) < width:
                self.running.append(reply)
                self._totals.append(totals[index])
                parents.append(beam)
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        if parents and not self._may_improve(length):
            self.running, parents = [], []
        return parents

    def _may_improve(self, length: int) -> bool:
        search = self._rules.search
        if len(self._finished) < search.num_beams:
            return True
        if search.early_stopping is True:
            return False
        longest = self._rules.count if search.early_stopping == "never" and search.length_penalty > 0 else length
        return self._penalised(self._totals[0], longest) > self._finished[-1][0]

    def _penalised(self, total: np.float32, length: int) -> float:
        return float(total / length**self._rules.search.length_penalty)


def _largest(scores: Logits, count: int) -> list[int]:
    """Where the largest scores are, in order, less those of banned tokens."""
    allowed = np.flatnonzero(scores > -np.inf)
    if len(allowed) > count:
        allowed = allowed[np.argpartition(scores[allowed], -count)[-count:]]
    return sorted(allowed.tolist(), key=lambda index: (-scores[index], index))
