"""A finished build: everything a fresh process needs to open the graph, with no conversion left to do."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.build.graph import Graph
from pipeline.build.parity import Parity
from pipeline.devices.choice import DeviceChoice
from pipeline.engines.base import Engine, Target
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

    def open(self, threads: int | None = None, metadata: Any = None) -> Graph:
        target = replace(self.target, threads=threads or self.target.threads)
        return Graph(self.engine.open(self.model, target), self.inputs, target, self.engine.name, metadata)
