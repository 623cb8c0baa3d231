"""From a config's `_target_` to an object."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.bundled import is_bundled
from pipeline.errors import RequestError, brief, suggest

HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_")


def instantiate(settings: Mapping[str, Any], where: str) -> Any:
    target, arguments = _resolve(settings, where)
    return target(**arguments)


def instantiate_stage(settings: Mapping[str, Any], where: str) -> Callable[..., Any]:
    """A stage's callable. A class is constructed with the settings; a function gets them after the context."""
    target, arguments = _resolve(settings, where)
    stage = target(**arguments) if inspect.isclass(target) else functools.partial(target, **arguments)
    if not callable(stage):
        raise RequestError(f"{where} is not callable. Give {settings['_target_']} a __call__(self, context).")
    return stage


def stage_order(stages: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The stages in the config's order, except that `before: NAME` moves a stage up and null removes it."""
    entries = {name: {"_target_": s} if isinstance(s, str) else s for name, s in stages.items() if s is not None}
    order = list(entries)
    for name, entry in entries.items():
        if not isinstance(entry, Mapping) or "_target_" not in entry:
            raise RequestError(f"stages.{name} names no callable. Set stages.{name}._target_ to module.function.")
        if (before := entry.get("before")) is not None:
            order.remove(name)
            if before not in order:
                raise RequestError(f"stages.{name}.before names no other stage. {suggest(str(before), order)}")
            order.insert(order.index(before), name)
    return {name: {key: value for key, value in entries[name].items() if key != "before"} for name in order}


def import_object(path: str, key: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        if is_bundled(module):
            return getattr(importlib.import_module(module), name)
        # Slower to import, but it follows nested names and tells a missing module from a broken one.
        from hydra.utils import get_object

        return get_object(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RequestError(
            f"Cannot import {key} '{path}': {brief(error.__cause__ or error)}. Write it as module.name, "
            "with the module installed, in the working folder or under --config-dir."
        ) from error


def _resolve(settings: Mapping[str, Any], where: str) -> tuple[Any, dict[str, Any]]:
    """The target and its arguments. Hydra's `instantiate` would interpolate users' resolved text a second time."""
    path = settings["_target_"]
    target = import_object(path, f"{where}._target_")
    arguments = {key: _nested(value, f"{where}.{key}") for key, value in settings.items() if key not in HYDRA_KEYS}
    try:
        inspect.signature(target).bind_partial(**arguments)
    except TypeError as error:
        raise RequestError(f"{where} does not fit {path}: {error}.") from error
    return target, arguments


def _nested(value: Any, where: str) -> Any:
    if isinstance(value, Mapping):
        if "_target_" in value:
            return instantiate(value, where)
        return {key: _nested(child, f"{where}.{key}") for key, child in value.items()}
    return [_nested(child, where) for child in value] if isinstance(value, list) else value
