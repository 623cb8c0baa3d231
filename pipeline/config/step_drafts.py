"""Steps as users write them, in YAML and in overrides, brought into one shape."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.types import Override

from pipeline.config.overrides import ODD_ENTRY
from pipeline.config.schema import REQUIRED
from pipeline.config.steps import STEP_GROUPS, merged
from pipeline.errors import RequestError, nearest, suggest

#: The source that a model's setting implies.
SOURCE_KEYS = {"repo": "hub", "path": "files", "factory": "python", "uri": "mlflow"}
WHERE_ENTRY = re.compile(r"where\.(?P<name>.+)", re.DOTALL)
EXAMPLE = "as in `mood: {model: sst2, data: {column: text}}`"

#: What a value stands for, if it is an interpolation.
Resolve = Callable[[Any], Any]


@dataclass
class Draft:
    """One step, before its options' files are read."""

    #: The option that was named for a group, as in `model: sst2`.
    options: dict[str, str] = field(default_factory=dict)
    #: Everything else, nested.
    settings: dict[str, Any] = field(default_factory=dict)

    def add(self, key: str, value: Any, resolve: Resolve) -> None:
        if key in (*STEP_GROUPS, "data", "parity", "where"):
            value = resolve(value)
        if key in STEP_GROUPS and isinstance(value, str):
            self.options[key] = value
        elif key in STEP_GROUPS and value is None:
            self.remove(key)
        else:
            for part in reversed(_parts(key)):
                value = {part: value}
            self.settings = merged(self.settings, value)

    def remove(self, key: str) -> bool:
        """Whether the step had the key."""
        *parents, last = _parts(key)
        holder: Any = self.settings
        for part in parents:
            holder = holder.get(part) if isinstance(holder, dict) else None
        is_setting = isinstance(holder, dict) and last in holder
        if is_setting:
            del holder[last]
        return self.options.pop(key, None) is not None or is_setting

    def choice(self, group: str) -> tuple[str | None, dict[str, Any]]:
        """The group's option, named or implied, and its settings."""
        if not isinstance(given := self.settings.get(group, {}), Mapping):
            raise RequestError(f"`{group}` is an option's name or a mapping of settings, and not '{given}'.")
        settings = dict(given)
        if group in self.options or "_target_" in settings:
            return self.options.get(group), settings
        if "name" in settings:
            return str(settings.pop("name")), settings
        implied = {"model": SOURCE_KEYS, "device": {"type": "auto"}}.get(group, {})
        return next((option for key, option in implied.items() if key in settings), None), settings

    def put_over(self, written: "Draft") -> "Draft":
        """These overrides on the step in YAML. Settings that were written for one option do not pass to another."""
        for group in STEP_GROUPS:
            new = self.options.get(group)
            old, settings = written.choice(group)
            if new is not None:
                was_for_another = old not in (None, new, REQUIRED) or "_target_" in settings
                written.settings[group] = {} if was_for_another else settings
        return Draft(written.options | self.options, merged(written.settings, self.settings))


def is_step_override(override: Override) -> bool:
    """`steps=NAME` is left to Hydra: it picks a file in a user's folder `steps`."""
    key = override.key_or_group
    return key.startswith("steps.") or (key == "steps" and isinstance(override.value(), dict | None))


def drafts_of(steps: Any, overrides: Iterable[Override], resolve: Resolve) -> dict[str, Draft]:
    written, given = dict[str, Draft](), dict[str, Draft]()
    for name, key, value in _entries(steps or {}):
        # A step with nothing in it is kept, to be refused for having no model.
        written.setdefault(name, Draft()).add(key or "model", value, resolve)
    for override in overrides:
        path, value = override.key_or_group.partition(".")[2], None if override.is_delete() else override.value()
        if not path and value is None:
            written, given = {}, {}
            continue
        for name, key, setting in _entries({path: value} if path else value):
            if not key or override.is_delete():
                _remove(name, key, written, given)
                continue
            is_new = name not in written | given and not (override.is_add() or override.is_force_add())
            if is_new and (meant := nearest(name, written, cutoff=0.7)):
                raise RequestError(
                    f"There is no step '{name}'. Did you mean '{meant}'? To add a step, write +steps.{name}.model=NAME."
                )
            given.setdefault(name, Draft()).add(key, setting, resolve)
            if key in STEP_GROUPS and setting is None and name in written:
                written[name].remove(key)
    return {name: given.get(name, Draft()).put_over(written.get(name, Draft())) for name in written | given}


def _entries(steps: Any) -> Iterator[tuple[str, str, Any]]:
    """Each step's name with each of its keys and values. A step that is null has the key ''."""
    if not isinstance(steps, Mapping):
        raise RequestError(f"`steps` is a mapping from each step's name to its keys, {EXAMPLE}.")
    for path, step in steps.items():
        name, _, key = str(path).partition(".")
        if key or step is None:
            yield name, key, step
        elif isinstance(step, Mapping):
            yield from ((name, str(key), value) for key, value in (step or {"model": None}).items())
        else:
            raise RequestError(f"The step '{name}' is '{step}'. A step is a mapping of its keys, {EXAMPLE}.")


def _remove(name: str, key: str, written: dict[str, Draft], given: dict[str, Draft]) -> None:
    if name not in written | given:
        raise RequestError(f"There is no step '{name}' to change. {suggest(name, written | given)}")
    if not key:
        written.pop(name, None)
        given.pop(name, None)
        if not written | given:
            raise RequestError(f"'{name}' is the only step left. For a run without steps, write '~steps'.")
    elif not sum(drafts[name].remove(key) for drafts in (written, given) if name in drafts):
        raise RequestError(f"The step '{name}' has no {key} to remove.")


def _parts(key: str) -> list[str]:
    """A dotted key's parts. The name of a column or of a model's input may hold dots of its own."""
    if entry := WHERE_ENTRY.fullmatch(key):
        return ["where", entry["name"]]
    if entry := ODD_ENTRY.fullmatch(key):
        return [*entry["mapping"].split("."), entry["name"]]
    return key.split(".")
