"""A finished build: everything a fresh process needs to open the graph, with no conversion left to do."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pipeline.build.graph import Graph
from pipeline.build.parity import Parity, Quality
from pipeline.build.processing.graph import ProcessedGraph
from pipeline.bundled import is_bundled
from pipeline.cache.store import key_of
from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Engine, Session, Target
from pipeline.engines.choice import DeviceChoice
from pipeline.engines.placement import Placement
from pipeline.errors import RequestError
from pipeline.models.model import NO_PAD_ID, Arrays, Format, Model, TensorSpec


@dataclass(frozen=True)
class Build:
    #: What the engine opens: the source itself, or what it was converted to.
    model: Model
    inputs: tuple[TensorSpec, ...]
    engine: Engine
    engine_reason: str
    target: Target
    device: DeviceChoice
    cache_hit: bool = False
    parity: Parity | None = None
    #: What the conversion decided, for the record.
    notes: Mapping[str, Any] = field(default_factory=dict)
    operators: Placement | None = None
    #: The gate's verdict on a language model that generates, in place of `parity`.
    quality: Quality | None = None
    #: The builds of the model's further graphs. They run on this one's device and threads.
    parts: Mapping[str, "Build"] = field(default_factory=dict)
    #: `model` with its task's pixel scaling and postprocessing. That changes no answer, so it is not in `identity`.
    processed: Model | None = None
    #: Further devices of the target's kind, among which the streams are dealt.
    other_devices: tuple[Device, ...] = ()

    @property
    def opened_model(self) -> Model:
        """What the engine is given. A user's stage may have changed the model or the engine since it was processed."""
        made = self.processed
        is_current = made and made.processing and made.processing.source == key_of(self.model)
        return made if made and is_current and self.can_process else self.model

    @property
    def can_process(self) -> bool:
        # A user's engine may have sessions of its own, or change what ours return.
        return is_bundled(type(self.engine)) and self.engine.runs_processing(self.target)

    def as_one_model(self) -> Self:
        """For an export or a worker, which then need only the files of the model that is opened."""
        model = replace(self.opened_model, sha256=self.model.sha256)
        return replace(self, model=model, processed=None, other_devices=())

    def as_fed(self, feeds: Arrays) -> Arrays:
        """The inputs as they cross to the device, where pixels may be the nearest bytes."""
        processing = self.opened_model.processing
        return processing.scaling.in_bytes(feeds) if processing and processing.scaling else feeds

    def identity(self) -> list[Any]:
        """Everything that decides this build's answers."""
        engine, target = self.engine, self.target
        runtime = [engine.name, engine.version(), vars(engine)]
        parts = ([name, part.identity()] for name, part in self.parts.items())
        # Without a pad id, batches failed and were run row by row, which gave the same answers.
        model, corrected = self.model, [name for name in self.model.corrections if name != NO_PAD_ID]
        return [model.sha256, model.headless, runtime, target.precision, target.device.type, *parts, *corrected]

    def limits(self) -> dict[str, int]:
        """What the record says of the inputs that it takes."""
        return {}

    def verdict(self) -> dict[str, Any] | None:
        """What the gate found, for the record."""
        found = self.quality or self.parity
        return found.to_record() if found else None

    def open(self, metadata: Any = None) -> Graph:
        graph = self._graph(self.engine.open(self.opened_model, self.target), self.target, metadata)
        graph.parts = {name: self._placed(part).open() for name, part in self.parts.items()}
        return graph

    def open_streams(self, count: int) -> list[Graph]:
        """Graphs that can run at the same time, sharing the build's threads."""
        target = self._share(count)
        sessions = self.engine.open_streams(self.opened_model, target, count)
        graphs = [self._graph(session, target) for session in sessions]
        parts = {name: self._placed(part).open_streams(count) for name, part in self.parts.items()}
        for stream, graph in enumerate(graphs):
            graph.parts = {name: opened[stream] for name, opened in parts.items()}
        return graphs

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.target.device, *self.other_devices

    def open_on_devices(self, count: int) -> list[Graph]:
        """`open_streams`, with the streams dealt in turn to all of the build's devices."""
        if len(devices := self.devices[:count]) == 1:
            return self.open_streams(count)
        threads, graphs = self._share(count).threads, list[Graph]()
        with ExitStack() as on_failure:
            for at, device in enumerate(devices):
                own = len(range(at, count, len(devices)))
                # An engine that splits the CPU has one pool of threads for all its parts.
                given = threads * own if self.is_accelerated else self.target.threads
                target = replace(self.target, device=device, threads=given)
                graphs += map(on_failure.enter_context, replace(self, target=target).open_streams(own))
            on_failure.pop_all()
        for graph in graphs:
            graph.threads = threads
        return graphs

    @property
    def is_accelerated(self) -> bool:
        return self.target.device.type is not DeviceType.CPU

    @property
    def prepares_each_shape(self) -> bool:
        """Whether a shape's first call is slow: compilers and accelerators choose kernels and take memory then."""
        return self.engine.compiles_on_call or self.is_accelerated

    def _placed(self, part: "Build") -> "Build":
        return replace(part, target=replace(self.target, precision=part.target.precision))

    def _share(self, streams: int) -> Target:
        # On an accelerator the threads only feed it, so no share of them has to be exact.
        if self.target.threads % streams and not (self.is_accelerated or self.other_devices):
            raise RequestError(
                f"{self.target.threads} threads do not divide among {streams} streams. Set threads to a multiple."
            )
        return replace(self.target, threads=max(1, self.target.threads // streams))

    def _graph(self, session: Session, target: Target, metadata: Any = None) -> Graph:
        settings = session, self.inputs, target, self.engine.name, metadata, self.operators, self._indices()
        if not (model := self.opened_model).processing:
            return Graph(*settings)
        plain = None if model is self.model else replace(self, target=target, processed=None).open
        return ProcessedGraph(model, plain, *settings)

    def _indices(self) -> dict[str, range]:
        """The ids to check here. Past the end of a table, CUDA dies, and WebGPU and XLA read some other row."""
        if self.engine.checks_indices and not self.is_accelerated:
            return {}
        counts_backwards = self.model.format is Format.ONNX
        return {
            spec.name: range(-spec.value_limit if counts_backwards else 0, spec.value_limit)
            for spec in self.inputs
            if spec.value_limit and not spec.limit_is_a_guess
        }
