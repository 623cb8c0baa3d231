"""The part of each context that answers its question."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pipeline.build.parity import Parity, compare
from pipeline.config.schema import COUNT_RULE
from pipeline.data.arrays import nullable_integers, text_column
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.model import Arrays, Model
from pipeline.tasks import span_reference
from pipeline.tasks.answer_scores import AnswerScorer, check_answers
from pipeline.tasks.base import TRUNCATED, Total
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.long_texts import Shortener
from pipeline.tasks.scoring import Scorer
from pipeline.tasks.spans import SpanTask, ids_and_offsets, logits_of, passages, tidy_span
from pipeline.tasks.text import LONGEST_CHECKED
from pipeline.tasks.windows import DOCUMENTS, QUESTION, TEXT, Document, Window, windows_over

COLUMNS = ("question", "context")
OUTPUTS = ("start_logits", "end_logits")
USUAL_ANSWER_TOKENS = 30
#: With fewer, one changed answer would use up all that the gate allows.
ENOUGH_ANSWERS = 20
#: Their `ForQuestionAnswering` classes search for the end given the start, and give no plain logits.
SEARCHING_TYPES = ("xlnet", "xlm", "flaubert")


class Span(NamedTuple):
    """An answer. "No answer" is an empty text with no place."""

    text: str
    score: float
    start: int | None = None
    end: int | None = None


@dataclass
class AnswerQuestion(SpanTask):
    name = "answer_question"
    heads = ("ForQuestionAnswering", "ForQuestionAnsweringSimple")
    checked_windows = 4
    totals: ClassVar[Mapping[str, Total]] = {
        TRUNCATED: Total("rows_truncated", "Questions cut to leave room for their context: %d. Shorten them.")
    }

    max_answer_tokens: int | None = field(default=None, metadata=COUNT_RULE)
    no_answer: bool | None = None

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        if not super().suits(config):
            return False
        return config.get("model_type") not in SEARCHING_TYPES or config["architectures"][0].endswith("Simple")

    def list_columns(self, model: Model) -> list[str]:
        return list(COLUMNS)

    def text_columns(self, data: Dataset) -> list[str]:
        found = data.chosen_columns or [name for name in map(data.find_column, COLUMNS) if name]
        if len(set(found)) != 2 or len(found) != 2:
            raise RequestError(
                f"The task answer_question reads a question and its context, and {data.path} has the columns "
                f"{', '.join(data.schema.names)}. Name the two, in that order: 'data.column=[question,context]'."
            )
        return found

    def order(self) -> tuple[str, ...]:
        # transformers trains a model that pads on the left with the context first.
        return (TEXT, QUESTION) if self._facts.pads_left else (QUESTION, TEXT)

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        self.text_columns(data)
        if data.label_column:
            check_answers(data)

    def prepare(self, model: Model, data: Dataset | None) -> None:
        super().prepare(model, data)
        self.check_room(self._room - self._room // 2)
        marker = self._facts.special_tokens.get("cls_token")
        self._cls_id = self.encoder.whole_tokenizer.token_to_id(marker) if marker else None

    def row_content(self, rows: Rows) -> RowContent:
        return self.encoder.row_content(rows)

    def encode(self, rows: Rows) -> Encoded:
        questions, contexts = (rows.texts(column, self.encoder.max_cell_bytes) for column in self.encoder.columns)
        shortener = Shortener(self.encoder.whole_tokenizer, "right")
        asked = self.tokenised([shortener.text(question, self._room) for question in questions])
        # A context often has several questions.
        distinct = list(dict.fromkeys(contexts))
        tokens = dict(zip(distinct, map(ids_and_offsets, self.tokenised(distinct)), strict=True))
        documents, truncated = [], []
        for position, (question, context) in enumerate(zip(asked, contexts, strict=True)):
            ids, offsets = tokens[context]
            texts = ((questions[position], len(question)), (context, len(ids)))
            for column, (text, count) in zip(self.encoder.columns, texts, strict=True):
                if not count or text.isspace():
                    rows.problems.setdefault(position, f"column '{column}' has no words")
            kept = question.ids[: max(self._room // 2, self._room - len(ids))]
            room = self._room - len(kept)
            windows = [range(len(ids))] if len(ids) <= room else windows_over(len(ids), room, self.overlap_for(room))
            documents.append(Document(context, ids, offsets, windows, kept))
            truncated.append(len(kept) < len(question))
        return self.encoded(documents, np.array(truncated))

    def token_logits(self, outputs: Arrays) -> NDArray[Any]:
        if any(np.ndim(outputs.get(name, 0)) != 2 for name in OUTPUTS):
            raise UnsupportedError(
                f"The model gives {', '.join(outputs)}, and an answer needs start_logits and end_logits for each "
                "token. Use task=auto or task=tensors."
            )
        return np.stack([outputs[name] for name in OUTPUTS], axis=-1)

    def joined(self, documents: Sequence[Document], windows: Iterator[tuple[Window, NDArray[Any]]]) -> NDArray[Any]:
        """By row, window, token, and start or end. Token 0 stands for "no answer", and the context's follow."""
        most, longest = (
            max(sizes) for sizes in zip(*((len(d.windows), len(d.windows[0])) for d in documents), strict=True)
        )
        joined = np.zeros((len(documents), most, 1 + longest, 2), np.float32)
        for window, logits in windows:
            places = (at for at, token in enumerate(window.ids) if token == self._cls_id)
            null = next((at for at in places if not window.text.start <= at < window.text.stop), 0)
            own = np.concatenate([logits[null : null + 1], logits[window.text]])
            joined[window.row, window.number, : len(own)] = own
        return joined

    def spans(self, answers: Sequence[Arrays]) -> list[Span]:
        rows = (row for answer in answers for row in zip(answer[DOCUMENTS], answer["logits"], strict=True))
        return [self._best_span(document, logits) for document, logits in rows]

    def _best_span(self, document: Document, joined: NDArray[Any]) -> Span:
        windows = [logits[: 1 + len(tokens)] for tokens, logits in zip(document.windows, joined, strict=False)]
        found = [self._best_in(document, *each) for each in zip(document.windows, windows, strict=True)]
        total, span = max(found, key=lambda each: each[0])
        # A window that lacks the answer rightly says "none", so the window that says it least decides.
        doubter = min(windows, key=lambda logits: logits[0].sum())
        if not span.text or (self.no_answer and doubter[0].sum() > total):
            return Span("", _probability(doubter, 0, 0))
        return span

    def _best_in(self, document: Document, tokens: range, logits: NDArray[Any]) -> tuple[float, Span]:
        """The window's best span that is not just white space, with the sum of its two logits."""
        longest = min(self.max_answer_tokens or USUAL_ANSWER_TOKENS, len(tokens))
        ends = np.concatenate([logits[1:, 1], np.full(longest - 1, -np.inf, np.float32)])
        totals = logits[1:, :1] + sliding_window_view(ends, longest)
        while True:
            first, more = divmod(int(totals.argmax()), longest)
            if not np.isfinite(total := float(totals[first, more])):
                return -np.inf, Span("", 0)
            edges = document.offsets[tokens[first], 0], document.offsets[tokens[first + more], 1]
            start, end = tidy_span(document.text, *map(int, edges))
            if start < end:
                return total, Span(
                    document.text[start:end], _probability(logits, 1 + first, 1 + first + more), start, end
                )
            totals[first, more] = -np.inf

    def columns(self, answer: Arrays) -> dict[str, Any]:
        texts, scores, starts, ends = zip(*self.spans([answer]), strict=True)
        places = {"start": nullable_integers(starts), "end": nullable_integers(ends)}
        return {"prediction": text_column(texts), "score": np.array(scores, np.float32), **places}

    def shows_enough(self, answers: Sequence[Arrays]) -> bool:
        return sum(bool(span.text) for span in self.spans(answers)) >= ENOUGH_ANSWERS

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays], origin: str) -> Parity:
        """How far the two sides' spans coincide, in the rows where either has one. With none, the logits are judged."""
        parity = compare(logits_of(expected), logits_of(actual), origin)
        pairs = zip(self.spans(expected), self.spans(actual), strict=True)
        shares = [_shared(wanted, got) for wanted, got in pairs if wanted.text or got.text]
        return replace(parity, agreement=float(np.mean(shares)), agrees_on="spans") if shares else parity

    def scorer(self, data: Dataset, skip_unknown: bool) -> Scorer:
        return AnswerScorer(data, bool(self.no_answer), skip_unknown)

    def natural_rows(self) -> Rows:
        return self.rows_of(
            *zip(*((asked, text) for text, *questions in passages() for asked in questions), strict=True)
        )

    def reference_rows(self) -> Rows:
        texts = [text for text, *_ in passages()]
        pairs = [("Who?", " Zoë 🙂 met Bo in Köln"), (passages()[0][1], texts[0]), ("When?", texts[1])]
        if self.encoder.limit <= LONGEST_CHECKED:
            pairs.append(("Who won?", " ".join(" ".join(texts).split()[: self.encoder.limit])))
        encoded = self.encode(rows := self.rows_of(*zip(*pairs, strict=True)))
        assert encoded.truncated is not None
        return Rows(
            rows.table.filter([not cut and at not in rows.problems for at, cut in enumerate(encoded.truncated)])
        )

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        if self.why_no_reference(model):
            return None
        longest = self.max_answer_tokens or USUAL_ANSWER_TOKENS
        answerer = span_reference.Answerer(model, self.encoder.limit, self.overlap_for, longest, bool(self.no_answer))
        found = [answerer(*pair) for pair in zip(*map(rows.values, self.encoder.columns), strict=True)]
        return {name: [row.get(name) for row in found] for name in ("prediction", "score", "start", "end")}


def _probability(logits: NDArray[Any], start: int, end: int) -> float:
    """That of the start times that of the end, among a window's context and "no answer"."""
    raised = np.exp(logits - logits.max(axis=0))
    return float(raised[start, 0] * raised[end, 1] / raised.sum(axis=0).prod())


def _shared(one: Span, other: Span) -> float:
    """The F1 of two spans' characters."""
    shared = min(one.end or 0, other.end or 0) - max(one.start or 0, other.start or 0)
    return 2 * max(0, shared) / (len(one.text) + len(other.text))
