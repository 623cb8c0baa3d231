"""A finished build: everything a fresh process needs to open the graph, with no conversion left to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.build.graph import Graph
from pipeline.build.parity import Parity
from pipeline.devices.choice import DeviceChoice
from pipeline.engines.base import Engine, Target
from pipeline.errors import RequestError
from pipeline.models.model import Model, TensorSpec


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

    def identity(self) -> list[Any]:
        """Everything that decides this build's answers."""
        engine, target = self.engine, self.target
        runtime = [engine.name, engine.version(), vars(engine)]
        return [self.model.sha256, self.model.headless, runtime, target.precision, target.device.type]

    def open(self, metadata: Any = None) -> Graph:
        return Graph(self.engine.open(self.model, self.target), self.inputs, self.target, self.engine.name, metadata)

    def open_streams(self, count: int) -> list[Graph]:
        """Graphs that can run at the same time, sharing the build's threads."""
        if self.target.threads % count:
            raise RequestError(
                f"{self.target.threads} threads do not divide among {count} streams. Set threads to a multiple."
            )
        target = replace(self.target, threads=self.target.threads // count)
        sessions = self.engine.open_streams(self.model, target, count)
        return [Graph(session, self.inputs, target, self.engine.name) for session in sessions]
