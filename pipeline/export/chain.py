"""An exported chain: frozen steps that take turns on a table in memory, as those of a chain job do on a file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.config.steps import in_step
from pipeline.data.arrays import optional_texts, taken
from pipeline.data.rows import Rows, plain_name
from pipeline.data.where import picks
from pipeline.errors import RequestError
from pipeline.export.frozen import Frozen
from pipeline.export.thaw import thaw
from pipeline.files import read_json, write_json
from pipeline.predictor.batches import ERROR, output_names
from pipeline.predictor.predictor import Predictor
from pipeline.records.run import STEPS_FOLDER
from pipeline.tasks.base import RowError

CHAIN_FORMAT = 1
CHAIN_NAME = "chain.json"


@dataclass(frozen=True)
class StepRules:
    """Which rows a step takes."""

    name: str
    #: The values that each column may hold.
    where: dict[str, list[Any]]
    #: The earlier steps whose results it reads, and whose left-out rows it leaves out too.
    reads: list[str]


def write_chain(data: Path, steps: Sequence[StepRules], on_error: str) -> None:
    write_json(data / CHAIN_NAME, {"format": CHAIN_FORMAT, "on_error": on_error, "steps": list(map(asdict, steps))})


class FrozenChain:
    """What a chain's folder says of itself."""

    def __init__(self, data: Path) -> None:
        stored = read_json(data / CHAIN_NAME)
        if stored["format"] > CHAIN_FORMAT:
            raise RequestError(f"{data / CHAIN_NAME} is from a newer release. Load it in a process of its own.")
        self.skips_errors: bool = stored["on_error"] == "skip"
        self.rules = [StepRules(**step) for step in stored["steps"]]
        self.folders = {step.name: data / STEPS_FOLDER / step.name for step in self.rules}
        self.steps = {name: Frozen.read(folder) for name, folder in self.folders.items()}
        #: The columns that each step adds, in the order of its results.
        self.made = {name: _result_fields(name, frozen, self.skips_errors) for name, frozen in self.steps.items()}
        self.example = self._example()
        files = {column for frozen in self.steps.values() for column in frozen.file_inputs}
        self.file_inputs = tuple(name for name in self.example.column_names if name in files)

    def _example(self) -> pa.Table:
        """Rows with every column of the input that a step reads or picks by."""
        length = min(len(frozen.example) for frozen in self.steps.values())
        columns: dict[str, tuple[pa.Field, Any]] = {}
        for frozen in self.steps.values():
            for field in frozen.inputs:
                columns.setdefault(field.name, (field, frozen.example[field.name][:length]))
        for name, values in (each for step in self.rules for each in step.where.items()):
            cells = pa.array([next(iter(values), None)] * length)
            columns.setdefault(name, (pa.field(name, cells.type), cells))
        made = {field.name for fields in self.made.values() for field in fields}
        given = [pair for name, pair in columns.items() if name not in made]
        return pa.table([cells for _, cells in given], schema=pa.schema(field for field, _ in given))


def _result_fields(step: str, frozen: Frozen, ends_with_errors: bool) -> list[pa.Field]:
    """A predictor renames a result that is called like its input. Behind the step's name, none clashes."""
    inputs = set(map(plain_name, frozen.inputs.names))

    def own(name: str) -> str:
        first = name.removesuffix("_output")
        return first if plain_name(first) in inputs else name

    results = list(frozen.outputs)[: -1 if ends_with_errors else None]
    return [field.with_name(f"{step}_{own(field.name)}") for field in results]


class ChainPredictor:
    def __init__(self, chain: FrozenChain, streams: int | None) -> None:
        self._chain, self.predictors = chain, dict[str, Predictor]()
        for name, folder in chain.folders.items():
            with in_step(name):
                self.predictors[name] = thaw(folder, streams, files_as_bytes=True)
            # A bad row is reported here, under its number in the caller's rows.
            self.predictors[name].skip_errors = True

    def predict(self, table: pa.Table) -> pa.Table:
        """The input's columns, and then each step's as STEP_COLUMN."""
        errors: list[str | None] = [None] * len(table)
        took: dict[str, NDArray[np.bool_]] = {}
        for step in self._chain.rules:
            with in_step(step.name):
                took[step.name] = _rows_for(step, table, took, errors)
                table = self._run(step.name, table, took[step.name], errors)
        if self._chain.skips_errors:
            table = table.append_column(output_names(table.column_names, [], True)[ERROR], optional_texts(errors))
        return table

    def _run(self, step: str, table: pa.Table, is_taken: NDArray[np.bool_], errors: list[str | None]) -> pa.Table:
        fields, positions = self._chain.made[step], np.flatnonzero(is_taken)
        if not len(positions):
            return _beside(table, fields, [pa.nulls(len(table), field.type) for field in fields])
        rows = taken(table.select(self._chain.steps[step].inputs.names), positions)
        *results, problems = self.predictors[step].predict(rows).columns[rows.num_columns :]
        for position, problem in zip(positions.tolist(), problems.to_pylist(), strict=True):
            if problem is not None and not self._chain.skips_errors:
                raise RowError(f"Row {position + 1} of the input: {problem}.")
            errors[position] = problem and f"step {step}: {problem}"
        if len(positions) < len(table):
            places = pa.array(np.cumsum(is_taken) - 1, mask=~is_taken)
            results = [column.take(places) for column in results]
        return _beside(table, fields, results)


def _rows_for(
    step: StepRules, table: pa.Table, took: Mapping[str, NDArray[np.bool_]], errors: Sequence[str | None]
) -> NDArray[np.bool_]:
    is_taken = np.array([error is None for error in errors], np.bool_)
    for earlier in step.reads:
        is_taken &= took[earlier]
    return is_taken & picks(Rows(table), step.where)


def _beside(table: pa.Table, fields: Sequence[pa.Field], columns: Sequence[Any]) -> pa.Table:
    for field, column in zip(fields, columns, strict=True):
        table = table.append_column(field.name, column)
    return table
