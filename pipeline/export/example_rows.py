"""A few raw rows for a task, in the run's own columns. They are built in or drawn: no row of the data is taken."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.build.inputs import complete_specs, synthetic_inputs
from pipeline.data.arrays import to_arrow
from pipeline.data.dataset import Dataset, as_names
from pipeline.data.rows import AS_JSON
from pipeline.errors import UnsupportedError
from pipeline.predictor.context import RunContext
from pipeline.tasks.generate import Generate
from pipeline.tasks.images import image_column
from pipeline.tasks.prompts import prompt_column
from pipeline.tasks.tensors import Tensors

ROWS = 3
PROMPTS = ("Hello!", "Name a colour.", "What is rain?")
IMAGE_SIZE = (128, 96)
#: Of the axes that a graph leaves open. A convolution needs some room.
TOKENS, FREE_SIZE = 8, 64


class Example(NamedTuple):
    rows: pa.Table
    #: The keys of `data` with which the task reads exactly those columns.
    columns: dict[str, Any]


def example_for(context: RunContext) -> Example:
    task, data, config = context.prepared_task, context.data, context.data_config
    if isinstance(task, Tensors):
        return _tensors(context, task)
    named = data.chosen_columns if data else as_names(config.column)
    if isinstance(task, Generate) and task.template:
        names = task.list_columns(context.model)
        return Example(pa.table({name: _like(data, name, PROMPTS) for name in names}), {})
    if isinstance(task, Generate):
        name = prompt_column(data) if data else next(iter(named), task.column)
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        columns = {name: pa.array(chats if data and _holds_messages(data, name) else PROMPTS)}
    elif task.wants() == "images":
        columns = {image_column(data) if data else next(iter(named), "image"): pa.array(map(_picture, range(ROWS)))}
    else:
        natural = task.natural_rows()
        assert natural is not None
        table = natural.table.slice(0, ROWS)
        # With no data, a classifier has not heard that it is to read a pair.
        columns = {name: table[n % table.num_columns] for n, name in enumerate(named or table.column_names)}
    settings: dict[str, Any] = {"column": list(columns)}
    if config.group is not None:
        settings["group"] = group = (data and data.group_column) or config.group
        columns.setdefault(group, _like(data, group, ["1"] * ROWS))
    return Example(pa.table(columns), settings)


def _like(data: Dataset | None, name: str, texts: Sequence[str]) -> pa.Array:
    """The texts, or ones if the data has numbers in that column."""
    kind = data.schema.field(name).type if data else pa.string()
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return pa.array([1] * len(texts)).cast(kind) if is_number else pa.array(texts)


def _holds_messages(data: Dataset, name: str) -> bool:
    field = data.schema.field(name)
    if not (pa.types.is_nested(field.type) or field.metadata == AS_JSON):
        return False
    return any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in _first_cells(data, name))


def _first_cells(data: Dataset, name: str) -> list[Any]:
    return next(data.windows()).values(name) if data.rows else []


def _picture(seed: int) -> bytes:
    """Patches of colour, as a PNG file, which every version of Pillow decodes alike."""
    from PIL import Image

    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(colours).resize(IMAGE_SIZE, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _tensors(context: RunContext, task: Tensors) -> Example:
    config, hints = context.data_config, context.hints
    specs = complete_specs(context.model, hints)
    limit = min((spec.max_length for spec in specs if spec.max_length), default=TOKENS)
    hints = replace(hints, sequence_length=min(TOKENS, limit), free_size=FREE_SIZE)
    if context.data and context.data.rows:
        # Only sizes are taken from the data: a graph's free axes may have to fit each other.
        rows = next(context.data.windows())
        encoded = task.encode(rows)
        good = [at for at in range(len(rows)) if at not in rows.problems][:1]
        seen = {name: array.shape for name, array in encoded.feeds(np.array(good)).items()} if good else {}
        hints = replace(hints, shapes={**hints.shapes, **seen})
    if context.data:
        sources = task.sources
    else:
        sources = {s.name: as_names(config.inputs.get(s.name)) or as_names(config.column) or [s.name] for s in specs}
    drawn = [synthetic_inputs(specs, hints, 1, seed) for seed in range(ROWS)]
    columns = {}
    for name, names in sources.items():
        values = np.stack([feeds[name][0] if feeds[name].ndim else feeds[name] for feeds in drawn])
        if len(names) == 1:
            is_one_value = values.size == ROWS and context.data and _width(context.data, names[0]) is None
            columns[names[0]] = to_arrow(values.reshape(ROWS) if is_one_value else values)
            continue
        widths = [_width(context.data, each) if context.data else None for each in names]
        flat, ends = values.reshape(ROWS, -1), np.cumsum([width or 1 for width in widths])
        if ends[-1] > flat.shape[1]:
            raise UnsupportedError(f"data.inputs.{name} names more columns than the input has values. Correct it.")
        for each, width, end in zip(names, widths, ends, strict=True):
            columns[each] = to_arrow(flat[:, end - width : end] if width else flat[:, end - 1])
    return Example(pa.table(columns), {"column": None, "inputs": dict(sources)})


def _width(data: Dataset, name: str) -> int | None:
    """How many values a cell of the column holds, if it holds a list."""
    cell = next((cell for cell in _first_cells(data, name) if cell is not None), None)
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        return cell.count(",") + 1
    return int(np.size(cell)) if isinstance(cell, list) else None
