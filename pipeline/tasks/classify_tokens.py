"""The entities in each text, with their places in it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.build.parity import Parity, compare
from pipeline.data.arrays import records_column
from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows, json_column, json_field
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.language import config_of, labels_of
from pipeline.models.model import Arrays, Model
from pipeline.tasks import span_reference
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.entities import Entity, Tag, entities_in, starts_by_kind, starts_by_prefix, starts_by_space
from pipeline.tasks.entity_scores import EntityScorer, check_label_column, is_words
from pipeline.tasks.scoring import Scorer
from pipeline.tasks.spans import SpanTask, ids_and_offsets, logits_of, passages
from pipeline.tasks.text import CHECKED_TEXTS
from pipeline.tasks.windows import DOCUMENTS, TEXT, Document, Window, windows_over

if TYPE_CHECKING:
    from tokenizers import Encoding

WORD_COLUMNS = ("tokens", "words")
#: With fewer, one changed entity would use up all that the gate allows.
ENOUGH_ENTITIES = 40
FIELD_TYPES = {"label": object, "text": object, "start": np.int64, "end": np.int64, "score": np.float32}


@dataclass
class ClassifyTokens(SpanTask):
    name = "classify_tokens"
    heads = ("ForTokenClassification",)
    checked_windows = 1

    split_words: bool | None = None

    def text_columns(self, data: Dataset) -> list[str]:
        if len(data.chosen_columns) > 1:
            raise RequestError("The task classify_tokens takes one column. Name just one in data.column.")
        usual = TEXT_COLUMNS if any(map(data.find_column, TEXT_COLUMNS)) else WORD_COLUMNS
        return data.chosen_columns or [data.main_column(usual, "text")]

    def order(self) -> tuple[str, ...]:
        return (TEXT,)

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        (column,) = self.text_columns(data)
        if data.label_column:
            check_label_column(data, column, _tags(config))

    def prepare(self, model: Model, data: Dataset | None) -> None:
        super().prepare(model, data)
        self.check_room(self._room)
        if not (config := config_of(model)):
            raise UnsupportedError(
                f"{model.name} has no config.json to name its labels. Name its folder in model.assets."
            )
        self._tags = _tags(config)
        pieces = self.encoder.whole_tokenizer.model
        self._prefix: str | None = getattr(pieces, "continuing_subword_prefix", None)
        unknown = self._facts.special_tokens.get("unk_token")
        self._unknown_id = self.encoder.whole_tokenizer.token_to_id(unknown) if unknown else None

    def row_content(self, rows: Rows) -> RowContent:
        """The texts, and the words of those that came as lists of them."""
        (column,) = self.encoder.columns
        words = [cell if is_words(cell) else None for cell in rows.values(column)]
        source = rows
        if any(each is not None for each in words):
            cells = [
                cell if each is None else " ".join(each) for cell, each in zip(rows.values(column), words, strict=True)
            ]
            source = Rows(pa.table([json_column(cells)], schema=pa.schema([json_field(column)])), rows.problems)
        return [source.texts(column, self.encoder.max_cell_bytes), words]

    def encode(self, rows: Rows) -> Encoded:
        (texts, words), documents = ClassifyTokens.row_content(self, rows), []
        for text, given, encoding in zip(texts, words, self.tokenised(texts), strict=True):
            ids, offsets = ids_and_offsets(encoding)
            windows = windows_over(len(ids), self._room, self.overlap_for(self._room))
            starts = self._word_starts(text, encoding, ids, offsets)
            documents.append(Document(text, ids, offsets, windows, word_starts=starts, words=given))
        return self.encoded(documents)

    def _word_starts(self, text: str, encoding: "Encoding", ids: NDArray[Any], offsets: NDArray[Any]) -> NDArray[Any]:
        if self._prefix:
            found = starts_by_prefix(encoding.tokens, self._prefix)
        else:
            found = (starts_by_kind if self.split_words else starts_by_space)(text, offsets[:, 0].tolist())
        begins = np.array(found, bool) | (ids == self._unknown_id)
        begins[:1] = True
        return np.flatnonzero(begins)

    def token_logits(self, outputs: Arrays) -> NDArray[Any]:
        logits = np.asarray(outputs.get("logits", next(iter(outputs.values()))))
        if logits.ndim != 3 or logits.shape[2] != len(self._tags):
            raise UnsupportedError(
                f"The model gives {list(logits.shape[1:])} values for a row, not a score for each token and each of "
                f"its {len(self._tags)} labels. Use task=auto or task=tensors."
            )
        return logits

    def joined(self, documents: Sequence[Document], windows: Iterator[tuple[Window, NDArray[Any]]]) -> NDArray[Any]:
        """A token in two windows is read from the one in which it lies further from the edge.

        Entities are grouped only afterwards, so no seam can drop one or repeat one.
        """
        longest = max(1, *(len(document.ids) for document in documents))
        joined = np.zeros((len(documents), longest, len(self._tags)), np.float32)
        for window, logits in windows:
            ranges, number = documents[window.row].windows, window.number
            own = ranges[number]
            start = (ranges[number - 1].stop + own.start) // 2 if number else 0
            stop = (own.stop + ranges[number + 1].start) // 2 if number + 1 < len(ranges) else own.stop
            joined[window.row, start:stop] = logits[window.text][start - own.start : stop - own.start]
        return joined

    def entities(self, answers: Sequence[Arrays]) -> list[list[Entity]]:
        rows = (row for answer in answers for row in zip(answer[DOCUMENTS], answer["logits"], strict=True))
        return [entities_in(document, logits, self._tags) for document, logits in rows]

    def columns(self, answer: Arrays) -> dict[str, Any]:
        rows = self.entities([answer])
        found = [entity for row in rows for entity in row]
        values = {name: np.array([getattr(each, name) for each in found], kind) for name, kind in FIELD_TYPES.items()}
        return {"entities": records_column([len(row) for row in rows], values)}

    def shows_enough(self, answers: Sequence[Arrays]) -> bool:
        return sum(map(len, self.entities(answers))) >= ENOUGH_ENTITIES

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays], origin: str) -> Parity:
        """The F1 of the build's entities against the source's. Where neither finds any, the logits are judged."""
        parity = compare(logits_of(expected), logits_of(actual), origin)
        wanted, got = (
            {(row, each.label, each.start, each.end) for row, found in enumerate(self.entities(side)) for each in found}
            for side in (expected, actual)
        )
        if not (wanted or got):
            return parity
        return replace(parity, agreement=2 * len(wanted & got) / (len(wanted) + len(got)), agrees_on="entities")

    def scorer(self, data: Dataset, skip_unknown: bool) -> Scorer:
        return EntityScorer(data, self.encoder.columns[0], self._tags, skip_unknown)

    def natural_rows(self) -> Rows:
        return self.rows_of([passage for passage, *_ in passages()])

    def reference_rows(self) -> Rows:
        texts = ["Ada Lovelace, of London", " Zoë 🙂 met Bo in Köln", passages()[0][0], *CHECKED_TEXTS[1:3]]
        # The pipeline joins windows by another rule.
        fits = [len(encoding) <= self._room for encoding in self.tokenised(texts)]
        return self.rows_of([text for text, is_short in zip(texts, fits, strict=True) if is_short])

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        if self.why_no_reference(model):
            return None
        return {"entities": span_reference.entities(model, rows.values(self.encoder.columns[0]))}

    def why_no_reference(self, model: Model) -> str:
        if any(tag.place in "ES" for tag in self._tags):
            return "transformers' pipeline groups only B- and I- tags"
        if self.split_words and not self._prefix:
            return "transformers' pipeline has nothing like task.split_words"
        return super().why_no_reference(model)


def _tags(config: Mapping[str, Any]) -> list[Tag]:
    return list(map(Tag.of, labels_of(config)))
