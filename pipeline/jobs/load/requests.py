"""The rows that LoadGen asks for by number, and how several of them become one call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.build.graph import Graph
from pipeline.build.text_graph import TextGraph
from pipeline.generation.options import Options
from pipeline.jobs.answers import Answers, corner_of
from pipeline.jobs.token_timing import request_for, token_answers
from pipeline.models.model import Arrays
from pipeline.tasks.batches import filled


@dataclass(frozen=True)
class TensorRequests:
    rows: list[Arrays]
    #: Inputs with no batch axis.
    shared: Arrays
    fixed_rows: int | None

    @classmethod
    def of(cls, batches: Sequence[Arrays], size: int, fixed_rows: int | None) -> Self:
        shared = {name: array for name, array in batches[0].items() if array.shape[:1] != (size,)}
        rows = [
            {name: array[row : row + 1] for name, array in batch.items() if name not in shared}
            for batch in batches
            for row in range(size)
        ]
        return cls(rows, shared, fixed_rows)

    def run(self, graph: Graph, numbers: Sequence[int]) -> Arrays:
        chosen = [self.rows[number] for number in numbers]
        feeds = chosen[0] if len(chosen) == 1 else {name: _joined([row[name] for row in chosen]) for name in chosen[0]}
        return graph.run(filled(feeds, self.fixed_rows) | self.shared)

    def one_of_each_shape(self) -> list[int]:
        return list({tuple(x.shape for x in row.values()): number for number, row in enumerate(self.rows)}.values())

    def answers(self, graph: Graph) -> Answers:
        return corner_of(self.run(graph, [0]))


@dataclass(frozen=True)
class TextRequests:
    """A request lasts until its last token."""

    rows: list[Sequence[int]]
    options: Options

    def run(self, graph: Graph, numbers: Sequence[int]) -> list[list[int]]:
        """For each row, the clock as each of its tokens arrived."""
        assert isinstance(graph, TextGraph)
        readings: list[list[int]] = [[] for _ in numbers]
        for step in graph.steps(request_for([self.rows[number] for number in numbers], self.options)):
            now = time.perf_counter_ns()
            for row in step:
                readings[row].append(now)
        return readings

    def answers(self, graph: Graph) -> Answers:
        assert isinstance(graph, TextGraph)
        return token_answers(list(graph.checked_steps(request_for(self.rows[:1], self.options))))


Requests = TensorRequests | TextRequests


def _joined(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Shorter rows are padded with zeros, which is also what hides padding in a mask."""
    shapes = {row.shape for row in rows}
    if len(shapes) == 1:
        return np.concatenate(rows)
    joined = np.zeros((len(rows), *np.max(list(shapes), axis=0)[1:]), rows[0].dtype)
    for place, row in zip(joined, rows, strict=True):
        place[tuple(map(slice, row.shape[1:]))] = row[0]
    return joined
