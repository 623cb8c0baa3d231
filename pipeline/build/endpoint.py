"""A server as a kind of graph. A stream is one connection, and the task makes the requests."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from pipeline.build.build import Build
from pipeline.build.graph import CallSession, Graph
from pipeline.build.kind import GraphKind
from pipeline.build.samples import Samples
from pipeline.build.settings import BuildSettings
from pipeline.engines.base import UNKNOWN, Engine, Target
from pipeline.engines.endpoint.client import Client
from pipeline.engines.endpoint.engine import EndpointEngine
from pipeline.engines.endpoint.options import Options, Protocol
from pipeline.errors import RequestError
from pipeline.models.model import Arrays, Format


class EndpointGraph(Graph):
    def __init__(self, options: Options, protocol: Protocol, target: Target) -> None:
        super().__init__(CallSession(_no_tensors), (), target, EndpointEngine.name)
        self._options, self._protocol, self._clients = options, protocol, list[Client]()

    @cached_property
    def client(self) -> Client:
        return self._new_client(retry=True)

    @cached_property
    def timed_client(self) -> Client:
        """It sends nothing twice."""
        return self._new_client(retry=False)

    @property
    def retried(self) -> int:
        return sum(client.retried for client in self._clients)

    def close(self) -> None:
        for client in self._clients:
            client.close()
        super().close()

    def _new_client(self, retry: bool) -> Client:
        self._clients.append(client := Client(self._options, self._protocol, retry=retry))
        return client


def _no_tensors(feeds: Arrays) -> Arrays:
    raise RequestError("A server takes rows, and no tensors. Use a Predictor.")


@dataclass(frozen=True, kw_only=True)
class EndpointBuild(Build):
    options: Options
    #: The task settles it, where the URL is only a base.
    protocol: Protocol = Protocol.MLFLOW
    #: An outline of the server's answer to one row, by which a resumed job notices another model.
    fingerprint: Any = None

    def identity(self) -> list[Any]:
        options, revision = self.options, self.engine.options.get("revision")
        return [options.url, self.protocol, options.model, options.body, revision, self.fingerprint]

    def open(self, metadata: Any = None) -> EndpointGraph:
        return EndpointGraph(self.options, self.protocol, self.target)

    def open_streams(self, count: int) -> list[Graph]:
        return [self.open() for _ in range(count)]


class EndpointKind(GraphKind):
    """Nothing is converted. The gate compares whole rows, so it runs once the task has its build."""

    has_profiler = False
    lack = "is no server"

    def formats(self, engine: Engine) -> Collection[Format]:
        return tuple(Format) if engine.is_remote else ()

    def finish(self, build: Build, settings: BuildSettings, samples: Callable[[], Samples], has_data: bool) -> Build:
        unknown = replace(build, inputs=(), target=Target(build.target.device, UNKNOWN, threads=1, spin=False))
        return EndpointBuild(**vars(unknown), options=cast(EndpointEngine, build.engine).server)


ENDPOINT = EndpointKind()
