"""From overrides and YAML files to a config, on a Hydra of our own."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hydra import version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from pipeline.config.check import checked
from pipeline.config.explain import explain
from pipeline.config.loader import Loader, as_current
from pipeline.config.overrides import prepare_override
from pipeline.config.secrets import Secrets, Vault
from pipeline.config.steps import steps_in
from pipeline.config.sweep_loader import SweepLoader
from pipeline.errors import PipelineError, RequestError
from pipeline.files import user_path


@dataclass
class Composer:
    """Composes configs inside a `with` block. An error that leaves the block is explained, with its secrets masked."""

    overrides: Sequence[str]
    config_dir: str | os.PathLike[str] | None = None
    config_name: str = "config"
    sweeping: bool = False

    def __enter__(self) -> Self:
        if isinstance(self.overrides, str):
            raise RequestError('Give the overrides as a list, as in ["model=tiny", "engine=torch"].')
        with ExitStack() as stack:
            self._enter(stack)
            self._stack = stack.pop_all()
        return self

    def _enter(self, stack: ExitStack) -> None:
        folder = user_path(self.config_dir) if self.config_dir else None
        self._vault = stack.enter_context(Vault())
        try:
            self.overrides = [prepare_override(text, self._vault, self.sweeping) for text in self.overrides]
        except RecursionError as error:
            raise explain(error) from None
        self.loader = SweepLoader(folder, self._vault)
        self.hydra = stack.enter_context(_own_hydra(self.loader))
        #: Where the user's own modules are. Composing adds the config's search path.
        self.import_paths = [str(path) for path in (folder, Path.cwd()) if path]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        secrets = self._vault.secrets
        self._stack.close()
        if isinstance(error, HydraException):
            error = explain(error)
        if isinstance(error, PipelineError) and error.record is None:
            raise type(error)(secrets.mask_text(str(error))) from None

    def compose(self, mode: RunMode = RunMode.RUN, overrides: Sequence[str] | None = None) -> DictConfig:
        given = self.overrides if overrides is None else overrides
        config = self.loader.load_configuration(self.config_name, list(given), mode)
        searched = (path.removeprefix("file://") for path in config.hydra.searchpath if not path.startswith("pkg:"))
        self.import_paths[:] = dict.fromkeys([*self.import_paths, *searched])
        return config

    def config(self, overrides: Sequence[str] | None = None) -> dict[str, Any]:
        """The config as checked, plain data, for a run that Hydra does not start."""
        with as_current(composed := self.compose(overrides=overrides)):
            return checked(composed)

    def names_steps(self, overrides: Sequence[str]) -> bool:
        """Whether the config is a chain's. Composing it afterwards costs nothing more."""
        self.loader.check_values = False
        try:
            return bool(steps_in(self.compose(overrides=overrides)))
        finally:
            self.loader.check_values = True

    @property
    def secrets(self) -> Secrets:
        """The secrets of the overrides, the environment and the configs that were shown."""
        return self._vault.secrets

    def unchecked(self, config_name: str, overrides: Sequence[str]) -> DictConfig:
        """The config as composed, which may still lack required values."""
        self.loader.check_values = False
        try:
            return self.loader.load_configuration(config_name, list(overrides), RunMode.MULTIRUN)
        finally:
            self.loader.check_values = True


@contextmanager
def _own_hydra(loader: Loader) -> Iterator[Hydra]:
    """Put our Hydra in place of the global one, which a caller that is a Hydra app gets back."""
    holder = GlobalHydra.instance()
    theirs, their_base = holder.hydra, version.VersionBase.instance().version_base
    version.setbase("1.3")
    holder.hydra = Hydra("pipeline", loader)
    try:
        yield holder.hydra
    finally:
        holder.hydra, version.VersionBase.instance().version_base = theirs, their_base
