"""The steps of a chain, each as the config of a run."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.bundled import is_bundled
from pipeline.errors import PipelineError

STEP_GROUPS = ("model", "task", "engine", "device")
STEP_VALUES = ("precision", "batch_size", "threads", "streams", "seed")
STEP_MAPPINGS = ("data", "parity", "engine_options", "stages")
STEP_KEYS = (*STEP_GROUPS, *STEP_VALUES, *STEP_MAPPINGS, "where")
#: The keys of `data` that say what the model reads. The others say how the file is read, which is done once.
STEP_DATA = ("column", "inputs", "label", "group", "sequence_length", "shapes", "dtypes", "max_pixels", "gaps_as_nan")

TEMPLATE_COLUMN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
#: The start of an override that a message suggests, if its key is one that a step takes.
SUGGESTED_KEY = re.compile(
    rf"(?<![\w./-])(?=(?:{'|'.join(key for key in STEP_KEYS if key != 'data')}|data\.(?:{'|'.join(STEP_DATA)}))"
    r"(?:\.[\w.]+)?=\S)"
)


@dataclass(frozen=True)
class Step:
    name: str
    #: The config of a run of this step alone.
    config: dict[str, Any]
    #: The values that each column may hold in a row that the step takes.
    where: dict[str, list[Any]]
    #: The columns that it names for its model to read, as the user spelt them.
    columns: list[str]


def steps_in(config: Any) -> Any:
    """The config's `steps`, or None. Numbers there, as in `+steps=100`, are a key of the user's own."""
    steps = config.get("steps")
    values = steps if isinstance(steps, Sequence) and not isinstance(steps, str) else [steps]
    return None if all(isinstance(value, int | float) for value in values) else steps


def steps_of(config: Mapping[str, Any]) -> list[Step]:
    """The steps of a checked config, in order. What a step does not set, it takes from the top level."""
    shared = {key: value for key, value in config.items() if key != "steps"}
    return [_step(name, own, shared) for name, own in (steps_in(config) or {}).items()]


@contextmanager
def in_step(name: str) -> Iterator[None]:
    """Name the step in an error of ours, and in the overrides that it suggests."""
    try:
        yield
    except PipelineError as error:
        error.args = (f"Step '{name}': {SUGGESTED_KEY.sub(f'steps.{name}.', str(error))}",)
        raise


def merged(base: Any, over: Any) -> Any:
    """`over` on top of `base`, mapping by mapping."""
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: merged(base.get(key), value) for key, value in over.items()}}


def _step(name: str, own: Mapping[str, Any], shared: dict[str, Any]) -> Step:
    config = shared | {key: own[key] for key in (*STEP_GROUPS, *STEP_VALUES) if key in own}
    config |= {key: merged(shared[key], own.get(key, {})) for key in STEP_MAPPINGS}
    data, in_template = own.get("data", {}), _template_columns(own["task"])
    # A step that says what it reads, in any of the three ways, reads nothing else.
    if in_template or data.get("column") is not None or data.get("inputs"):
        data = {"column": None, "inputs": {}, **data}
    config = copy.deepcopy(config | {"data": shared["data"] | data})
    named = [config["data"]["column"], *config["data"]["inputs"].values(), in_template]
    columns = (str(each) for one in named if one is not None for each in (one if isinstance(one, list) else [one]))
    return Step(name, config, copy.deepcopy(own.get("where", {})), list(dict.fromkeys(columns)))


def _template_columns(task: Mapping[str, Any]) -> list[str]:
    # With labels, the template is a zero-shot hypothesis. A user's task may mean anything by it.
    if task.get("labels") or not is_bundled(task["_target_"]):
        return []
    return [column for column in TEMPLATE_COLUMN.findall(str(task.get("template") or "")) if column]
