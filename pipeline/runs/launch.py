"""One command's worth of Hydra: compose configs, and run one job."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
from pipeline.config.loader import Loader, as_current
from pipeline.config.overrides import prepare_override
from pipeline.config.secrets import Vault
from pipeline.config.sweep_loader import SweepLoader
from pipeline.errors import PipelineError, RequestError
from pipeline.files import user_path
from pipeline.runs.helpers import Helpers
from pipeline.runs.record import RunRecord
from pipeline.runs.signals import interruptible
from pipeline.runs.supervisor import RunRequest, Supervisor


@dataclass
class Launch:
    overrides: Sequence[str]
    config_dir: str | os.PathLike[str] | None = None
    config_name: str = "config"
    sweeping: bool = False
    #: Ones that are already starting up.
    early_helpers: Helpers | None = None

    def __enter__(self) -> Self:
        if isinstance(self.overrides, str):
            raise RequestError('Give the overrides as a list, as in ["model=tiny", "engine=torch"].')
        folder = user_path(self.config_dir) if self.config_dir else None
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            self._vault = stack.enter_context(Vault())
            self.overrides = [self.prepared(text) for text in self.overrides]
            self.loader = SweepLoader(folder, self._vault)
            self.hydra = stack.enter_context(_own_hydra(self.loader))
            self.helpers = self.early_helpers or stack.enter_context(Helpers())
            self.helpers.import_paths = [str(path) for path in (folder, Path.cwd()) if path]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        secrets = self._vault.secrets
        self._stack.close()
        if isinstance(error, HydraException):
            error = explain(error)
        if isinstance(error, PipelineError) and error.record is None:
            raise type(error)(secrets.mask_text(str(error))) from None

    def prepared(self, override: str) -> str:
        return prepare_override(override, self._vault, self.sweeping)

    def compose(self, mode: RunMode = RunMode.RUN, overrides: Sequence[str] | None = None) -> DictConfig:
        given = self.overrides if overrides is None else overrides
        config = self.loader.load_configuration(self.config_name, list(given), mode)
        searched = (path.removeprefix("file://") for path in config.hydra.searchpath if not path.startswith("pkg:"))
        self.helpers.import_paths = list(dict.fromkeys([*self.helpers.import_paths, *searched]))
        return config

    def config(self, overrides: Sequence[str] | None = None) -> dict[str, Any]:
        """Checked and resolved, for a run that Hydra does not start."""
        with as_current(composed := self.compose(overrides=overrides)):
            return checked(composed)

    def wants_sweep(self) -> bool:
        """An experiment file can ask for one with `hydra.mode: MULTIRUN` or `sweep.cases`."""
        if self.sweeping:
            return True
        config = self.unchecked(self.config_name, self.overrides)
        return config.hydra.mode is RunMode.MULTIRUN or bool(config.sweep.cases)

    def unchecked(self, config_name: str, overrides: Sequence[str]) -> DictConfig:
        """It may still lack required values."""
        self.loader.check_values = False
        try:
            return self.loader.load_configuration(config_name, list(overrides), RunMode.MULTIRUN)
        finally:
            self.loader.check_values = True

    def run(self) -> RunRecord:
        make_folder(self.compose().hydra.run.dir)
        outcomes: list[RunRecord | PipelineError] = []

        def job(composed: DictConfig) -> None:
            request = RunRequest(checked(composed), Path(HydraConfig.get().runtime.output_dir), job_overrides())
            try:
                outcomes.append(Supervisor(request, self.helpers).run())
            except PipelineError as error:
                # Hydra would print a line of its own before ours.
                outcomes.append(error)

        self.hydra.run(self.config_name, job, list(self.overrides), with_log_configuration=False)
        if isinstance(outcomes[0], PipelineError):
            raise outcomes[0]
        return outcomes[0]


def job_overrides() -> list[str]:
    return list(OmegaConf.to_container(HydraConfig.get().overrides.task))  # type: ignore[arg-type]


def make_folder(path: str | Path) -> Path:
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
