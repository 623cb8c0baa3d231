"""What a predict job's process is given, and what it hands back."""

import importlib
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pipeline.build.build import Build
from pipeline.build.graph import Graph
from pipeline.data.dataset import Dataset
from pipeline.errors import RunError
from pipeline.jobs.predict.delivery import Delivery
from pipeline.jobs.predict.journal import Journal
from pipeline.models.model import Arrays
from pipeline.predictor.predictor import Predictor, answer_with
from pipeline.records.answers import Answers
from pipeline.records.row_scores import RowScores
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching
from pipeline.tasks.scoring import Scorer


@dataclass(frozen=True)
class PredictorPlan:
    """What it takes to run rows, on this machine or on a cluster's worker."""

    build: Build
    task: Task
    batching: Batching
    warm_up: list[Arrays]
    skip_errors: bool
    #: What scores the results, if the data has labels.
    scorer: Scorer | None

    def warm_predictor(self, graphs: Sequence[Graph]) -> Predictor:
        for graph, feeds in itertools.product(graphs, self.warm_up):
            with suppress(RunError):
                answer_with(self.task, graph, feeds)
        # An engine may open a second session to find this out, which is no part of the rows' time.
        for graph in graphs:
            self.task.batches_continuously(graph)
        for module in ("pyarrow.compute", "pyarrow.parquet"):
            importlib.import_module(module)
        return Predictor(self.task, graphs, self.batching, self.skip_errors, self.scorer)


@dataclass(frozen=True)
class JobPlan(PredictorPlan):
    data: Dataset
    streams: int

    def rows_per_batch(self) -> float:
        """The mean, in the input's first window."""
        rows = next(self.data.windows())
        return len(rows) / sum(1 for _ in self.batching.split(self.task.encode(rows), range(len(rows))))


@dataclass(frozen=True)
class PredictPlan(JobPlan):
    delivery: Delivery

    @property
    def journal(self) -> Journal:
        return self.delivery.journal


@dataclass(frozen=True)
class Predicted:
    metrics: dict[str, float]
    engine: dict[str, Any]
    failures: list[dict[str, object]]
    answers: Answers
    output_sha256: str = ""
    label_counts: dict[str, int] = field(default_factory=dict)
    #: On a cluster, what each worker did.
    workers: list[dict[str, Any]] = field(default_factory=list)
    #: Those of the metrics that the scorer gave.
    scores: dict[str, float] = field(default_factory=dict)
    row_scores: RowScores | None = None
