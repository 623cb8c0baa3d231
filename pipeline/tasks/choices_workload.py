"""What a benchmark of `task.choices` times: a batch of the data's rows, with the prefix that they share kept."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from pipeline.build.decoder.graph import DecoderGraph
from pipeline.build.graph import Graph
from pipeline.generation.choices import shares
from pipeline.models.model import Arrays
from pipeline.records.answers import Answers
from pipeline.tasks.workload import Workload


class ChoicesWorkload(Workload):
    def checked_call(self, graph: Graph, feeds: Arrays) -> Any:
        return list(map(shares, feeds["replies"], self.bind(graph, feeds)()))

    def answers(self, outputs: Any) -> Answers:
        return {"score": [row.tolist() for row in outputs]}

    def bind(self, graph: Graph, feeds: Arrays) -> Callable[[], Any]:
        return partial(cast(DecoderGraph, graph).score, feeds["prompts"].tolist(), feeds["replies"].tolist())
