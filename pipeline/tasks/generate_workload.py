"""The requests of a benchmark of generation, and the task that answers them under load."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from pipeline.build.decoder.graph import DecoderGraph
from pipeline.build.decoder.in_flight import Entry
from pipeline.build.graph import Graph
from pipeline.build.inputs import DEFAULT_SEQUENCE_LENGTH
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.engines.running_batch import Row
from pipeline.errors import RequestError
from pipeline.generation.options import Options, draws_of
from pipeline.generation.vocabulary import Vocabulary, fixed_prompts, passages
from pipeline.models.model import Arrays, Model
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Encoded
from pipeline.tasks.token_workload import TokenWorkload, request_for
from pipeline.tasks.workload import TOKEN_CLOCKS

TIMED_TOKENS, TIMED_BATCHES, MOST_TIMED_TOKENS = 32, 8, 1 << 22


def timed_lengths(asked: int | None, new: int | None, context: int, batch_size: int) -> tuple[int, int]:
    """The tokens in a timed prompt and in its reply. The defaults shrink to fit a small context."""
    new = new or max(1, min(TIMED_TOKENS, context - asked if asked else context // 2))
    prompt = asked or max(1, min(DEFAULT_SEQUENCE_LENGTH, context - new))
    if prompt + new > context:
        raise RequestError(
            f"A prompt of {prompt:,} tokens and a reply of {new:,} do not fit in a context of {context:,}. "
            "Lower data.sequence_length or task.max_new_tokens."
        )
    if (total := (prompt + new) * batch_size) > MOST_TIMED_TOKENS:
        raise RequestError(
            f"A batch would hold {total:,} tokens, and the limit is {MOST_TIMED_TOKENS:,}. Lower batch_size."
        )
    return prompt, new


def generation_workload(
    vocabulary: Vocabulary, texts: Iterable[str] | None, length: int, size: int, options: Options
) -> TokenWorkload:
    """Batches of `size` prompts of one length, cut from the data's texts or, with None, from our own."""
    prompts = np.array(fixed_prompts(vocabulary, passages() if texts is None else texts, length, size * TIMED_BATCHES))
    batches = [{"prompts": batch} for batch in np.split(prompts, TIMED_BATCHES)]
    facts: dict[str, Any] = {"source": "built-in"} if texts is None else {}
    facts |= {"prompt_tokens": length, "output_tokens": options.max_new_tokens}
    return TokenWorkload(batches, size, facts, TimedGenerate(options), options)


class TimedGenerate(Task):
    """Generation under load: every reply has its whole length, and the answer is when its tokens came."""

    name = "generate"

    def __init__(self, options: Options) -> None:
        self._options = options

    def prepare(self, model: Model, data: Dataset | None) -> None:
        """Its prompts are token ids already."""

    def encode(self, rows: Rows) -> Encoded:
        raise RequestError("A benchmark's task takes no rows. Use task=generate.")

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return outputs

    def batches_continuously(self, graph: Graph) -> bool:
        return cast(DecoderGraph, graph).batches_continuously

    def entries(self, graph: Graph, feeds: Arrays) -> list[Entry]:
        request = request_for(feeds["prompts"].tolist(), self._options)

        def entry(at: int, prompt: Sequence[int]) -> Entry:
            clocks: list[int] = []
            # The same few prompts come again and again, so a cache that knew them would flatter the engine.
            choose, draw = request.choose and partial(request.choose, at), draws_of(request.choose, at)
            row = Row(prompt, request.count, choose, reuses=False, draw=draw)
            return Entry(row, lambda _: clocks.append(time.perf_counter_ns()), lambda: {TOKEN_CLOCKS: [clocks]})

        return [entry(at, prompt) for at, prompt in enumerate(request.prompts)]

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        decoder, clocks = cast(DecoderGraph, graph), cast(Any, [[] for _ in feeds["prompts"]])
        if self.batches_continuously(graph):
            clocks = [answer[TOKEN_CLOCKS][0] for answer in decoder.run_together(self.entries(graph, feeds))]
        else:
            for step in decoder.steps(request_for(feeds["prompts"].tolist(), self._options)):
                now = time.perf_counter_ns()
                for row in step:
                    clocks[row].append(now)
        return {TOKEN_CLOCKS: clocks}
