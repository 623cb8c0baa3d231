"""The errors a caller can catch, and the wording they share."""

import difflib
import importlib.util
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

#: Control characters but tab and newline, those that reorder text, and the stand-ins for a file name's stray bytes.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class PipelineError(Exception):
    """Any error of ours. Its message names the cause and the fix. `record` is the `RunRecord` of a started run."""

    exit_code = 1
    record: Any = None

    def __str__(self) -> str:
        return printable(super().__str__())


class RequestError(PipelineError):
    """The config, a file or the device asked for is wrong."""

    exit_code = 2


class UnavailableError(RequestError):
    """This machine lacks the device or the package; another machine may have it."""


class UnsupportedError(RequestError):
    """The engine never runs this combination, on any machine."""


class RunError(PipelineError):
    """A valid request that failed while it ran."""


class DiskFullError(RunError):
    """A disk or a quota has no room left."""


class NoMemoryError(RunError):
    """A call needed more memory than its device had free."""


class ConversionError(RunError):
    """The model could not be turned into the engine's format."""


class PlacementError(ConversionError):
    """The engine put none of the model on the device."""


def printable(text: str) -> str:
    """The text with what a terminal would obey spelt out, as in `\\x1b[2J`."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lowercase = {option.lower(): option for option in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentences that follow "unknown X": the nearest valid name, then all of them."""
    options = list(known)
    match = nearest(name, options)
    guess = f"Did you mean '{match}'? " if match else ""
    return f"{guess}Choose from: {', '.join(options)}." if options else "There are none."


def not_one_of(key: str, value: object, choices: Iterable[object]) -> RequestError:
    """The error for a setting whose value is none of its choices."""
    names = (str(choice).lower() if isinstance(choice, bool) else str(choice) for choice in choices)
    return RequestError(f"{key} cannot be '{value}'. {suggest(str(value), names)}")


def require_package(package: str, extra: str, needed_by: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UnavailableError(f'{needed_by} needs {package}. Run pip install ".[{extra}]" in the project folder.')


def brief(error: BaseException) -> str:
    """A library's error as one line; the run's log has the rest."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:400].rstrip(".") if lines else type(error).__name__


@contextmanager
def without_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
