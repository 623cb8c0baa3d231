"""The task generate with `task.choices`: rows to candidate replies, and their probabilities to an answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.build.decoder.graph import DecoderGraph
from pipeline.build.parity import Parity, compare
from pipeline.errors import RequestError
from pipeline.generation.choices import Choices, shares
from pipeline.generation.reply import END
from pipeline.models.model import Arrays
from pipeline.tasks.base import RowError, Task
from pipeline.tasks.batches import Encoded, Positions
from pipeline.tasks.choices_workload import ChoicesWorkload
from pipeline.tasks.workload import Workload, WorkloadRequest

Lengths = NDArray[np.int64]


def with_choices(
    choices: Choices, prompts: Sequence[Any], ids: NDArray[np.object_], reply_room: Callable[[Lengths], Lengths]
) -> Encoded:
    """The choices are tokenised batch by batch, since each takes as long as its prompt did."""

    def feeds(positions: Positions) -> Arrays:
        starts, replies = np.empty(len(positions), object), np.empty(len(positions), object)
        for place, position in enumerate(positions):
            try:
                starts[place], replies[place] = choices.split(prompts[position], ids[position])
            except RequestError as problem:
                raise RowError(f"the prompt cannot be used: {problem}") from problem
            if (longest := max(map(len, replies[place]))) > reply_room(np.array([len(starts[place])]))[0]:
                raise RowError(
                    f"the prompt cannot be used: it has {len(starts[place]):,} tokens, "
                    f"which leaves no room in the context for a choice of {longest}"
                )
        return {"prompts": starts, "replies": replies}

    return Encoded(np.fromiter(map(len, ids), np.int64, len(ids)), feeds)


def chosen(choices: Choices, graph: DecoderGraph, feeds: Arrays) -> Arrays:
    prompts, replies = feeds["prompts"].tolist(), feeds["replies"].tolist()
    found = np.array(list(map(shares, replies, graph.score(prompts, replies))))
    best = found.argmax(axis=1)
    return {
        "prediction": np.array(choices.names, object)[best],
        "score": found.max(axis=1).astype(np.float32),
        "finish_reason": np.full(len(best), END, object),
        "prompt_tokens": np.array([len(prompt) for prompt in prompts]),
        "output_tokens": np.array([len(own[place]) for own, place in zip(replies, best, strict=True)]),
    }


def compare_choices(expected: Sequence[Arrays], actual: Sequence[Arrays], origin: str) -> Parity:
    sides = expected, actual
    wanted, got = (np.concatenate([answer["prediction"] for answer in side]) for side in sides)
    scores = ([{"score": answer["score"]} for answer in side] for side in sides)
    parity = compare(next(scores), next(scores), origin)
    return replace(parity, agreement=float(np.mean(wanted == got)), agrees_on="choices")


def choices_workload(task: Task, request: WorkloadRequest) -> Workload:
    if not (request.data and request.rows):
        raise RequestError("The time that task.choices takes depends on the prompts. Name them in data.path.")
    batches = request.rows(size := 1 if request.under_load else request.batch_size)
    return ChoicesWorkload(batches, size, {"timed_rows": len(batches) * size}, task)
