"""Any graph: columns go to its inputs, and its outputs become columns."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.build.build import Build
from pipeline.build.graph import Graph, conform
from pipeline.build.inputs import InputHints, complete_specs
from pipeline.data.arrays import is_text, to_numpy
from pipeline.data.dataset import Dataset, as_names
from pipeline.data.decimals import decimal_mark
from pipeline.data.numbers import parse_number
from pipeline.data.rows import AS_JSON, Rows
from pipeline.errors import RequestError, brief, suggest
from pipeline.models.model import Arrays, Format, Model, TensorSpec
from pipeline.models.onnx_file import describe_onnx
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Encoded, Positions, RowContent
from pipeline.tasks.row_keys import cells_of

# Plain values that count as one token against the budget of a batch.
VALUES_PER_TOKEN = 256
#: How spreadsheets, R and databases write a missing number.
GAPS = ("", "na", "n/a", "#n/a", "null", "\\n")
DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")
MAY_DRAW = (*DRAWS, "Dropout", "If", "Loop", "Scan")


@dataclass
class Tensors(Task):
    name = "tensors"
    knows_the_graph, keeps_nan = False, True

    outputs: Any = None
    _operators = cast(set[str] | None, None)

    @classmethod
    def matches(cls, model: Model) -> bool:
        return True

    def for_build(self, build: Build) -> Build:
        self._operators = {*describe_onnx(build.model.path).operators} if build.model.format is Format.ONNX else None
        return build

    @property
    def is_repeatable(self) -> bool:  # type: ignore[override]
        """A torch module's code, or a subgraph, may draw numbers unseen."""
        return self._operators is not None and self._operators.isdisjoint(MAY_DRAW)

    @property
    def is_seeded_by_row(self) -> bool:
        return not (self._operators or set()).isdisjoint(DRAWS)

    def list_columns(self, model: Model) -> list[str]:
        return [spec.name for spec in model.inputs]

    def prepare(self, model: Model, data: Dataset | None) -> None:
        self._seen: dict[str, list[int]] = {}
        if data is None:
            return
        config = data.config
        self.specs = complete_specs(model, InputHints(config.shapes, config.dtypes))
        self.sources = _map_columns(self.specs, data)
        numeric = [c for spec in self.specs if spec.dtype != "object" for c in self.sources[spec.name]]
        typed = [column for column in numeric if is_text(data.schema.field(column).type)]
        #: One mark, or one for each file where they differ.
        self.decimal = decimal_mark(data, typed)
        self._gaps_as_nan = bool(config.gaps_as_nan)
        texts = [c for spec in self.specs if spec.dtype == "object" for c in self.sources[spec.name]]
        if any(data.schema.field(column).metadata == AS_JSON for column in texts):
            # Part of the identity: the first release gave such a column to the model with JSON's quotes.
            self.unquotes_json = True
        if data.rows and any(spec.shape is None for spec in self.specs):
            encoded = self.encode(rows := next(data.windows()))
            usable = [position for position in range(len(rows)) if position not in rows.problems]
            if not usable:
                raise RequestError(f"Row 1 of {data.path}: {rows.problems[0]}.")
            example = encoded.feeds(np.array(usable[:1]))
            self._seen = {spec.name: list(example[spec.name].shape) for spec in self.specs if spec.shape is None}

    def hints(self, given: InputHints) -> InputHints:
        return replace(given, shapes={**self._seen, **given.shapes})

    def row_content(self, rows: Rows) -> RowContent:
        parts: RowContent = []
        for columns in self.sources.values():
            parts += [[len(columns)] * len(rows), *(cells_of(rows, column) for column in columns)]
        texts = [part for part in parts if str in set(map(type, part))]
        # Only a text with a mark in it reads otherwise, so other rows keep their keys once some row settles the mark.
        marked = {
            at for part in texts for at, cell in enumerate(part) if type(cell) is str and ("," in cell or "." in cell)
        }
        decimal = self._decimal_in(rows)
        return [*parts, [decimal if at in marked else None for at in range(len(rows))]]

    def encode(self, rows: Rows) -> Encoded:
        values = {spec.name: self._input(spec, rows) for spec in self.specs}

        scalars = [spec.name for spec in self.specs if spec.shape == ()]

        def feeds(positions: Positions) -> Arrays:
            stacked = {
                name: held[positions] if isinstance(held, np.ndarray) else np.stack([held[p] for p in positions])
                for name, held in values.items()
            }
            return stacked | {name: stacked[name][0, ...] for name in scalars}

        # Padding could change the answer of a graph we know nothing about, so only equal shapes share a batch.
        keys: list[list[Any]] = [[row.shape for row in held] for held in values.values() if isinstance(held, list)]
        # A scalar input has one value for the whole batch; with nothing but scalars there is no batch.
        keys += [list(map(str, values[name])) for name in scalars]
        keys += [list(range(len(rows)))] if len(scalars) == len(self.specs) else []
        groups = list(zip(*keys, strict=True)) if keys else None
        costs = np.ones(len(rows), np.int64)
        for spec in self.specs:
            held = values[spec.name]
            sizes = (
                np.array([row.size for row in held]) if isinstance(held, list) else held[0].size if held.ndim > 1 else 1
            )
            costs = np.maximum(costs, sizes if spec.value_limit else sizes // VALUES_PER_TOKEN)
        return Encoded(costs, feeds, groups)

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        for name in as_names(self.outputs):
            if name not in outputs:
                raise RequestError(f"task.outputs names '{name}', which is no output. {suggest(name, outputs)}")
        return {name: outputs[name] for name in as_names(self.outputs) or outputs}

    def columns(self, answer: Arrays) -> dict[str, Any]:
        return {name: _maps(value) if isinstance(value, list) else value for name, value in answer.items()}

    def classes(self, answer: Arrays) -> NDArray[Any] | None:
        """A label output if the graph has one, as scikit-learn's exports do; else the top score."""
        arrays = [value for value in answer.values() if isinstance(value, np.ndarray)]
        labels = [array.reshape(-1) for array in arrays if array.dtype.kind != "f" and array.size == len(array)]
        scores = [array.argmax(axis=1) for array in arrays if array.ndim == 2 and array.shape[1] > 1]
        return next(iter(labels + scores), None)

    def _input(self, spec: TensorSpec, rows: Rows) -> NDArray[Any] | list[NDArray[Any]]:
        """One array for the window if that works; else one for each row, which finds the bad ones."""
        columns, decimal = self.sources[spec.name], self._decimal_in(rows)
        try:
            parts = [self._whole_column(spec, rows, column, decimal) for column in columns]
            return _shaped(spec, parts)
        except (ValueError, TypeError, RequestError, pa.ArrowException):
            pass
        made = []
        for position, cells in enumerate(zip(*map(rows.values, columns), strict=True)):
            try:
                parts = [self._cell(spec, cell, column, decimal) for cell, column in zip(cells, columns, strict=True)]
                made.append(_shaped(spec, parts)[0, ...])
            except (ValueError, TypeError, RequestError) as error:
                rows.problems.setdefault(position, brief(error))
                made.append(np.zeros(0))
        return made

    def _decimal_in(self, rows: Rows) -> str:
        return self.decimal if isinstance(self.decimal, str) else self.decimal[rows.shard]

    def _whole_column(self, spec: TensorSpec, rows: Rows, name: str, decimal: str) -> NDArray[Any]:
        column = rows.table[name]
        if spec.dtype == "object" and rows.table.field(name).metadata == AS_JSON:
            raise ValueError("the text is JSON")
        if spec.dtype != "object" and is_text(column.type):
            if decimal != ".":
                import pyarrow.compute as pc

                if pc.any(pc.match_substring(column, ".")).as_py():
                    raise ValueError("thousands are grouped")
                column = pc.replace_substring(column, ",", ".")
            if self._fills_gaps(spec):
                import pyarrow.compute as pc

                column = pc.if_else(pc.equal(column, ""), None, column)
            column = column.cast(pa.int64() if "int" in str(spec.dtype) else pa.float64())
        is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
        if column.null_count and is_number and self._fills_gaps(spec):
            column = column.cast(pa.float64()).fill_null(math.nan)
        if (array := to_numpy(column)) is None:
            raise ValueError("ragged")
        return array

    def _fills_gaps(self, spec: TensorSpec) -> bool:
        return self._gaps_as_nan and _takes_nan(spec)

    def _cell(self, spec: TensorSpec, cell: Any, column: str, decimal: str) -> NDArray[Any]:
        if spec.dtype == "object":
            if cell is None:
                raise ValueError(f"column '{column}' has no value")
            return np.array([cell]).astype(str)
        try:
            value = None if isinstance(cell, str) and cell.strip().lower() in GAPS else cell
            if isinstance(value, str) and value.lstrip().startswith("["):
                value = json.loads(value)
            elif isinstance(value, str):
                # Of the type that `_whole_column` gives, so that no other row of the window decides this one's answer.
                number = parse_number(value, decimal)
                value = number if "int" in str(spec.dtype) else float(number)
            array = np.array([float(value) if isinstance(value, Decimal) else value])
            if has_gap := array.dtype.kind == "O" and None in (values := array.ravel().tolist()):
                array = np.array([math.nan if each is None else each for each in values]).reshape(array.shape)
            if array.dtype.kind not in "biuf":
                raise ValueError
        except (ValueError, OverflowError, RecursionError):
            raise ValueError(
                f"column '{column}' holds {str(cell)[:40]!r}, not a number or an array of numbers"
            ) from None
        if has_gap and not self._fills_gaps(spec):
            advice = " (if the model fills gaps itself, data.gaps_as_nan=true passes them as NaN)" * _takes_nan(spec)
            raise ValueError(f"column '{column}' has {'no value' if value is None else 'a gap'}{advice}")
        return array


def _takes_nan(spec: TensorSpec) -> bool:
    return "float" in (spec.dtype or "float")


def _shaped(spec: TensorSpec, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The columns side by side, in the input's type and shape."""
    parts = [conform(replace(spec, shape=("rows",) * part.ndim), part, shown=spec) for part in parts]
    array = parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(part), -1) for part in parts])
    if spec.value_limit and array.size and not 0 <= array.min() <= array.max() < spec.value_limit:
        raise ValueError(f"the ids for '{spec.name}' must lie from 0 to {spec.value_limit - 1}")
    if spec.shape is None:
        return array if array.ndim > 1 else array[:, None]
    row = [axis if isinstance(axis, int) else -1 for axis in spec.shape[1:]]
    if array.ndim <= 2 and array.ndim != len(row) + 1:
        size = math.prod(array.shape[1:])
        if row == [-1] or (-1 not in row and size == math.prod(row)):
            array = array.reshape(len(array), *row)
    return conform(replace(spec, shape=("rows", *spec.shape[1:])), array, shown=spec)


