"""Labels that are lists or structs, as files really hold them."""

import ast
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError

log = logging.getLogger(__name__)
T = TypeVar("T")


class LabelError(ValueError):
    """One row's label cannot be scored. The message follows the name of the column."""


def parsed(cell: Any) -> Any:
    """The list or struct that a cell of text spells, in JSON or as pandas writes it. Any other cell is unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
                return parse(cell.strip())
    return cell


def read_labels(data: Dataset, read: Callable[..., T], others: list[str], skip_unknown: bool | None) -> Iterator[T]:
    """`read(label, *other cells)` for each row. A `LabelError` refuses the job, unless `skip_unknown`.

    The first is then logged. With None, such rows are passed over in silence.
    """
    assert data.label_column
    has_warned = skip_unknown is None
    for rows in data.windows():
        for position, cells in enumerate(zip(*map(rows.values, [data.label_column, *others]), strict=True)):
            try:
                if position not in rows.problems:
                    yield read(*cells)
            except LabelError as error:
                problem = f"In row {rows.numbers[position] + 1} of {data.path}, '{data.label_column}' {error}."
                if skip_unknown is False:
                    fix = "Correct it, or set job.on_error=skip to leave such rows unscored."
                    raise RequestError(f"{problem} {fix}") from None
                if not has_warned:
                    log.warning("%s Such rows are not scored.", problem)
                has_warned = True


def require_some_label(data: Dataset, read: Callable[..., Any], others: list[str], forms: str) -> None:
    """Refuse a column of which none of the first rows can be read, since `job.on_error=skip` would not help."""
    assert data.label_column
    if not data.rows:
        return
    rows, problem = next(data.windows()), None
    for position, cells in enumerate(zip(*map(rows.values, [data.label_column, *others]), strict=True)):
        try:
            if read(*cells):
                return
        except LabelError as error:
            problem = problem or f"In row {rows.numbers[position] + 1} of {data.path}, '{data.label_column}' {error}."
    if problem:
        raise RequestError(f"{problem} Set data.label to a column of {forms}.")
