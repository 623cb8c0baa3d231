"""The table of bundled tasks, and making a task from its config."""

import inspect
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from pipeline.bundled import is_bundled
from pipeline.config.bundled import bundled_target, task_keys
from pipeline.config.old_names import SHARED_OPTIONS, is_unset
from pipeline.config.rules import typed_values
from pipeline.config.targets import import_object, instantiate
from pipeline.tasks.base import Task

#: In the order that `task=auto` tries them. Each one's class is the `_target_` of its YAML file.
TASKS = (
    "transcribe",
    "speak",
    "generate",
    "classify_image",
    "detect_objects",
    "embed_image",
    "embed",
    "rerank",
    "classify_tokens",
    "answer_question",
    "classify_zero_shot",
    "classify_text",
    # It matches any model, so it stays last.
    "tensors",
)


def bundled_tasks() -> list[type[Task]]:
    return [import_object(bundled_target("task", name), "task._target_") for name in TASKS]


def make_task(settings: Mapping[str, Any]) -> Any:
    """The task that a config names. Unset options that its YAML file took from another task's are dropped."""
    kind = import_object(settings["_target_"], "task._target_")
    accepted = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    given = {}
    for key, value in settings.items():
        if key not in task_keys()["auto"] or not is_unset(key, value):
            given[key] = value
        elif key in accepted or (takes_any and key in SHARED_OPTIONS):
            stays_none = accepted[key].default is None if key in accepted else is_bundled(kind)
            given[key] = value if stays_none else SHARED_OPTIONS.get(key)
    has_own_fields = is_dataclass(kind) and is_bundled(kind)
    return instantiate(typed_values(kind, given, "task.") if has_own_fields else given, "task")
