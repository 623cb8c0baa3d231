"""Limits on values that a type cannot express, kept as dataclass field metadata."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from pipeline.errors import RequestError, suggest


def rule(
    choices: Sequence[str | bool] = (), least: float | None = None, most: float = math.inf, whole: bool = False
) -> dict[str, Any]:
    """The value is one of `choices`, or a number from `least` to `most`."""
    return {"choices": choices, "least": least, "most": most, "whole": whole}


def check_fields(schema: type, values: Mapping[str, Any], prefix: str = "") -> None:
    for field in fields(schema):
        value = values.get(field.name)
        if field.metadata and value is not None:
            _check(f"{prefix}{field.name}", value, **field.metadata)


def _check(key: str, value: Any, choices: Sequence[Any], least: float | None, most: float, whole: bool) -> None:
    if value in choices:
        return
    if least is None:
        raise RequestError(
            f"{key} cannot be '{value}'. {suggest(str(value), (str(choice).lower() for choice in choices))}"
        )
    is_number = type(value) is int or (type(value) is float and not whole and math.isfinite(value))
    if not (is_number and least <= value <= most):
        span = f"from {least:g}" + (f" to {most:,}" if math.isfinite(most) else "")
        options = " or ".join([*choices, f"a {'whole ' if whole else ''}number {span}"])
        raise RequestError(f"{key} cannot be '{value}'. Use {options}.")
