"""A text of any length as overlapping windows of tokens. A timed process imports this, so it keeps clear of Arrow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.build.graph import Graph
from pipeline.build.inputs import fixed_batch_of
from pipeline.devices.device import DeviceType
from pipeline.models.model import Arrays, TensorSpec
from pipeline.tasks.batches import ACCELERATOR_TOKEN_BUDGET, filled
from pipeline.tasks.workload import Workload

if TYPE_CHECKING:
    from tokenizers import Tokenizer

#: In feeds and answers: each row's `Document`. The tensors beside it in feeds hold each row's first window.
DOCUMENTS = ":documents"
TEXT, QUESTION = "text", "question"


def windows_over(tokens: int, room: int, overlap: int) -> list[range]:
    """Windows of up to `room` tokens, each of which shares `overlap` with the one before. There is always one."""
    starts = range(0, max(1, tokens - overlap), room - overlap)
    return [range(start, min(start + room, tokens)) for start in starts]


@dataclass(frozen=True, eq=False)
class Document:
    """One row, tokenised whole."""

    text: str
    ids: NDArray[np.int32]
    #: Each token's first character in `text`, and the one after its last.
    offsets: NDArray[np.int32]
    windows: Sequence[range]
    #: The tokens that go with every window.
    question: Sequence[int] = ()
    #: The tokens that begin a word, where the task needs them.
    word_starts: NDArray[np.intp] = field(default_factory=lambda: np.zeros(0, np.intp))
    #: The cell, if it was a list of words, which `text` joins with spaces.
    words: list[str] | None = None

    def excerpt(self, count: int) -> "Document":
        """The part that its first `count` windows cover."""
        end = self.windows[:count][-1].stop
        starts = self.word_starts[self.word_starts < end]
        return replace(self, ids=self.ids[:end], windows=self.windows[:count], word_starts=starts)


class Part(NamedTuple):
    #: TEXT or QUESTION, or the ids of special tokens.
    content: str | tuple[int, ...]
    token_type: int


def parts_of(tokenizer: "Tokenizer", order: Sequence[str]) -> tuple[Part, ...]:
    """What the tokenizer makes of one text or a pair, read off an example."""
    example = tokenizer.encode("a 1", "a 1" if len(order) > 1 else None)
    tokens = zip(example.sequence_ids, example.type_ids, example.ids, strict=True)
    return tuple(
        Part(tuple(token[2] for token in run) if sequence is None else order[sequence], kind)
        for (sequence, kind), run in groupby(tokens, key=lambda token: token[:2])
    )


class Window(NamedTuple):
    """A window as the model takes it."""

    row: int
    number: int
    ids: list[int]
    types: list[int]
    #: Where the document's own tokens lie in `ids`.
    text: slice


@dataclass(frozen=True)
class Windows:
    """Documents into calls of a graph, none larger than a batch of short rows would be."""

    inputs: tuple[TensorSpec, ...]
    parts: tuple[Part, ...]
    pad_id: int
    can_pad: bool
    has_types: bool
    #: The one length that the model takes, if it takes no other.
    fixed_length: int | None
    #: `batch_size`, which limits the windows in a call too.
    most_per_call: int | None = None

    @property
    def special_tokens(self) -> int:
        return sum(len(part.content) for part in self.parts if isinstance(part.content, tuple))

    def length(self, document: Document, number: int = 0) -> int:
        """Of one window as the model takes it. No window is longer than the first."""
        return self.fixed_length or self.special_tokens + len(document.question) + len(document.windows[number])

    def feeds(self, documents: Sequence[Document]) -> Arrays:
        first = [self._window(document, row, 0) for row, document in enumerate(documents)]
        return self._tensors(first) | {DOCUMENTS: np.array(documents, object)}

    def calls(self, graph: Graph, feeds: Arrays) -> Iterator[tuple[Sequence[Window], Arrays]]:
        """The inputs of each call that the rows need, with the windows in it."""
        documents = feeds[DOCUMENTS]
        places = [(row, number) for row, each in enumerate(documents) for number in range(len(each.windows))]
        if len(places) == len(documents):
            first = [self._window(documents[row], row, 0) for row, _ in places]
            yield first, {spec.name: feeds[spec.name] for spec in self.inputs}
            return

        def length(place: tuple[int, int]) -> int:
            return self.length(documents[place[0]], place[1])

        places.sort(key=length, reverse=True)
        fixed_rows = fixed_batch_of(graph.inputs)
        fills_device = 0 if graph.device.type is DeviceType.CPU else ACCELERATOR_TOKEN_BUDGET // length(places[0])
        count = fixed_rows or max(len(documents), min(fills_device, self.most_per_call or fills_device))
        for _, run in groupby(places, key=lambda place: self.can_pad or length(place)):
            alike = list(run)
            for start in range(0, len(alike), count):
                chosen = [self._window(documents[row], row, number) for row, number in alike[start : start + count]]
                yield chosen, filled(self._tensors(chosen), fixed_rows)

    def _window(self, document: Document, row: int, number: int) -> Window:
        tokens = document.windows[number]
        own = {TEXT: document.ids[tokens.start : tokens.stop].tolist(), QUESTION: document.question}
        ids, types, text = list[int](), list[int](), slice(0)
        for content, kind in self.parts:
            if content == TEXT:
                text = slice(len(ids), len(ids) + len(tokens))
            ids += own[content] if isinstance(content, str) else content
            types += [kind if self.has_types else 0] * (len(ids) - len(types))
        # An empty text has no tokens at all where the tokenizer adds none, and no model takes that.
        return Window(row, number, ids or [self.pad_id], types or [0], text)

    def _tensors(self, windows: Sequence[Window]) -> Arrays:
        shape = len(windows), self.fixed_length or max(len(window.ids) for window in windows)
        ids, types, mask = np.full(shape, self.pad_id), np.zeros(shape, int), np.zeros(shape, int)
        for at, window in enumerate(windows):
            filled_part = at, slice(len(window.ids))
            ids[filled_part], types[filled_part], mask[filled_part] = window.ids, window.types, 1
        made = {"input_ids": ids, "token_type_ids": types, "attention_mask": mask, "position_ids": np.indices(shape)[1]}
        return {spec.name: made[spec.name].astype(spec.dtype or "int64", copy=False) for spec in self.inputs}


@dataclass
class WindowsWorkload(Workload):
    """The bare calls of the graph for all the windows of a batch's rows."""

    windows: Windows

    def checked_call(self, graph: Graph, feeds: Arrays) -> Any:
        return graph.run(next(self.windows.calls(graph, feeds))[1])

    def bind(self, graph: Graph, feeds: Arrays) -> Callable[[], Any]:
        calls = [graph.bind(tensors) for _, tensors in self.windows.calls(graph, feeds)]

        def run_all() -> None:
            for call in calls:
                call()

        return run_all
