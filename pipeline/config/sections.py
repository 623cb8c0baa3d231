"""Check one section of a config, such as a model's or a task's."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from pipeline.bundled import is_bundled
from pipeline.config.bundled import bundled_options, task_keys
from pipeline.config.explain import unknown_key
from pipeline.config.old_names import is_unset
from pipeline.config.quoting import literal
from pipeline.config.rules import check_fields
from pipeline.config.schema import GROUP_SCHEMAS, TrackingConfig
from pipeline.errors import RequestError, suggest


def resolved(config: DictConfig, key: str) -> Any:
    try:
        if not OmegaConf.is_config(value := config[key]):
            return value
        plain: Any = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise RequestError(f"{error.full_key} is required here. Add {error.full_key}=...") from error
    return plain | {"experiment": None} if key == "tracking" and has_default_experiment(config) else plain


def has_default_experiment(config: DictConfig) -> bool:
    given = OmegaConf.to_container(config.tracking)
    return isinstance(given, dict) and given.get("experiment") == TrackingConfig.experiment


def check_section(schema: type, values: Mapping[str, Any], section: str) -> None:
    known = [field.name for field in fields(schema)]
    # A plug-in may borrow a bundled schema and add keys for its own class.
    if is_bundled(str(values.get("_target_", __name__))):
        for key in values:
            if key not in known:
                raise unknown_key(f"{section}.{key}", [f"{section}.{name}" for name in known])
    check_fields(schema, values, f"{section}.")


def own_options(task: dict[str, Any]) -> dict[str, Any]:
    """The task's own options: a bundled one takes only the keys in its YAML file. Another's key is dropped if unset."""
    if (name := bundled_options("task").get(task["_target_"])) is None:
        return task
    known, every = ["_target_", *task_keys()[name]], task_keys()["auto"]
    for key, value in task.items():
        if key not in known and not (key in every and is_unset(key, value)):
            raise unknown_key(f"task.{key}", [f"task.{own}" for own in known])
    return {key: value for key, value in task.items() if key in known}


def without_schema(group: str, values: dict[str, Any]) -> dict[str, Any]:
    """The values of a user's group file that names no schema, with the defaults and checks of the one it means."""
    schemas = GROUP_SCHEMAS[group].values()
    meant = [schema for schema in schemas if getattr(schema, "_target_", None) == values.get("_target_")]
    if not meant:
        if "_target_" not in values:
            example = "auto" if group in GROUP_SCHEMAS[group] else next(iter(GROUP_SCHEMAS[group]), "auto")
            raise RequestError(
                f"The {group} config names no class. Set its _target_, or start the file from a bundled one: "
                f"`defaults: [{example}, _self_]`."
            )
        return values
    typed = OmegaConf.create({group: OmegaConf.merge(OmegaConf.structured(meant[0]), literal(values))})
    complete: dict[str, Any] = resolved(typed, group)
    check_section(meant[0], complete, group)
    return complete


def check_engine_options(by_engine: Mapping[str, Any], engine_names: Collection[str] | None) -> None:
    for name, options in by_engine.items():
        if engine_names is not None and name not in engine_names:
            raise RequestError(f"engine_options names the unknown engine '{name}'. {suggest(name, engine_names)}")
        if not isinstance(options, dict):
            raise RequestError(f"engine_options.{name} is a mapping. Write engine_options.{name}.OPTION=VALUE.")
