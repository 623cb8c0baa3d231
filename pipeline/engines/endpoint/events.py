"""Server-sent events, as the HTML standard defines them."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    #: When its last byte arrived.
    time_s: float
    data: bytes
    is_error: bool


def events(pieces: Iterable[tuple[float, bytes]]) -> Iterator[Event]:
    """The events in a body that came in timed pieces. One that no blank line ends is left out."""
    data: list[bytes] = []
    is_error = False
    for time_s, line in _lines(pieces):
        name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        value = value.removeprefix(b" ")
        if not line:
            if any(data):
                yield Event(time_s, b"\n".join(data), is_error)
            data, is_error = [], False
        # Older releases of llama.cpp send an error in a field of that name.
        elif name in (b"data", b"error"):
            data.append(value)
        is_error = is_error or name == b"error" or (name, value) == (b"event", b"error")


def _lines(pieces: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    started: list[bytes] = []
    after_return = False
    for time_s, piece in pieces:
        for part in (piece.removeprefix(b"\n") if after_return else piece).splitlines(keepends=True):
            started.append(part)
            if part.endswith((b"\n", b"\r")):
                yield time_s, b"".join(started).rstrip(b"\r\n")
                started = []
        after_return = piece.endswith(b"\r")
