"""The processes that all runs of one command share: the tracker, and the fork servers."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any

from pipeline.config.secrets import Secrets
from pipeline.devices.cpu import usable_cores
from pipeline.errors import RunError
from pipeline.process.child import Note, Outcome, serve_forks
from pipeline.process.forks import CAN_FORK, ServerSpec
from pipeline.process.parent import Capture, Child, server_spec
from pipeline.process.spare import Spare
from pipeline.tracking.tracker import Tracker

log = logging.getLogger(__name__)

# An idle server with torch in it holds about 400 MB.
IDLE_SERVERS = 4
#: What a worker and its predict process both need.
WORKER_MODULES = (
    *(f"pipeline.{name}" for name in ("runs.worker", "stages", "jobs.predict.job", "runs.preload")),
    *("onnxruntime", "tokenizers"),
)
#: What pays only where one server has many workers.
SWEEP_MODULES = (
    "pipeline.jobs.benchmark",
    "pipeline.sources.hub",
    "pyarrow.compute",
    "pyarrow.parquet",
    "scipy.special",
)


class Helpers(AbstractContextManager["Helpers"]):
    def __init__(self, tracker: Tracker | None = None, may_fork: bool = False) -> None:
        """`may_fork` is for a process that meets the terms of a `Spare`."""
        self.tracker = tracker or Tracker()
        #: Where the user's own modules are.
        self.import_paths: Sequence[str] = ()
        self._servers: dict[ServerSpec, Child] = {}
        self._capture = Capture()
        self._workers = 0
        self._spare = Spare(self._capture.file) if may_fork else None

    def server(self, spec: ServerSpec) -> int:
        server = self._servers.pop(spec, None)
        if server is None or not _is_alive(server):
            env = dict(spec.environment)
            server = Child(serve_forks, spec, output=self._capture.file, env=env, spare=self._take_spare(env))
        self._servers[spec] = server
        return server.fileno()

    def _take_spare(self, environment: Mapping[str, str]) -> Spare | None:
        if (spare := self._spare) and spare.can_stand_for(environment):
            self._spare = None
            return spare
        return None

    def start_early(self) -> None:
        """Let the workers' server import while the config is composed, if that takes no core from the tracker."""
        if usable_cores() > 1 + self.tracker.is_started:
            self._workers_server()

    def _workers_server(self) -> int | None:
        return self.server(server_spec(WORKER_MODULES, {}, self.import_paths)) if CAN_FORK else None

    @contextmanager
    def worker(self, function: str, *args: Any, output: IO[bytes], one_of_many: bool) -> Iterator[Child]:
        options: dict[str, Any] = {"server": self._workers_server(), "preload": SWEEP_MODULES if one_of_many else ()}
        self._workers += 1
        try:
            with Child(function, *args, output=output, import_paths=self.import_paths, **options) as child:
                yield child
        finally:
            self._workers -= 1
            if not self._workers:
                self._close_servers(keep=IDLE_SERVERS)

    def call(self, function: str, config: dict[str, Any], *args: Any) -> Any:
        """`function(config, *args)` in a worker that is no run, so that this process imports no runtime."""
        secrets = Secrets.found_in(config)
        with self.worker(function, config, *args, output=self._capture.file, one_of_many=True) as child:
            while not isinstance(message := child.receive(), Outcome):
                if isinstance(message, Note):
                    log.info("%s", secrets.mask_text(message.text))
        if message.error:
            raise type(message.error)(secrets.mask_text(str(message.error)))
        return message.value

    def __exit__(self, *_: object) -> None:
        with self.tracker, self._capture.file:
            self._close_servers(keep=0)
            if self._spare:
                self._spare.kill()

    def _close_servers(self, keep: int) -> None:
        while len(self._servers) > keep:
            self._servers.pop(next(iter(self._servers))).close()


def _is_alive(server: Child) -> bool:
    try:
        while True:
            server.receive(0)
    except TimeoutError:
        return True
    except RunError:
        server.close()
        return False
