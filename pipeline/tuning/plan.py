"""From `tune`'s overrides to its space, and from a candidate to a config."""

from dataclasses import dataclass
from typing import Any, Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from pipeline.analysis.figures import LATENCY
from pipeline.analysis.labels import PHASE
from pipeline.config.bundled import bundled_options
from pipeline.config.overrides import key_in
from pipeline.config.rules import check_fields, unquoted
from pipeline.config.schema import BenchmarkConfig, PredictConfig, RunConfig, TuneConfig
from pipeline.config.settings import leaves
from pipeline.config.steps import steps_in
from pipeline.engines.table import EngineType
from pipeline.errors import RequestError
from pipeline.runs.launch import Launch
from pipeline.runs.supervisor import for_worker
from pipeline.sweeps.size import count_values, require_few_enough
from pipeline.tuning.space import KEYS, Candidate, Space, not_searched

TRIAL_JOB = {"repeats": 1, "warmup": 3, "min_calls": 3, "profile": False, "score": False}


@dataclass(frozen=True)
class Plan:
    #: The config, as the user gave it.
    config: dict[str, Any]
    #: The overrides that hold for every trial.
    overrides: list[str]
    #: The option chosen in each config group.
    choices: dict[str, str]
    engines: dict[str, dict[str, Any]]
    space: Space

    @classmethod
    def make(cls, launch: Launch) -> Self:
        overrides, listed = _split(launch)
        config = launch.config(overrides)
        settings = TuneConfig(**config["tune"])
        choices = dict(launch.compose(overrides=overrides).hydra.runtime.choices)
        is_predict = _check(config, settings)
        allowed = {key: value if isinstance(value, list) else [value] for key, value in leaves(settings.space)}
        for key, override in listed.items():
            require_few_enough(count_values(override), config["sweep"]["max_jobs"], f"The values of {key} make")
            allowed[key] = list(override.sweep_iterator(Override._convert_value))
        named, allowed = list(allowed), _pinned(config, choices, overrides) | allowed
        for key, values in list(allowed.items()):
            if key not in KEYS and not key.startswith("task."):
                raise not_searched(key, KEYS)
            allowed[key] = values = [unquoted(RunConfig, {key: value})[key] for value in values]
            for value in values:
                if key == "device":
                    launch.config([*overrides, f"device={value}"])
                check_fields(RunConfig, {key: value})
            if not values or (key in ("engine", "device") and "auto" in values):
                del allowed[key]
        engines = {
            name: (config if name == choices["engine"] else launch.config([*overrides, f"engine={name}"]))["engine"]
            for name in allowed.get("engine", [str(name) for name in EngineType])
        }
        options = launch.helpers.call("pipeline.tuning.options:find_options", for_worker(config), engines, allowed)
        keys = [*KEYS, *(f"task.{name}" for name in options.hints.options)]
        if foreign := [key for key in named if key not in keys]:
            raise not_searched(foreign[0], keys)
        space = Space(options, allowed, settings.objective == "latency", is_predict)
        for variant in options.variants:
            space.layouts(variant)
        return cls(config, overrides, choices, engines, space)

    @property
    def settings(self) -> TuneConfig:
        return TuneConfig(**self.config["tune"])

    @property
    def metric(self) -> str:
        return LATENCY if self.space.for_latency else self.space.options.hints.rate

    def config_of(self, candidate: Candidate) -> dict[str, Any]:
        kind, _, index = candidate.device.partition(":")
        device = {**self.config["device"], "type": kind, "index": int(index or 0)}
        numbers = {key: getattr(candidate, key) for key in ("precision", "threads", "streams", "batch_size")}
        task = {**self.config["task"], **dict(candidate.task)}
        return {**self.config, "engine": self.engines[candidate.engine], "device": device, "task": task, **numbers}

    def trial(self, candidate: Candidate, phase: str, timeout_s: float | None) -> dict[str, Any]:
        config = self.config_of(candidate)
        if self.space.batches_are_ceilings:
            config["job"] = {**config["job"], "output": None, "update": False, "profile": False}
            config["data"] = {**config["data"], "limit": config["data"]["limit"] or self.space.options.hints.trial_rows}
        else:
            config["job"] = {**config["job"], **TRIAL_JOB, "duration_s": self.settings.trial_s}
        tracking = {**config["tracking"], "tags": {**config["tracking"]["tags"], PHASE: phase}}
        limits = [limit for limit in (timeout_s, config["timeout_s"]) if limit]
        return config | {"tracking": tracking, "objective": self.metric, "timeout_s": min(limits, default=None)}


def _split(launch: Launch) -> tuple[list[str], dict[str, Override]]:
    """Overrides with one value, and by their keys those with several."""
    single, listed, parser = [], {}, OverridesParser.create()
    for text, parsed in zip(launch.overrides, parser.parse_overrides([*launch.overrides]), strict=True):
        if parsed.is_discrete_sweep():
            listed[key_in(text)] = parsed
        elif parsed.is_sweep_override():
            raise RequestError(f"tune needs a list of values for {key_in(text)}, such as 1,2,4 or range(1,5).")
        else:
            single.append(text)
    return single, listed


def _pinned(config: dict[str, Any], choices: dict[str, str], overrides: list[str]) -> dict[str, list[Any]]:
    """The values that the config fixes: whatever is not `auto` stays as it is."""
    values, device = {key: config[key] for key in KEYS}, config["device"]
    is_auto = bundled_options("engine").get(config["engine"]["_target_"]) == "auto"
    values["engine"] = "auto" if is_auto else choices["engine"]
    values["device"] = (device["type"] + (f":{device['index']}" if device["index"] else "")).replace("auto:", "gpu:")
    # A task's option is open while it is null, unless the command says null.
    given, of_the_task = set(map(key_in, overrides)), {f"task.{name}": value for name, value in config["task"].items()}
    values |= {key: value for key, value in of_the_task.items() if value is not None or key in given}
    return {key: [value] for key, value in values.items() if value != "auto"}


def _check(config: dict[str, Any], settings: TuneConfig) -> bool:
    """Refuse what tune cannot measure, and return whether the trials are predict jobs."""
    if steps := steps_in(config):
        raise RequestError(
            "tune takes one model, and this is a chain of steps. Tune a step's model alone, with `pipeline tune "
            f"model=NAME`, or sweep the step: `pipeline -m ... steps.{next(iter(steps))}.precision=fp32,int8`."
        )
    is_predict: bool = config["job"]["_target_"] == PredictConfig._target_
    if not is_predict and config["job"]["_target_"] != BenchmarkConfig._target_:
        raise RequestError("tune measures with job=benchmark or job=predict. Use one of those.")
    if is_predict and (settings.objective == "latency" or settings.max_p99_ms is not None):
        raise RequestError("job=predict measures no latency. To tune for latency, or under a p99, use job=benchmark.")
    if not is_predict and config["job"]["scenario"] != "loop":
        raise RequestError("tune measures with the plain loop. Remove job.scenario, or sweep it with -m.")
    if settings.register and not config["tracking"]["enabled"]:
        raise RequestError("tune.register needs MLflow. Drop tracking=none.")
    return is_predict
