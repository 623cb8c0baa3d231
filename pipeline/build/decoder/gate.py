"""Teacher forcing: a build decodes as it will in the job, but is fed a passage's own next token at each step."""

import logging
import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.build.decoder.graph import DecoderBuild
from pipeline.build.decoder.in_flight import Entry
from pipeline.build.decoder.seq2seq import settings_of
from pipeline.build.parity import Quality
from pipeline.cache.store import cached_fact, key_of
from pipeline.devices.cpu import cpu_flags
from pipeline.engines.decoder import Request
from pipeline.engines.placement import Placement
from pipeline.engines.running_batch import Row
from pipeline.errors import RunError
from pipeline.generation.logits import with_settings
from pipeline.generation.vocabulary import passages

log = logging.getLogger(__name__)

GATE_VERSION = 1
# Raise this when only an accelerator's way of decoding changes.
ACCELERATOR_VERSION = 1
#: The lengths of the prompts. They are unequal, so that padding is checked too.
PROMPT_TOKENS = (16, 24)
PREDICTED_TOKENS = 64
#: The same for an encoder-decoder model.
SOURCE_TOKENS, REPLY_TOKENS = (32, 48), 32

#: Prompts, and the tokens to be predicted after each.
Cases = tuple[list[list[int]], list[list[int]]]


@dataclass(frozen=True)
class ForcedDecoding:
    #: For each passage, the likeliest token at each step.
    likeliest: list[list[int]]
    #: The mean negative log-likelihood of the passages' own tokens.
    loss: float
    operators: dict[str, Any] | None
    is_continuous: bool = False


def judge(
    build: DecoderBuild, reference: DecoderBuild | None, cases: Cases | None = None
) -> tuple[Quality, Placement | None]:
    prompts, truths = cases or continuations(build)
    ours = _forced(build, prompts, truths, as_a_job=not build.vocabulary.seq2seq)
    # A benchmark and `generate` take `stream`, so both ways are judged, and the worse counts.
    ways = [ours, *([_forced(build, prompts, truths)] if ours.is_continuous else [])]
    tokens, operators = sum(map(len, ours.likeliest)), Placement(**ours.operators) if ours.operators else None
    loss = max(way.loss for way in ways)
    if reference is None:
        return Quality(math.exp(loss), tokens), operators
    theirs = _forced(reference, prompts, truths)
    agreement = min(float(np.mean(np.equal(way.likeliest, theirs.likeliest))) for way in ways)
    return Quality(math.exp(loss), tokens, agreement, math.exp(theirs.loss), math.exp(loss - theirs.loss)), operators


def continuations(build: DecoderBuild) -> Cases:
    """The start of each passage, and how it goes on."""
    words = build.vocabulary
    encoded = (words.prompt_ids(text, chat=False, system=None) for text in passages())
    # A runtime may stop at an end token, even one that it was forced to take.
    texts = [[first, *(id_ for id_ in rest if id_ not in words.end_ids)][: build.context] for first, *rest in encoded]
    shortest = min(map(len, texts))
    cuts = [min(PROMPT_TOKENS[row % len(PROMPT_TOKENS)], shortest // 2) for row in range(len(texts))]
    count = min(PREDICTED_TOKENS, shortest - max(cuts))
    pairs = list(zip(texts, cuts, strict=True))
    return [text[:cut] for text, cut in pairs], [text[cut : cut + count] for text, cut in pairs]


def own_replies(source: DecoderBuild, most: int) -> Cases:
    """The start of each passage, and the source model's reply. A translator or a summariser continues no text."""
    words, prompts, count = source.vocabulary, [], min(REPLY_TOKENS, most)
    for row, text in enumerate(passages()):
        ids = words.prompt_ids(text, chat=False, system=None)
        prompts.append([*ids[:-1][: min(SOURCE_TOKENS[row % len(SOURCE_TOKENS)], source.context) - 1], ids[-1]])

    first = _forced_first(source)

    def reply() -> list[list[int]]:
        # So that each reply has its whole length, and is not one phrase over and over.
        rules = {"suppress_tokens": words.end_ids, "no_repeat_ngram_size": 2}
        starts = [[settings_of(words).decoder_start_token_id]] * len(prompts)
        with source.open() as graph:
            request = Request(prompts, count, with_settings(None, rules | first, starts, count))
            steps = list(graph.checked_steps(request))
        return [[step[row] for step in steps] for row in range(len(prompts))]

    return prompts, cached_fact(key_of("replies", GATE_VERSION, source.identity(), prompts, count, first), reply)


def _forced_first(build: DecoderBuild) -> dict[str, Any]:
    """An encoder-decoder model's forced first token. It writes nonsense without it, and nobody reads its own guess."""
    words, key = build.vocabulary, "forced_bos_token_id"
    return {key: words.settings[key]} if words.seq2seq and key in words.settings else {}


def _forced(
    build: DecoderBuild, prompts: list[list[int]], truths: list[list[int]], as_a_job: bool = False
) -> ForcedDecoding:
    """A job takes the running batch where there is one. A source takes `stream`, which is its library's own way."""

    def measure() -> dict[str, Any]:
        log.info("checking %s at %s on natural text (once)", build.engine.name, build.target.precision)
        likeliest: list[list[int]] = [[] for _ in prompts]
        losses, skipped = [], len(_forced_first(build))

        @np.errstate(invalid="ignore")
        def force(row: int, logits: NDArray[np.float32]) -> int:
            truth, best = truths[row][len(likeliest[row])], int(logits.argmax())
            likeliest[row].append(best)
            if len(likeliest[row]) <= skipped:
                return truth
            log_total = math.log(np.exp(logits - logits[best]).sum(dtype=np.float64))
            losses.append(log_total + float(logits[best] - logits[truth]))
            return truth

        with build.open() as graph:
            if is_continuous := as_a_job and graph.batches_continuously:
                rows = [Row(prompt, len(truths[0]), partial(force, row)) for row, prompt in enumerate(prompts)]
                graph.run_together([Entry(row, lambda _: None, list) for row in rows])
            else:
                for _ in graph.checked_steps(Request(prompts, len(truths[0]), force)):
                    pass
        # No real model comes near this, and its exponential is still a float.
        if not (loss := float(np.mean(losses))) < 700:
            raise RunError(
                f"{build.model.name} on {build.engine.name} at {build.target.precision} gives NaN or infinite scores. "
                "Try another precision or engine."
            )
        judged = [each[skipped:] for each in likeliest]
        return asdict(ForcedDecoding(judged, loss, asdict(graph.operators) if graph.operators else None, is_continuous))

    card = [ACCELERATOR_VERSION, build.device.name, build.device.facts.driver]
    where = [*card, cpu_flags()] if build.is_accelerated else cpu_flags()
    key = key_of("forced as in a job" if as_a_job else "forced", GATE_VERSION, build.identity(), where, prompts, truths)
    return ForcedDecoding(**cached_fact(key, measure))
