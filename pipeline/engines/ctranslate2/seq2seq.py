"""An encoder-decoder model on CTranslate2, which runs whole searches and cannot be stepped.

Its own greedy search serves where no rule applies. Its beams and bans differ from transformers', so ours are used for
the rest: it is asked for the logits along its greedy path, and asked again from wherever a reply leaves that path.
"""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any

import ctranslate2
import numpy as np

from pipeline.engines.base import Target
from pipeline.engines.ctranslate2.runtime import open_model
from pipeline.engines.decoder import Request, Steps
from pipeline.engines.seq2seq import Decoding, Integers, Seq2SeqDecoder, Sources
from pipeline.errors import RunError
from pipeline.generation.beams import BeamRules, Ids
from pipeline.generation.logits import Logits
from pipeline.generation.options import NOT_FINITE
from pipeline.models.model import Model

log = logging.getLogger(__name__)

#: How far the greedy path is followed past a reply so far: as far again as its length, within these.
LEAST_AHEAD, MOST_AHEAD = 8, 32
#: The most replies in one call that returns logits, which it does for every token from the start.
REPLAYED_ROWS = 16
#: An id that no model gives.
NO_END = [2**31 - 1]
SLOW_BEAMS = (
    "ctranslate2 follows the model's beams exactly only by starting over for each. engine=onnxruntime is far faster."
)


class CTranslate2Seq2Seq(Seq2SeqDecoder):
    def __init__(self, model: Model, start_id: int, end_ids: Sequence[int], target: Target) -> None:
        super().__init__(start_id)
        self._model = open_model(ctranslate2.Translator, model, target)
        self._end_ids, self._has_warned = list(end_ids), False

    def start(self, sources: Sources, count: int) -> Decoding:
        return _Replayed(self._model, sources, count)

    def stream(self, request: Request) -> Steps:
        return super().stream(request) if request.choose else self._greedy(request)

    def search(self, sources: Sources, rules: BeamRules) -> list[Ids]:
        if not self._has_warned:
            self._has_warned = True
            log.warning(SLOW_BEAMS)
        return super().search(sources, rules)

    def score(self, prompts: Sources, replies: Sequence[Sources]) -> list[list[float]]:
        totals = []
        for prompt, candidates in zip(prompts, replies, strict=True):
            results = self._model.score_batch(
                _named([prompt] * len(candidates)), _named(candidates), max_input_length=0, max_batch_size=REPLAYED_ROWS
            )
            # It scores an end token of its own after each reply.
            totals.append([math.fsum(result.log_probs[:-1]) for result in results])
        if any(math.isnan(total) for each in totals for total in each):
            raise RunError(NOT_FINITE)
        return totals

    def close(self) -> None:
        self._model.unload_model()

    def _greedy(self, request: Request) -> Steps:
        """Its own search, on another thread, which hands over each token as it is made."""
        made: SimpleQueue[tuple[int, int, float, bool] | None] = SimpleQueue()
        closed = Event()

        def take(step: Any) -> bool:
            is_last = bool(step.is_last) or closed.is_set() or step.batch_id in request.finished
            made.put((step.batch_id, step.token_id, step.log_prob, is_last))
            return is_last

        ends = NO_END if request.past_the_end else self._end_ids or NO_END
        settings = _settings(request.count, ends) | {"callback": take, "return_scores": True}
        with ThreadPoolExecutor(1) as pool:
            search = pool.submit(self._model.translate_batch, _named(request.prompts), **settings)
            search.add_done_callback(lambda _: made.put(None))
            try:
                step, going, ended = {}, len(request.prompts), 0
                for row, token, score, is_last in iter(made.get, None):
                    if not math.isfinite(score):
                        raise RunError(NOT_FINITE)
                    step[row], ended = token, ended + is_last
                    if len(step) == going:
                        yield step
                        step, going, ended = {}, going - ended, 0
                search.result()
            finally:
                closed.set()


class _Replayed(Decoding):
    def __init__(self, model: Any, sources: Sources, count: int) -> None:
        self._model, self._sources, self._count = model, list(sources), count
        #: For each row, the tokens fed to each beam, and the logits after the replies that were seen ahead.
        self._fed: list[list[Ids]] = [[()] for _ in sources]
        self._known: list[dict[Ids, Logits]] = [{} for _ in sources]

    def step(self, tokens: Integers) -> Logits:
        rows = zip(self._fed, tokens.tolist(), strict=True)
        self._fed = [[(*fed, token) for fed, token in zip(*row, strict=True)] for row in rows]
        replies = [[fed[1:] for fed in beams] for beams in self._fed]
        wanted = dict.fromkeys((row, reply) for row, beams in enumerate(replies) for reply in beams)
        missing = [(row, reply) for row, reply in wanted if reply not in self._known[row]]
        for first in range(0, len(missing), REPLAYED_ROWS):
            self._look_ahead(missing[first : first + REPLAYED_ROWS])
        logits = np.array([[self._known[row][reply] for reply in beams] for row, beams in enumerate(replies)])
        length = len(replies[0][0])
        for row, beams in enumerate(replies):
            ahead = self._known[row].items()
            self._known[row] = {reply: each for reply, each in ahead if len(reply) > length and reply[:length] in beams}
        return logits

    def keep(self, rows: Integers, beams: Integers) -> None:
        self._fed = [[self._fed[row][beam] for beam in kept] for row, kept in zip(rows, beams, strict=True)]
        self._sources, self._known = [self._sources[row] for row in rows], [self._known[row] for row in rows]

    def _look_ahead(self, missing: Sequence[tuple[int, Ids]]) -> None:
        length = len(missing[0][1])
        count = min(self._count, length + min(max(length, LEAST_AHEAD), MOST_AHEAD))
        results = self._model.translate_batch(
            _named([self._sources[row] for row, _ in missing]),
            _named([reply for _, reply in missing]) if length else None,
            return_logits_vocab=True,
            **_settings(count, NO_END),
        )
        for (row, _), result in zip(missing, results, strict=True):
            path, logits = tuple(map(int, result.hypotheses[0])), result.logits[0]
            self._known[row] |= {path[:end]: _on_the_host(logits[end]) for end in range(length, len(logits))}


def _settings(count: int, end_ids: list[int]) -> dict[str, Any]:
    lengths = {"max_input_length": 0, "min_decoding_length": 0, "max_decoding_length": count}
    return {"beam_size": 1, "end_token": end_ids, "return_end_token": True, **lengths}


def _named(rows: Sources) -> list[list[str]]:
    """In our conversion, a token's name is its id."""
    return [list(map(str, row)) for row in rows]


def _on_the_host(logits: Any) -> Logits:
    return np.array(logits.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)).ravel()