def _map_columns(specs: Sequence[TensorSpec], data: Dataset) -> dict[str, list[str]]:
    names = [spec.name for spec in specs]
    for name in data.config.inputs:
        if name not in names:
            raise RequestError(f"data.inputs names '{name}', which is no input. {suggest(name, names)}")
    if data.chosen_columns and len(specs) > 1:
        raise RequestError(
            f"The model has the inputs {', '.join(names)}. Use data.inputs.NAME in place of data.column."
        )
    others = data.unnamed_choices
    sources = {}
    for spec in specs:
        columns = [data.column(name) for name in as_names(data.config.inputs.get(spec.name))] or data.chosen_columns
        if not columns and (found := data.find_column(spec.name)):
            columns = [found]
        # All the columns, but only where their number leaves no doubt.
        if not columns and len(specs) == 1 and (len(others) == 1 or (spec.shape or ())[1:] == (len(others),)):
            columns = others
        if not columns:
            raise RequestError(
                f"No column of {data.path} is named after the input {spec}. Its columns are: {', '.join(others)}. "
                f"Choose with 'data.inputs.{spec.name}=[COLUMN,...]', or set another task for text or images."
            )
        sources[spec.name] = columns
    return sources


def _maps(rows: list[Any]) -> pa.Array:
    """A column of maps, as which scikit-learn's exports give each row's probabilities."""
    return pa.array(
        [{str(key): value for key, value in row.items()} if isinstance(row, dict) else row.tolist() for row in rows]
    )


class TimedCalls(Tensors):
    """A benchmark's noise under load. As in a job, only the answers leave the device."""

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        return graph.answer(feeds) if graph.postprocess_key else super().infer(graph, feeds)
