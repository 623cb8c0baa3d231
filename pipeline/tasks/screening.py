"""Refuse a request from the model's config.json alone, before its weights are fetched or loaded.

Which task runs is settled only once the model is loaded, so a request is refused here only if every task that might
run refuses it.
"""

import re
from collections.abc import Mapping
from typing import Any

from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError, UnsupportedError
from pipeline.files import read_json_if_present
from pipeline.models.model import Format
from pipeline.sources.base import Preview
from pipeline.tasks.auto import AutoTask
from pipeline.tasks.base import RunFacts, Task, check_group
from pipeline.tasks.table import TASKS, bundled_tasks

#: The tasks that run only the models that they suit. The others try any model that they are asked to.
STRICT = ("transcribe", "speak", "generate")
#: Written out: the start of an array of numbers, and one number in any locale.
ARRAY = re.compile(r"\s*\[[\s\[]*([-+.\d]|nan|inf|null|none|true|false)", re.IGNORECASE)
NUMBER = re.compile(r"[-+.,'\s\d]*\d[-+.,\s\de]*|true|false", re.IGNORECASE)
#: The characters of a cell that are looked at, and the columns that a message lists.
CELL_START, MOST_COLUMNS = 64, 20


def screen(task: Task | AutoTask, run: RunFacts, model: Preview) -> None:
    if any(
        kind.suits.__qualname__ == "Task.suits" for kind in bundled_tasks() if kind.name not in ("speak", "tensors")
    ):
        return
    config, data = model.config(), run.data
    suited = _suited(model, config)
    try:
        if isinstance(task, Task):
            _check_named(task, suited, config, data)
        elif type(task) is AutoTask:
            _check_auto(task, suited, config, data)
    except RequestError as error:
        raise type(error)(f"{error}\n{_findings(model, config, suited, data)}") from None


def _suited(model: Preview, config: Mapping[str, Any]) -> list[type[Task]]:
    """The tasks that `task=auto` may choose from, besides `tensors`."""
    tasks = dict(zip(TASKS, bundled_tasks(), strict=True))
    if model.format is Format.GGUF:
        return [tasks["generate"]]
    # A sentence-transformers model is loaded without the head that its config names.
    if any(
        module.get("type", "").endswith("Pooling") for module in read_json_if_present(model.folder / "modules.json")
    ):
        return [kind for name, kind in tasks.items() if name == "embed" or (name not in STRICT and kind.suits(config))]
    return [kind for kind in tasks.values() if kind.suits(config)]


def _check_named(task: Task, suited: list[type[Task]], config: Mapping[str, Any], data: Dataset | None) -> None:
    is_bundled = type(task).__module__.startswith("pipeline.")
    if is_bundled and task.name in STRICT and type(task) not in suited:
        raise UnsupportedError(f"The task {task.name} cannot run this model. Remove task=, or name another model.")
    # A user's subclass may read other columns than the task whose check it inherits.
    if data and (is_bundled or not task.check_data.__module__.startswith("pipeline.")):
        _check_data(task, config, data)


def _check_auto(auto: AutoTask, suited: list[type[Task]], config: Mapping[str, Any], data: Dataset | None) -> None:
    foreign, refusals = [], []
    for kind in suited:
        try:
            task = auto.make(kind)
        except RequestError as error:
            foreign.append(error)
            continue
        try:
            if data:
                _check_data(task, config, data)
        except RequestError as error:
            refusals.append(error)
        else:
            return
    if data is None or _may_hold_tensors(data):
        try:
            auto.make(bundled_tasks()[-1])
        except RequestError as error:
            foreign.append(error)
        else:
            return
    if errors := refusals + foreign:
        raise errors[0]
    raise UnsupportedError(
        "No task answers with this kind of model. Name another model, give task=tensors a column for each of its "
        "inputs, or write a task of your own. For a text model's hidden states, set task=embed."
    )


def _check_data(task: Task, config: Mapping[str, Any], data: Dataset) -> None:
    data.require(task.wants())
    check_group(task, data.config.group)
    task.check_data(config, data)


def _may_hold_tensors(data: Dataset) -> bool:
    """Whether `tensors` might find its inputs here. Their names are known only once the model is loaded."""
    if data.config.inputs or data.find_column("input_ids"):
        return True
    others = data.unnamed_choices
    unnamed = data.chosen_columns or (others if len(others) == 1 else [])
    rows = next(data.windows())
    for name in () if data.media else dict.fromkeys([*unnamed, *others]):
        # A column of plain numbers, such as ids, is an input only if it is the one to be read.
        texts = (str(cell[:1] if isinstance(cell, list) else cell)[:CELL_START] for cell in rows.values(name))
        if any(ARRAY.match(text) or (name in unnamed and NUMBER.fullmatch(text)) for text in texts):
            return True
    return False


def _findings(model: Preview, config: Mapping[str, Any], suited: list[type[Task]], data: Dataset | None) -> str:
    names = config.get("architectures") or [config.get("architecture") or config.get("model_type") or model.format]
    own = " or ".join(kind.name for kind in suited)
    lines = [f"The model: {model.name}, of the kind {names[0]}" + (f", for the task {own}." if own else ".")]
    lines.append(f"The tasks: {', '.join(sorted(TASKS))}.")
    if data:
        columns = data.schema.names
        more = f" and {len(columns) - MOST_COLUMNS:,} more" if len(columns) > MOST_COLUMNS else ""
        lines.append(f"The columns: {', '.join(columns[:MOST_COLUMNS])}{more}.")
    return "\n".join(f"  {line}" for line in lines)
