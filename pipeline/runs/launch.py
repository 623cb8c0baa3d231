"""One command's worth of Hydra: compose, then run one job or a sweep."""

import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from hydra import version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.config.check import checked
from pipeline.config.explain import explain
from pipeline.config.loader import Loader
from pipeline.config.overrides import prepare_override
from pipeline.config.secrets import Vault
from pipeline.errors import PipelineError, RequestError
from pipeline.files import user_path
from pipeline.runs.record import RunRecord, find_records, new_id
from pipeline.runs.signals import interruptible
from pipeline.runs.supervisor import RunRequest, Supervisor, timestamped
from pipeline.tracking.tracker import Tracker

log = logging.getLogger(__name__)

HIGHER_IS_BETTER = ("_per_s", "accuracy", "f1")


@dataclass
class JobRunner:
    """Hydra's task function. It never raises a run's error, so one bad job does not end a sweep."""

    import_paths: Sequence[str]
    tracker: Tracker | None
    sweep_id: str | None = None
    record: RunRecord | None = None
    error: PipelineError | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A launcher may move the job to another process, which then starts its own tracker.
        return {**vars(self), "tracker": None, "record": None, "error": None}

    def __call__(self, composed: DictConfig) -> float:
        hydra, config = HydraConfig.get(), checked(composed)
        request = RunRequest(
            config,
            parent_folder=Path(hydra.runtime.output_dir),
            overrides=list(OmegaConf.to_container(hydra.overrides.task)),  # type: ignore[arg-type]
            import_paths=self.import_paths,
            sweep_id=self.sweep_id,
            number=hydra.job.num if self.sweep_id else None,
        )
        if self.sweep_id:
            log.info("[%d] %s", hydra.job.num + 1, " ".join(request.overrides))
        with ExitStack() as stack:
            supervisor = Supervisor(request, self.tracker or stack.enter_context(Tracker()))
            self.record, self.error = supervisor.record, None
            try:
                supervisor.run()
            except PipelineError as error:
                self.error = error
                if self.sweep_id:
                    log.info("%s: %s", self.record.status, error)
        objective = config["objective"]
        worst = -math.inf if objective.endswith(HIGHER_IS_BETTER) else math.inf
        return float(self.record.metrics.get(objective, worst)) if self.error is None else worst


@dataclass
class Launch:
    overrides: Sequence[str]
    config_dir: str | os.PathLike[str] | None = None
    config_name: str = "config"
    sweeping: bool = False
    tracker: Tracker | None = None
    sweep_id: str = field(default_factory=new_id)

    def __enter__(self) -> Self:
        if isinstance(self.overrides, str):
            raise RequestError('Give the overrides as a list, as in ["model=tiny", "engine=torch"].')
        folder = user_path(self.config_dir) if self.config_dir else None
        self._import_paths = [str(path) for path in (folder, Path.cwd()) if path]
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            self._vault = stack.enter_context(Vault())
            self.overrides = [prepare_override(text, self._vault, self.sweeping) for text in self.overrides]
            self.loader = Loader(folder, self._vault, timestamped(f"sweep_{self.sweep_id}"))
            self.hydra = stack.enter_context(_own_hydra(self.loader))
            self.tracker = self.tracker or stack.enter_context(Tracker())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        secrets = self._vault.secrets
        self._stack.close()
        if isinstance(error, HydraException):
            error = explain(error)
        if isinstance(error, PipelineError) and error.record is None:
            raise type(error)(secrets.mask_text(str(error))) from None

    def compose(self, mode: RunMode = RunMode.RUN) -> DictConfig:
        return self.loader.load_configuration(self.config_name, list(self.overrides), mode)

    def wants_sweep(self) -> bool:
        """An experiment file can ask for one with `hydra.mode: MULTIRUN`."""
        if self.sweeping:
            return True
        self.loader.check_values = False
        try:
            return self.compose(RunMode.MULTIRUN).hydra.mode is RunMode.MULTIRUN
        finally:
            self.loader.check_values = True

    def run(self) -> RunRecord:
        _make_folder(self.compose().hydra.run.dir)
        runner = JobRunner(self._import_paths, self.tracker)
        self.hydra.run(self.config_name, runner, list(self.overrides), with_log_configuration=False)
        if runner.error:
            raise runner.error
        assert runner.record is not None
        return runner.record

    def sweep(self) -> list[RunRecord]:
        folder = _make_folder(self.compose(RunMode.MULTIRUN).hydra.sweep.dir)
        try:
            runner = JobRunner(self._import_paths, self.tracker, self.sweep_id)
            overrides = [*self.overrides, "hydra.mode=MULTIRUN"]
            self.hydra.multirun(self.config_name, runner, overrides, with_log_configuration=False)
        finally:
            if not find_records(folder):
                shutil.rmtree(folder)
        # From disk, since a launcher may have run the jobs elsewhere.
        return [RunRecord.load(run) for run in find_records(folder)]


def _make_folder(path: str) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise RequestError(f"Cannot write runs to {path}: {error.strerror}. Set output_dir.") from error
    return Path(path)


@contextmanager
def _own_hydra(loader: Loader) -> Iterator[Hydra]:
    """The caller may be a Hydra app itself; it gets its own state back."""
    holder = GlobalHydra.instance()
    theirs, their_base = holder.hydra, version.VersionBase.instance().version_base
    version.setbase("1.3")
    holder.hydra = Hydra("pipeline", loader)
    try:
        yield holder.hydra
    finally:
        holder.hydra, version.VersionBase.instance().version_base = theirs, their_base
