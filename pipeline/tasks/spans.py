"""What the tasks that point into a text share: its windows, the built-in rows, and a span's edges."""

import unicodedata
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.build.build import Build
from pipeline.build.graph import Graph
from pipeline.build.inputs import fixed_batch_of
from pipeline.config.rules import rule
from pipeline.config.schema import COUNT_RULE
from pipeline.data.arrays import is_list, text_column
from pipeline.data.dataset import Dataset
from pipeline.data.formats import format_of
from pipeline.data.rows import Rows
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.language import architecture_of, config_of
from pipeline.models.model import Arrays, Model
from pipeline.tasks import text_reference
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.batches import Encoded, filled
from pipeline.tasks.given_tensors import why_tensors
from pipeline.tasks.text import (
    CHARACTERS_PER_CALL,
    TEXT_INPUTS,
    TOKENIZER_PARTS,
    TextEncoder,
    fixed_length,
    reads_text,
    text_tokenizer,
    with_token_types,
)
from pipeline.tasks.windows import DOCUMENTS, Document, Window, Windows, WindowsWorkload, parts_of
from pipeline.tasks.workload import Workload, WorkloadRequest

if TYPE_CHECKING:
    from tokenizers import Encoding

#: On each line a passage with names in it, and then questions that it answers.
PASSAGES = Path(__file__).with_name("passages.txt")
USUAL_OVERLAP = 128
#: Keys in the config of a model that needs boxes, pixels or a table's layout beside the text.
NOT_ONLY_TEXT = ("max_2d_position_embeddings", "vision_config", "image_size", "type_vocab_sizes", "max_depth")


