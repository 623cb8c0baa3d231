"""Check the columns that a chain's steps name against those that will be there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from pipeline.config.schema import DataConfig
from pipeline.config.steps import Step
from pipeline.data.dataset import Dataset
from pipeline.data.formats import MEDIA
from pipeline.data.rows import Rows, plain_name
from pipeline.data.where import picks
from pipeline.errors import RequestError, suggest
from pipeline.tasks.result_columns import UNKNOWN, ResultColumns

#: The tasks that read no list from a column of the input. Others take messages, words or tensors.
ONLY_TEXT = ("embed", "classify_text", "classify_zero_shot", "rerank", "answer_question", "speak")
#: No step gives messages or words, so these too read no list of a step's.
ANY_TEXT = (*ONLY_TEXT, "generate", "classify_tokens")


@dataclass(frozen=True)
class Column:
    field: pa.Field
    #: The step that gives it. None for one of the input.
    step: str | None = None
    labels: Sequence[str] = ()


@dataclass
class ChainColumns:
    steps: Sequence[Step]
    data: Dataset
    #: By step, as far as they are known by now.
    results: dict[str, ResultColumns] = field(default_factory=dict)

    def check(self, step: Step) -> None:
        self._check_clashes(step)
        for column in self.named_by(step).values():
            self._check_readable(step, column)
        for name, values in step.where.items():
            _check_where(name, self._find(name, step), values)

    def named_by(self, step: Step) -> dict[str, Column]:
        """The columns that the step reads, scores against or groups by."""
        marks = (step.config["data"][key] for key in ("label", "group"))
        return {name: self._find(name, step) for name in (*step.columns, *(m for m in marks if m is not None))}

    def texts_before(self, step: Step) -> list[str]:
        there = (each for each in self._there_for(step) if each.step and not each.labels)
        return [each.field.name for each in there if each.field.name == f"{each.step}_prediction"]

    def _given_by(self, step: Step) -> list[Column]:
        if (known := self.results.get(step.name)) is None:
            return []
        return [
            Column(pa.field(f"{step.name}_{name}", kind), step.name, known.labels if name == "prediction" else ())
            for name, kind in known.types.items()
        ]

    def _before(self, step: Step) -> Sequence[Step]:
        return self.steps[: [each.name for each in self.steps].index(step.name)]

    def _there_for(self, step: Step) -> list[Column]:
        return [*map(Column, self.data.schema), *(own for each in self._before(step) for own in self._given_by(each))]

    def _find(self, name: str, step: Step) -> Column:
        if (found := self.data.find_column(name)) is not None:
            return Column(self.data.schema.field(found))
        there, before = self._there_for(step), self._before(step)
        if column := next((each for each in there if plain_name(each.field.name) == plain_name(name)), None):
            return column
        owners = [each for each in self.steps if plain_name(name).startswith(f"{each.name.lower()}_")]
        if unknown := [each for each in owners if each in before and each.name not in self.results]:
            return Column(pa.field(name, UNKNOWN), unknown[-1].name)
        owner = max(owners, key=lambda each: len(each.name), default=None)
        if owner is step:
            raise RequestError(f"It names '{name}', a result of its own. Name one of the input or an earlier step.")
        if owner and owner not in before:
            raise RequestError(
                f"It names '{name}', a result of the later step '{owner.name}'. Put '{owner.name}' before it."
            )
        if owner:
            own = [column.field.name for column in self._given_by(owner)]
            task = self.results[owner.name].task
            raise RequestError(f"The step '{owner.name}' ({task}) gives no column '{name}'. {suggest(name, own)}")
        # Most tasks call their result so.
        names = [each.field.name for each in there]
        guesses = [f"{each.name}_prediction" for each in before if each.name not in self.results]
        choices = suggest(name, [*names, *guesses])
        for guess in guesses:
            choices = choices.replace(f", {guess}", f", {guess.removesuffix('prediction')}COLUMN")
        raise RequestError(f"Neither {self.data.path} nor an earlier step has a column '{name}'. {choices}")

    def _check_clashes(self, step: Step) -> None:
        taken = {plain_name(column.field.name): column for column in self._there_for(step)}
        for own in self._given_by(step):
            if other := taken.get(plain_name(own.field.name)):
                holder = f"the step '{other.step}'" if other.step else self.data.path
                raise RequestError(
                    f"It gives the column '{own.field.name}', and {holder} has '{other.field.name}'. Rename the step."
                )

    def _check_readable(self, step: Step, column: Column) -> None:
        known, name = self.results.get(step.name), column.field.name
        readers = ANY_TEXT if column.step else ONLY_TEXT
        is_read = plain_name(name) in map(plain_name, step.columns)
        if known and is_read and pa.types.is_nested(column.field.type) and known.task in readers:
            raise RequestError(f"The task {known.task} reads text, and '{name}' holds lists. Name a column of text.")


def _check_where(name: str, column: Column, values: Sequence[Any]) -> None:
    # This refuses lists, and a value that the column's type cannot hold.
    picks(Rows(pa.schema([column.field.with_name(name)]).empty_table()), {name: values})
    labels = Rows(pa.table({name: pa.array(column.labels, pa.string())}))
    for value in values if column.labels else ():
        if value is not None and not picks(labels, {name: [value]}).any():
            raise RequestError(
                f"where.{name} asks for '{value}', which the step '{column.step}' never predicts. "
                f"{suggest(str(value), column.labels)}"
            )


class ExpectedData(Dataset):
    """The data that a step will have: the input, and the earlier results that it names, with no values yet."""

    def __init__(self, step: Step, columns: ChainColumns) -> None:
        data, named = columns.data, columns.named_by(step)
        vars(self).update({key: value for key, value in vars(data).items() if key != "label_names"})
        self._input, self.config = data, DataConfig(**step.config["data"])
        self._added = {each.field.name: each.field for each in named.values() if each.step}
        self._dropped = []
        if (label := self.config.label) is not None and (step.where or self._added):
            # Which rows it will score, and against what, is not known yet.
            self.config = replace(self.config, label=None)
            self._dropped = [] if label in step.columns else [named[label].field.name]
        fields = [*data.schema, *self._added.values()]
        self.schema = pa.schema(each for each in fields if each.name not in self._dropped)
        # A task takes an earlier result only when told to.
        self.partition_columns = [*data.partition_columns, *self._added]
        if data.media and {named[name].field.name for name in step.columns} - {MEDIA[data.media]}:
            self.media = None
        #: If it names nothing to read, the latest earlier results that hold free text.
        self.unread_results = [] if step.columns else columns.texts_before(step)[::-1]

    @property
    def is_typed(self) -> bool:
        return all(each.type != UNKNOWN for each in self._added.values())

    def windows(self) -> Iterator[Rows]:
        for rows in self._input.windows():
            for added in self._added.values():
                rows.table = rows.table.append_column(added, pa.nulls(len(rows), added.type))
            rows.table = rows.table.drop_columns(self._dropped)
            yield rows
