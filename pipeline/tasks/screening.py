"""Refuse a request from the model's config.json alone, before its weights are fetched or loaded.

Which task runs is settled only once the model is loaded, so a request is refused here only if every task that might
run refuses it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pipeline.bundled import is_bundled
from pipeline.config.schema import PredictConfig
from pipeline.data.arrays import is_list
from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError, UnsupportedError
from pipeline.files import read_json_if_present
from pipeline.models.language import architecture_of
from pipeline.models.model import Format
from pipeline.models.timm_config import is_timm
from pipeline.sources.base import Preview
from pipeline.tasks.auto import AutoTask
from pipeline.tasks.base import RunFacts, Task, check_group
from pipeline.tasks.given_tensors import why_tensors
from pipeline.tasks.table import TASKS, bundled_tasks
from pipeline.tasks.tensors import Tensors

#: The tasks that run only the models that they suit.
STRICT = ("transcribe", "speak", "generate")
#: The tasks that try any model with their head.
HEADS = {"classify_tokens": "ForTokenClassification", "answer_question": "ForQuestionAnswering"}
#: The tasks whose `scorer` needs no more than their options and `check_data`.
SCORED_UNPREPARED = ("classify_text", "classify_image", "classify_zero_shot", "generate", "rerank")
#: The columns for which `task=auto` runs a model on tensors.
TENSOR_COLUMNS = ("input_ids", "attention_mask", "pixel_values", "input_features", "input_values")
NO_TASK = (
    "No task answers with this kind of model. Name another model, give task=tensors a column for each of its inputs, "
    "or write a task of your own. For a text model's hidden states, set task=embed."
)
#: Written out: the start of an array of numbers, and one number in any locale.
ARRAY = re.compile(r"\s*\[[\s\[]*([-+.\d]|nan|inf|null|none|true|false)", re.IGNORECASE)
NUMBER = re.compile(r"[-+.,'\s\d]*\d[-+.,\s\de]*|true|false", re.IGNORECASE)
#: The characters of a cell that are looked at, and the columns that a message lists.
CELL_START, MOST_COLUMNS = 64, 20


def screen(task: Task | AutoTask, run: RunFacts, model: Preview) -> None:
    config, job = model.config(), run.config.job
    suited, is_predict = _suited(model, config), job["_target_"] == PredictConfig._target_
    # Only job=predict must score. To another job, data.label may only mark a column as no input.
    data = run.data if is_predict or run.config.data.label is None else None
    request = _Request(config, suited, data, is_predict and job["on_error"] == "fail")
    try:
        if isinstance(task, Task):
            request.check_named(task)
        elif type(task) is AutoTask and (suited or _names_a_head(config)):
            request.check_auto(task)
    except RequestError as error:
        raise type(error)(f"{error}\n{_findings(model, config, suited, run.data)}") from None


def foreseen_task(task: Task | AutoTask, run: RunFacts, model: Preview) -> Task | None:
    """For a request that passed `screen`, the bundled task that will run, if only one can. It has checked the data."""
    config = model.config()
    request = _Request(config, _suited(model, config), run.data, needs_every_label=False)
    if isinstance(task, Task):
        return task if is_bundled(type(task)) else None
    if type(task) is not AutoTask or run.data is None or why_tensors(run, TENSOR_COLUMNS):
        return None
    if any(is_list(run.data.schema.field(name).type) for name in run.data.chosen_columns):
        # A model of images or audio would be run on that column as tensors.
        request = replace(request, suited=[kind for kind in request.suited if kind.wants() == "tables"])
    possible = request.accepting(task)
    return possible[0] if len(possible) == 1 and not isinstance(possible[0], Tensors) else None


@dataclass(frozen=True)
class _Request:
    config: Mapping[str, Any]
    suited: list[type[Task]]
    data: Dataset | None
    #: Whether one label that cannot be scored ends the job.
    needs_every_label: bool

    def check_named(self, task: Task) -> None:
        if is_bundled(type(task)) and type(task) not in self.suited and self._needs_to_suit(task.name):
            raise UnsupportedError(f"The task {task.name} cannot run this model. Remove task=, or name another model.")
        # A user's subclass may read other columns than the task whose check it inherits.
        if is_bundled(type(task)) or not is_bundled(task.check_data):
            self._check_data(task)

    def check_auto(self, auto: AutoTask) -> None:
        of_options, of_data = list[RequestError](), list[RequestError]()
        for kind in self._candidates():
            task = None
            try:
                self._check_data(task := auto.make(kind))
            except RequestError as error:
                (of_options if task is None else of_data).append(error)
            else:
                return
        # A task that takes the options is the one that was meant.
        raise next(iter(of_data + of_options), UnsupportedError(NO_TASK))

    def accepting(self, auto: AutoTask) -> list[Task]:
        """The tasks that take the options and the data."""
        tasks = []
        for kind in self._candidates():
            with suppress(RequestError):
                self._check_data(task := auto.make(kind))
                tasks.append(task)
        return tasks

    def _needs_to_suit(self, task: str) -> bool:
        # A repository's own class may have any name.
        is_known = _names_a_head(self.config) and "auto_map" not in self.config
        return task in STRICT or (task in HEADS and is_known and HEADS[task] not in architecture_of(self.config))

    def _candidates(self) -> Iterator[type[Task]]:
        yield from self.suited
        if self.data is None or _may_hold_tensors(self.data):
            yield Tensors

    def _check_data(self, task: Task) -> None:
        if (data := self.data) is None:
            return
        data.require(task.wants())
        check_group(task, data.config.group)
        task.check_data(self.config, data)
        # timm keeps its classes' names elsewhere.
        can_score = is_bundled(type(task)) and task.name in SCORED_UNPREPARED and not is_timm(self.config)
        if data.label_column and self.needs_every_label and can_score:
            task.scorer(data, skip_unknown=False)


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


def _names_a_head(config: Mapping[str, Any]) -> bool:
    """If not, only the loaded model shows whether it is a plain encoder."""
    architecture = architecture_of(config)
    return "For" in architecture or "Head" in architecture or bool(config.get("is_encoder_decoder"))


def _may_hold_tensors(data: Dataset) -> bool:
    """Whether `tensors` might find its inputs here. Their names are known only once the model is loaded."""
    if not data.rows or data.config.inputs or data.find_column("input_ids"):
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
