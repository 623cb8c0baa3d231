"""The jobs that `peers.py` times beyond embedding and classifying. Each module's `works(data, scratch)` lists some."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: Takes the input's rows and a batch size, and gives an answer for each row.
Answering = Callable[[list[dict[str, Any]], int], list[Any]]


def share_equal(ours: Sequence[Any], theirs: Sequence[Any]) -> str:
    return f"{sum(one == other for one, other in zip(ours, theirs, strict=True)) / len(ours):.1%}"


@dataclass(frozen=True)
class Work:
    name: str
    repo: str
    #: A JSON Lines file. Paths in it are absolute.
    data: Path
    #: Loads the reference library's model from the repo, in a fresh process. It is a function of its module.
    peer: Callable[[str], Answering]
    peer_name: str
    #: The peer runs at the fastest of these.
    batch_sizes: tuple[int, ...]
    #: Our answer for one row of the output, in the form of the peer's.
    answer: Callable[[dict[str, Any]], Any]
    #: How alike our answers and the peer's are, for the table.
    likeness: Callable[[Sequence[Any], Sequence[Any]], str] = share_equal
    overrides: tuple[str, ...] = ()
    engines: tuple[str, ...] = ("auto",)
    precisions: tuple[str, ...] = ("fp32", "int8")