@dataclass
class SpanTask(Task):
    files = TOKENIZER_PARTS
    has_reference_rows = True
    #: How the names of its transformers classes end.
    heads: ClassVar[tuple[str, ...]]
    #: How many windows of a long row the gate runs.
    checked_windows: ClassVar[int]
    _batch_size = cast(int | None, None)

    max_length: int | None = field(default=None, metadata=COUNT_RULE)
    overlap: int | None = field(default=None, metadata=rule(least=0, whole=True))

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        is_plain = not config.get("is_encoder_decoder") and not any(key in config for key in NOT_ONLY_TEXT)
        return is_plain and architecture_of(config).endswith(cls.heads)

    @classmethod
    def matches(cls, model: Model) -> bool:
        return reads_text(model) and cls.suits(config_of(model))

    @classmethod
    def objection(cls, model: Model, options: Mapping[str, Any], run: RunFacts) -> str | None:
        if options.keys() & {option.name for option in fields(cls)} - {"max_length"}:
            return None
        if run.data and _holds_tensors(run.data, model):
            why: str | None = "the inputs are given as tensors"
        else:
            why = None if run.data and "outputs" not in options else why_tensors(run, TEXT_INPUTS)
        return why and f"The model is run on tensors, and no text is read: {why}. To confirm that, set task=tensors."

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        self._batch_size = None if run.config.batch_size == "auto" else int(run.config.batch_size)
        return self.for_model(model)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        return self, with_token_types(model)

    @abstractmethod
    def text_columns(self, data: Dataset) -> list[str]:
        """The columns to read."""

    @abstractmethod
    def order(self) -> tuple[str, ...]:
        """TEXT, and QUESTION if there is one, as the model takes them."""

    def prepare(self, model: Model, data: Dataset | None) -> None:
        try:
            self._facts = text_tokenizer(model)
        except RequestError as error:
            # A benchmark on noise needs no tokenizer, and goes on after this kind of error.
            raise (error if data else UnsupportedError(str(error))) from None
        names = self.text_columns(data) if data else self.list_columns(model)
        self.encoder = encoder = TextEncoder.of(model, data, self.max_length, self._facts, columns=names)
        parts = parts_of(encoder.whole_tokenizer, self.order())
        padding = encoder.pad_id, encoder.can_pad, encoder.has_types, fixed_length(model.inputs)
        self._windows = Windows(model.inputs, parts, *padding, self._batch_size)
        #: The tokens of text and question that fit in a window.
        self._room = encoder.limit - self._windows.special_tokens

    def check_room(self, least: int) -> None:
        """Refuse settings with which windows of `least` tokens of text would not advance."""
        if least < 2:
            raise RequestError(
                f"A limit of {self.encoder.limit} tokens leaves no room for text. Raise task.max_length."
            )
        if (self.overlap or 0) >= least:
            raise RequestError(
                f"task.overlap is {self.overlap}, and a window of {self.encoder.limit} tokens may hold only {least} "
                "of the text. Lower it."
            )

    def overlap_for(self, room: int) -> int:
        return min(USUAL_OVERLAP, room // 2) if self.overlap is None else self.overlap

    def tokenised(self, texts: Sequence[str]) -> Iterator["Encoding"]:
        """Each whole text's tokens, with no special ones. Few are in memory at a time."""
        tokenizer, start, size = self.encoder.whole_tokenizer, 0, 0
        for end, text in enumerate(texts, 1):
            size += len(text)
            if size >= CHARACTERS_PER_CALL or end == len(texts):
                if end - start == 1:
                    # A batch goes to other threads, and waking them takes longer than one text does.
                    yield tokenizer.encode(text, add_special_tokens=False)
                else:
                    yield from tokenizer.encode_batch(texts[start:end], add_special_tokens=False)
                start, size = end, 0

    def encoded(self, documents: Sequence[Document], truncated: NDArray[np.bool_] | None = None) -> Encoded:
        lengths = [self._windows.length(document) for document in documents]
        return Encoded(
            np.array([length * len(each.windows) for length, each in zip(lengths, documents, strict=True)]),
            lambda positions: self._windows.feeds([documents[position] for position in positions.tolist()]),
            None if self.encoder.can_pad else lengths,
            truncated,
            lambda: self.encoded([document.excerpt(self.checked_windows) for document in documents]),
        )

    @abstractmethod
    def token_logits(self, outputs: Arrays) -> NDArray[Any]:
        """A call's logits, by window, token and class."""

    @abstractmethod
    def joined(self, documents: Sequence[Document], windows: Iterator[tuple[Window, NDArray[Any]]]) -> NDArray[Any]:
        """The logits of all the rows' windows as one array, with zeros where a row is shorter."""

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        calls = self._windows.calls(graph, feeds)
        # A fixed batch may have more rows than there are windows.
        logits = (zip(windows, self.token_logits(graph.run(tensors)), strict=False) for windows, tensors in calls)
        return self.answer(feeds, {"logits": self.joined(list(feeds[DOCUMENTS]), chain.from_iterable(logits))})

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return {"logits": outputs["logits"], DOCUMENTS: feeds[DOCUMENTS]}

    def example_answer(self, graph: Graph) -> Arrays:
        rows = self.rows_of(*[["a"]] * len(self.encoder.columns))
        return self.infer(graph, filled(self.encode(rows).feeds(np.zeros(1, np.intp)), fixed_batch_of(graph.inputs)))

    def rows_of(self, *columns: Sequence[str]) -> Rows:
        return Rows(pa.table(list(map(text_column, columns)), self.encoder.columns))

    def why_no_reference(self, model: Model) -> str:
        other = "" if self.matches(model) else f"transformers has this task only for a {self.heads[0]} model"
        return text_reference.why_not(model, "transformers") or other

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        plain = super().workload(build, request)
        if DOCUMENTS not in plain.batches[0]:
            return plain
        return WindowsWorkload(plain.batches, plain.batch_size, plain.facts, self, self._windows)


def passages() -> list[list[str]]:
    return [line.split(" | ") for line in PASSAGES.read_text(encoding="utf-8").splitlines()]


def ids_and_offsets(encoding: "Encoding") -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2)


def logits_of(answers: Sequence[Arrays]) -> list[Arrays]:
    return [{"logits": answer["logits"]} for answer in answers]


def tidy_span(text: str, start: int, end: int) -> tuple[int, int]:
    """The span less the spaces that tokens carry, and with any last accents that the tokenizer dropped."""
    part = text[start:end].lstrip()
    start, end = end - len(part), end - len(part) + len(part.rstrip())
    while start < end < len(text) and unicodedata.category(text[end]).startswith("M"):
        end += 1
    return start, end


def _holds_tensors(data: Dataset, model: Model) -> bool:
    if data.config.inputs or any(data.find_column(name) for name in TEXT_INPUTS):
        return True
    # A model's only input takes a column of any name.
    has_ids = any(is_list(each.type) and pa.types.is_integer(each.type.value_type) for each in data.schema)
    is_numpy = any(format_of(file, data.config.format) == "numpy" for file in data.files[:1])
    return is_numpy or (len(model.inputs) == 1 and has_ids and not data.label_column)
