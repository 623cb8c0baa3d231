"""Spell out the options that steps name, so that the config pins each step."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from pipeline.config.endpoint import NO_MODEL, is_endpoint
from pipeline.config.schema import REQUIRED
from pipeline.config.step_drafts import Draft, drafts_of
from pipeline.config.steps import STEP_GROUPS, STEP_VALUES, in_step, merged
from pipeline.errors import RequestError

#: The config that a group's option composes to, unresolved.
ReadOption = Callable[[str, str], dict[str, Any]]
INTERPOLATED_KEY = re.compile(r"(?<!\\)\$\{(\w+)(?=[.}])")


def expand_steps(config: DictConfig, overrides: Sequence[Override], read: ReadOption) -> None:
    """Apply the overrides of steps, and put each option's settings in place of its name."""
    steps = {}
    for name, draft in drafts_of(_unresolved(config.steps), overrides, partial(_resolve, config)).items():
        with in_step(name):
            steps[name] = _expanded(name, draft, config, read)
    config.steps = steps or None


def _expanded(name: str, draft: Draft, config: DictConfig, read: ReadOption) -> dict[str, Any]:
    own_keys = {"model", "task", *draft.options, *draft.settings} & {*STEP_GROUPS, *STEP_VALUES}
    groups = {}
    for group in (group for group in STEP_GROUPS if group in own_keys):
        option, settings = draft.choice(group)
        if option not in (None, REQUIRED):
            base = read(group, str(_resolve(config, option)))
        elif group == "model" or "_target_" in settings:
            base = {}
        else:
            base = read(group, "auto") if group == "task" else _unresolved(config[group])
        groups[group] = merged(_pointing_at_step(base, name, own_keys), settings)
    if not groups["model"] and is_endpoint(groups.get("engine") or config.engine):
        groups["model"] = {"_target_": NO_MODEL}
    return groups | {key: value for key, value in draft.settings.items() if key not in groups}


def _pointing_at_step(value: Any, name: str, own_keys: set[str]) -> Any:
    """An option's settings, in which `${model.path}` or `${threads}` means the step's own where it has one."""
    if isinstance(value, dict):
        return {key: _pointing_at_step(child, name, own_keys) for key, child in value.items()}
    if isinstance(value, list):
        return [_pointing_at_step(child, name, own_keys) for child in value]
    if not isinstance(value, str):
        return value
    return INTERPOLATED_KEY.sub(lambda key: f"${{steps.{name}.{key[1]}" if key[1] in own_keys else key[0], value)


def _resolve(config: DictConfig, value: Any) -> Any:
    if not (isinstance(value, str) and "${" in value):
        return value
    return _unresolved(OmegaConf.create({"steps": value}, parent=config).steps)


def _unresolved(value: Any) -> Any:
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


def only_group(group: str, option: str, composed: DictConfig) -> dict[str, Any]:
    """The group's part of what an option's file composes to, which must be all of it."""
    tree: dict[str, Any] = _unresolved(composed)
    if others := [key for key in tree if key != group]:
        raise RequestError(
            f"{group}/{option}.yaml also sets `{others[0]}`, and a step takes only its {group} from it. "
            f"Move `{others[0]}` into the step."
        )
    return dict(tree.get(group) or {})
