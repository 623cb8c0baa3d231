"""What the tasks of `engine=endpoint` share. Each sends raw rows in one protocol, and gives a local task's columns."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar, Self, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.build.build import Build
from pipeline.build.endpoint import ENDPOINT, EndpointBuild, EndpointGraph
from pipeline.build.graph import Graph
from pipeline.build.inputs import DEFAULT_SEQUENCE_LENGTH
from pipeline.build.kind import GraphKind
from pipeline.data.arrays import text_column
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.devices.device import Device
from pipeline.engines.endpoint.client import Client
from pipeline.engines.endpoint.failures import EndpointError, Fault
from pipeline.engines.endpoint.options import Protocol
from pipeline.errors import PipelineError, RequestError
from pipeline.generation.vocabulary import passages
from pipeline.models.model import Arrays, Format, Model
from pipeline.tasks.base import RowError, Task, Total
from pipeline.tasks.batches import Batching, filled
from pipeline.tasks.endpoint_workload import EndpointWorkload, Exchange, TimedTask
from pipeline.tasks.text import NATURAL_TEXTS, TextEncoder
from pipeline.tasks.workload import TuningHints, Workload, WorkloadRequest

#: A gateway's statuses, which say nothing of the rows.
SERVER_IS_DOWN = (502, 503, 504)
NO_BUDGET = 1 << 40


class ServerError(PipelineError):
    """The server answers no request. It is no `RunError`, which would be blamed on the rows of the batch."""


class EndpointTask(Task):
    kind: ClassVar[GraphKind] = ENDPOINT
    totals: ClassVar[Mapping[str, Total]] = {}
    #: The options of the local task that it obeys.
    obeys: ClassVar[Sequence[str]] = ()
    #: The rows in a request of `job=predict`, unless batch_size says. None if the protocol has no batches.
    usual_batch: int | None = None
    #: The most rows that a benchmark sends.
    timed_rows = 1024
    #: Inputs that the server has answered, and the answer.
    known_good: tuple[Arrays, Arrays] | None = None

    def __init__(self, local: Any, protocol: Protocol, model: Model) -> None:
        """`local` is the task whose options and columns this one takes. It is prepared only if there is a model."""
        self.local, self.protocol, self.has_model = local, protocol, model.format is not Format.NONE
        self.name = local.name if local else "invocations"
        self.columns_read: Sequence[str] = ["text"]
        self._max_cell_bytes = 1 << 20

    @abstractmethod
    def exchange(self, client: Client, feeds: Arrays) -> Exchange:
        """Make one request."""

    def prepare(self, model: Model, data: Dataset | None) -> None:
        self._max_cell_bytes = data.config.max_cell_bytes if data else self._max_cell_bytes
        if self.has_model:
            self.local = copy.copy(self.local)
            self.local.prepare(model, data)

    def for_build(self, build: Build) -> Build:
        return replace(cast(EndpointBuild, build), protocol=self.protocol)

    def for_gate(self, model: Model, data: Dataset | None) -> Self:
        """The prepared task whose answers are compared with those of its `local`."""
        return self

    def for_probe(self) -> Self:
        """The prepared task that asks the server a first, cheap question."""
        return self

    def probe_rows(self, data: Dataset | None) -> Rows:
        """Rows of which the server should answer at least one."""
        return self.natural_rows().slice(0, 1)

    def requests_for(self, feeds: Arrays) -> list[Arrays]:
        rows = len(next(iter(feeds.values())))
        return [feeds] if self.usual_batch else [{k: v[at : at + 1] for k, v in feeds.items()} for at in range(rows)]

    def batching(self, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> Batching:
        rows = (max_rows or self.usual_batch) if self.usual_batch else 1
        return Batching(NO_BUDGET, rows, is_slow=True, rows_per_stream=1)

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        client = cast(EndpointGraph, graph).client
        try:
            return self.exchange(client, feeds).answer
        except EndpointError as error:
            if self._is_about_the_rows(client, error):
                raise RowError(str(error)) from error
            raise ServerError(
                f"{str(error).rstrip('.')}. Once the server answers, run the same command again: "
                "job=predict keeps its finished rows."
            ) from error

    def _is_about_the_rows(self, client: Client, error: EndpointError) -> bool:
        """Servers also give 500 for a bad row, and a broken one may give 400 for all. A good row tells which."""
        if error.fault not in (Fault.ROWS, Fault.REPLY, Fault.SERVER) or error.status in SERVER_IS_DOWN:
            return False
        try:
            if self.known_good:
                self.for_probe().exchange(client, self.known_good[0])
        except EndpointError:
            return False
        return True

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return outputs

    def example_answer(self, graph: Graph) -> Arrays:
        if not self.known_good:
            raise RequestError("With no rows, the server's columns are not known. Give at least one.")
        return self.known_good[1]

    def natural_rows(self) -> Rows:
        return self.as_rows(NATURAL_TEXTS.read_text(encoding="utf-8").splitlines())

    def as_rows(self, texts: list[str]) -> Rows:
        return Rows(pa.table({name: text_column(texts[n:] + texts[:n]) for n, name in enumerate(self.columns_read)}))

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        """The data's first rows. With none, texts of the length that a local engine is timed on, if it can be told."""
        size, facts = 1 if request.under_load else request.batch_size, dict[str, Any]()
        if request.data:
            rows = next(request.data.windows())
        elif isinstance(encoder := getattr(self.local, "encoder", None), TextEncoder) and len(self.columns_read) == 1:
            length = min(request.hints.sequence_length or DEFAULT_SEQUENCE_LENGTH, encoder.limit)
            rows, facts = self.as_rows(_of_length(encoder, length)), {"shapes": {"text": [request.batch_size, length]}}
        elif request.hints.sequence_length:
            raise RequestError("data.sequence_length counts a local model's tokens. Name the model, or remove it.")
        else:
            rows = self.natural_rows()
        encoded = self.encode(rows)
        usable = np.array([at for at in range(len(rows)) if at not in rows.problems][: max(self.timed_rows, size)])
        if not len(usable):
            raise RequestError(f"None of the first rows can be sent. Row 1: {rows.problems[0]}.")
        starts = range(0, max(1, len(usable) - size + 1), size)
        batches = [filled(encoded.feeds(usable[start : start + size]), size) for start in starts]
        facts |= {"timed_rows": len(batches) * size} | ({} if request.data else {"source": "built-in"})
        return EndpointWorkload(batches, size, facts, TimedTask(self))

    def tuning_hints(self, model: Model, data: Dataset | None) -> TuningHints:
        raise RequestError(
            "tune searches builds on this machine, and a server has its own. To find its best load, sweep it: "
            "pipeline -m engine=endpoint streams=1,4,16 ..."
        )

    def identity(self) -> Any:
        return [self.name, self.protocol, {key: getattr(self.local, key) for key in self.obeys}]


def objects(values: Iterable[Any]) -> NDArray[Any]:
    """One cell for each value, even where the values are lists."""
    return np.fromiter(values, object)


def _of_length(encoder: TextEncoder, length: int, count: int = 64) -> list[str]:
    """Different stretches of the built-in passages, each of `length` tokens with those that the tokenizer adds."""
    tokenizer, words = encoder.whole_tokenizer, " ".join(passages()).split()
    own = max(1, length - tokenizer.num_special_tokens_to_add(is_pair=False))
    endless = words * (2 + (own + count) // len(words))
    texts = (" ".join(islice(endless, start, start + own)) for start in range(count))
    return [text[: tokenizer.encode(text, add_special_tokens=False).offsets[:own][-1][1]] for text in texts]
