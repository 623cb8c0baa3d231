"""The config loader for a sweep's jobs."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.endpoint import keep_options_apart
from pipeline.config.loader import Loader, as_current
from pipeline.config.overrides import key_in, prepare_override
from pipeline.config.quoting import to_override_value, with_texts_quoted
from pipeline.errors import RequestError
from pipeline.files import is_uri, user_path

CASE = "+sweep.case="
SHARED = (
    *("output_dir", "tracking.enabled", "tracking.uri", "tracking.experiment"),
    *("sweep.fail_fast", "sweep.resume", "sweep.max_jobs"),
)
#: A job's number, which is not known until it starts.
NUMBERED = re.compile(r"\$\{hydra:job\.(num|id)\}")
# Hydra composes every job once to check it and again to run it. This many are kept in between.
KEPT_CONFIGS = 256


class SweepLoader(Loader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: Each job's overrides, once when the sweeper checks it and once more when it is launched.
        self.composed_jobs: list[tuple[str, ...]] = []
        self._kept: dict[tuple[str, ...], DictConfig] = {}
        #: For each job.output, the first job that names it, and whether that one is an update.
        self._writers: dict[str, tuple[tuple[str, ...], bool]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": {}}

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        job = tuple(sweep_overrides)
        self.composed_jobs.append(job)
        # A sweeper may repeat a job, or check none beforehand; a config that has been launched is spent.
        if (kept := self._kept.pop(job, None)) and OmegaConf.is_missing(kept.hydra.job, "num"):
            return kept
        # A sweeper writes the values of choice() and its kin without their quotes.
        overrides = list(map(_requoted, self._with_case(master_config, sweep_overrides)))
        config = super().load_sweep_config(master_config, overrides)
        keep_options_apart(config, master_config)
        for key in SHARED:
            if shared_value(master_config, key) != OmegaConf.select(config, key):
                raise not_shared(key)
        self._require_own_output(job, config)
        if len(self._kept) < KEPT_CONFIGS:
            self._kept[job] = config
        return config

    def _require_own_output(self, job: tuple[str, ...], config: DictConfig) -> None:
        """An update may replace its output, so each job would replace that of the one before it."""
        given: Any = OmegaConf.to_container(config.job)
        if not given.get("output") or NUMBERED.search(str(given["output"])):
            return
        with as_current(current := copy.deepcopy(config)):
            output, is_update = current.job.output, bool(current.job.get("update"))
        place = str(output if is_uri(output) else user_path(output).resolve())
        first, first_is_update = self._writers.setdefault(place, (job, is_update))
        if first != job and (is_update or first_is_update):
            raise RequestError(
                f"With job.update=true, each job of this sweep would replace the last one's {output}. Give each a "
                f"name of its own: put what is swept in it as ${{KEY}}, or write "
                f"'job.output=out_${{hydra:job.num}}{Path(output).suffix}'."
            )

    def _with_case(self, master: DictConfig, overrides: list[str]) -> list[str]:
        """The overrides with their case spelt out. The command line comes last, so it wins over the case."""
        rest = [text for text in overrides if not text.startswith(CASE)]
        if len(rest) == len(overrides):
            return rest
        number = int(next(text for text in overrides if text.startswith(CASE)).removeprefix(CASE))
        case = OmegaConf.to_container(master.sweep)["cases"][number]  # type: ignore[call-overload,index]
        if not isinstance(case, Mapping):
            raise RequestError(f"Case {number + 1} of sweep.cases is no mapping. Write it as {{engine: torch}}.")
        given = {key_in(text) for text in rest}
        own = (f"{key}={_as_typed(value)}" for key, value in case.items() if str(key).lstrip("+~") not in given)
        return [*(prepare_override(text, self._vault, sweeping=False) for text in own), *rest]


def shared_value(master: DictConfig, key: str) -> Any:
    try:
        return OmegaConf.select(master, key, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise not_shared(key) from error


def not_shared(key: str) -> RequestError:
    return RequestError(f"A sweep has one folder and one parent run, so all jobs share {key}. Give it one value.")


def _requoted(override: str) -> str:
    key, equals, value = override.partition("=")
    return f"{key}={with_texts_quoted(key, value)}" if equals else override


def _as_typed(value: Any) -> str:
    is_word = isinstance(value, str) and value[:1].isalpha() and value.replace(":", "").replace("_", "").isalnum()
    return str(value) if is_word and value.lower() not in ("true", "false", "null") else to_override_value(value)
