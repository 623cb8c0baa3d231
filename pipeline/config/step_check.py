"""Check the steps of a composed config, and what stands beside them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.bundled import is_bundled
from pipeline.config.bundled import default_settings
from pipeline.config.explain import unknown_key
from pipeline.config.old_names import is_unset
from pipeline.config.quoting import literal
from pipeline.config.rules import check_fields, typed_values, unquoted
from pipeline.config.schema import (
    MODEL_SCHEMAS,
    BenchmarkConfig,
    DataConfig,
    DeviceConfig,
    EngineConfig,
    HubConfig,
    ParityConfig,
    PredictConfig,
    RunConfig,
)
from pipeline.config.secrets import is_secret
from pipeline.config.sections import check_engine_options, own_options, resolved, without_schema
from pipeline.config.steps import STEP_DATA, STEP_GROUPS, STEP_KEYS, STEP_MAPPINGS, STEP_VALUES, in_step, merged
from pipeline.config.targets import stage_order
from pipeline.errors import RequestError, brief, nearest

STEP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


def refuse_beside_steps(config: DictConfig) -> None:
    """Refuse the top-level settings that no step would get."""
    given: Any = OmegaConf.to_container(config)
    model = vars(HubConfig(**default_settings("model")))
    for group, defaults in (("model", model), ("task", default_settings("task"))):
        for key, value in given[group].items() if isinstance(given.get(group), dict) else ():
            if value != defaults.get(key) and not is_unset(key, value):
                raise not_beside_steps(group if key == "_target_" else f"{group}.{key}")
    for key in ("label", "group"):
        if given.get("data", {}).get(key) is not None:
            raise not_beside_steps(f"data.{key}")


def not_beside_steps(key: str) -> RequestError:
    return RequestError(f"{key} has no effect beside `steps`. Set it in the step that it is for: steps.NAME.{key}=...")


def checked_steps(steps: Any, run: Mapping[str, Any], engine_names: Collection[str] | None) -> dict[str, Any]:
    """The steps, each with its groups in full and, of its other keys, those that it sets."""
    if not (isinstance(steps, dict) and all(isinstance(step, dict) for step in steps.values())):
        raise RequestError("`steps` is a mapping from each step's name to its keys, as in `mood: {model: sst2}`.")
    _check_names(list(steps))
    checked = {}
    for name, step in steps.items():
        with in_step(name):
            _check_keys(step)
            _require_model(step, name, list(steps))
            checked[name] = _checked_step(step, run, engine_names)
    if (job := run["job"]["_target_"]) != PredictConfig._target_:
        own = "job=benchmark" if job == BenchmarkConfig._target_ else job
        raise RequestError(f"Steps run only as job=predict, and this is {own}. Add job=predict.")
    return checked


def _check_names(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not STEP_NAME.fullmatch(name):
            raise RequestError(
                f"A step cannot be called '{name}', since its name goes into a folder's and its columns'. "
                "Start with a letter, and use up to 64 of A-Z, a-z, 0-9, _ and -."
            )
        if is_secret(name, "text"):
            raise RequestError(f"A step cannot be called '{name}', since that key marks a secret. Rename it.")
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise RequestError(f"The steps '{other}' and '{name}' differ only by case. Rename one.")


def _check_keys(step: Mapping[str, Any]) -> None:
    for key, value in step.items():
        if key in STEP_DATA:
            raise RequestError(f"Unknown key '{key}'. Did you mean 'data.{key}'?")
        if key not in STEP_KEYS and key in {"experiment", *(field.name for field in fields(RunConfig))}:
            raise RequestError(f"`{key}` is the same for the whole chain. Move it out of the step.")
        if key not in STEP_KEYS:
            raise unknown_key(key, STEP_KEYS)
        if key in STEP_GROUPS and not isinstance(value, dict):
            raise RequestError(f"Here `{key}` takes only settings, as {key}.KEY=VALUE. For another, start a new run.")
        if key in (*STEP_MAPPINGS, "where") and not isinstance(value, dict | None):
            entry = "COLUMN" if key == "where" else "KEY"
            raise RequestError(f"`{key}` is a mapping, and not '{value}'. Write `{key}: {{{entry}: VALUE}}`.")
    for key in step.get("data") or ():
        if key not in STEP_DATA and key in {field.name for field in fields(DataConfig)}:
            raise RequestError(f"data.{key} says how the input is read, which is done once. Move it out of the step.")


def _require_model(step: Mapping[str, Any], name: str, names: list[str]) -> None:
    if "_target_" not in step.get("model", {}):
        meant = nearest(name, [other for other in names if other != name])
        guess = f"Did you mean the step '{meant}'? If not, add" if meant else "Add"
        raise RequestError(f"It names no model. {guess} model=NAME, model.repo=ORG/NAME or model.path=PATH.")


def _checked_step(step: Mapping[str, Any], run: Mapping[str, Any], engines: Collection[str] | None) -> dict[str, Any]:
    own = {"model": _model(step["model"]), "task": own_options(without_schema("task", step.get("task", {})))}
    for key, schema in (("engine", EngineConfig), ("device", DeviceConfig)):
        # A user's engine takes what its class takes.
        is_ours = is_bundled(str(step.get(key, {}).get("_target_", __name__)))
        if key in step:
            own[key] = _typed(schema, step[key], key) if is_ours else step[key]
    values = {key: step[key] for key in STEP_VALUES if step.get(key) is not None}
    own |= typed_values(RunConfig, unquoted(RunConfig, values), "")
    for key, section in (("data", DataConfig), ("parity", ParityConfig)):
        if given := step.get(key):
            own[key] = {name: value for name, value in _typed(section, given, key).items() if name in given}
    own |= {key: step[key] for key in ("engine_options", "stages") if step.get(key)}
    check_engine_options(own.get("engine_options", {}), engines)
    stage_order(merged(run["stages"], own.get("stages", {})))
    if where := step.get("where"):
        own["where"] = {str(column): _wanted(column, wanted) for column, wanted in where.items()}
    return own


def _model(values: dict[str, Any]) -> dict[str, Any]:
    schema = next((one for one in MODEL_SCHEMAS.values() if vars(one)["_target_"] == values["_target_"]), None)
    return _typed(schema, values, "model") if schema else values


def _typed(schema: type, values: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The section's values with the schema's defaults, converted and checked."""
    known = [field.name for field in fields(schema)]
    for key in (key for key in values if key not in known):
        shown = STEP_DATA if schema is DataConfig else known
        raise unknown_key(f"{section}.{key}", [f"{section}.{name}" for name in shown])
    try:
        typed = OmegaConf.create({section: schema})
        typed.merge_with({section: literal(values)})
        complete = unquoted(schema, resolved(typed, section))
    except OmegaConfBaseException as error:
        raise RequestError(f"Bad value for {error.full_key or section}: {brief(error)}.") from error
    check_fields(schema, complete, f"{section}.")
    return complete


def _wanted(column: str, given: Any) -> list[Any]:
    values = given if isinstance(given, list) else [given]
    if not values or not all(isinstance(value, str | int | float | None) for value in values):
        raise RequestError(f"where.{column} cannot be '{given}'. Give the value to pick, or a list of values.")
    return values
