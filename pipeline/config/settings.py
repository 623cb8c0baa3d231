"""A config as flat settings, less those that say only where results go."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.config.bundled import bundled_options, task_keys
from pipeline.config.steps import steps_in

#: Engine options with one of these words in their name make a runtime write files.
WRITES_FILES = re.compile(r"path|folder|prefix|dump|debug|context|(?<!pro)file|dir(?!ect(?!ory))", re.IGNORECASE)
BOOKKEEPING = (
    *("tracking", "sweep", "tune", "output_dir", "timeout_s", "objective"),
    *("job.address", "job.output", "job.overwrite"),
    *("model.output_dir", "model.tracking_uri", "model.token", "model.refresh"),
)
#: What a step's setting has before the key that it would have in a run.
OF_A_STEP = re.compile(r"^steps\.[^.]+\.")
#: Defaults that configs from before `task=generate` spell out, where later ones have null.
FORMER_DEFAULTS = {"parity.min_agreement": 0.95, "task.top_k": 1}


def predates_generation(config: Mapping[str, Any]) -> bool:
    return "max_perplexity_ratio" not in config.get("parity", {})


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings. A bundled `_target_` reads as the option that a user would type: `engine` is `torch`."""
    steps = steps_in(config)
    if not (isinstance(steps, Mapping) and all(isinstance(step, Mapping) for step in steps.values())):
        steps = {}
    # In a chain only the steps have a model and a task.
    apart = ("steps", "model", "task") if steps else ()
    settings = _flat({key: value for key, value in config.items() if key not in apart})
    for name, step in steps.items():
        settings |= {f"steps.{name}.{key}": value for key, value in _flat(step).items()}
    # Configs from before job.update lack the key.
    if settings.get("job.update") is False:
        del settings["job.update"]
    # Stored configs may spell out a top_k of 1 for a task that has no such option.
    if settings.get("task.top_k") == 1 and "top_k" not in task_keys().get(settings.get("task", ""), ["top_k"]):
        del settings["task.top_k"]
    if predates_generation(config):
        former = {k: v for k, v in FORMER_DEFAULTS.items() if k != "task.top_k" or settings.get("task") == "auto"}
        return {key: value for key, value in settings.items() if former.get(key) != value}
    return settings


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, value in leaves({key: value for key, value in config.items() if key not in BOOKKEEPING}):
        if key.endswith("._target_"):
            key = key.removesuffix("._target_")
            value = bundled_options(key.partition(".")[0]).get(value, value)
        if key not in BOOKKEEPING and value not in (None, {}, []):
            settings[key] = value
    return settings
