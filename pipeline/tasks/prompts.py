"""Prompts as one column holds them: text, lists of messages, or lists of token ids."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from pipeline.data.dataset import PROMPT_COLUMNS, TEXT_COLUMNS, Dataset
from pipeline.data.rows import AS_JSON, Rows
from pipeline.errors import RequestError
from pipeline.generation.chat import for_template, without_nulls


def prompt_column(data: Dataset) -> str:
    usual = PROMPT_COLUMNS if any(map(data.find_column, PROMPT_COLUMNS)) else TEXT_COLUMNS
    column, *others = data.chosen_columns or [data.main_column(usual, "prompt")]
    if others:
        raise RequestError(
            'The task generate takes one column. Name just one in data.column, or join them: task.template="{a} {b}".'
        )
    return column


def read_prompts(rows: Rows, column: str, max_cell_bytes: int) -> list[Any]:
    values = rows.values(column)
    cells = Rows(rows.table.select([column]))
    texts = cells.texts(column, max_cell_bytes)
    for position, problem in cells.problems.items():
        if not isinstance(values[position], list):
            rows.problems.setdefault(position, problem)
    if pa.types.is_nested(rows.table.field(column).type):
        values = without_nulls(values)
    return [value if isinstance(value, list) else text for value, text in zip(values, texts, strict=True)]


def texts_in(prompts: Iterable[Any]) -> Iterator[str]:
    """What the prompts say, with no chat template around it."""
    for prompt in prompts:
        messages = [{"content": prompt}] if isinstance(prompt, str) else prompt
        yield from (str(message.get("content") or "") for message in messages if isinstance(message, dict))


def has_altered_messages(data: Dataset, column: str) -> bool:
    """Whether any message reaches the chat template otherwise than it is stored, or has no content."""
    field = data.schema.field(column)
    if data.files and (pa.types.is_nested(field.type) or field.metadata == AS_JSON):
        for rows in data.windows():
            prompts = read_prompts(rows, column, data.config.max_cell_bytes)
            for stored, prompt in zip(rows.values(column), prompts, strict=True):
                messages = [m for m in prompt if isinstance(m, dict)] if isinstance(prompt, list) else []
                if messages and (
                    list(map(for_template, messages)) != stored or any("content" not in m for m in messages)
                ):
                    return True
    return False
