"""The user's own labels for each text, from a model that tells whether a text entails a hypothesis."""

import logging
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from pipeline.build.build import Build
from pipeline.build.graph import Graph
from pipeline.build.inputs import fixed_batch_of
from pipeline.build.parity import Parity, compare
from pipeline.config.schema import COUNT_RULE
from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows, plain_name
from pipeline.devices.device import Device
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.formula import sigmoid, softmax
from pipeline.models.language import config_of
from pipeline.models.model import Arrays, Model
from pipeline.tasks import text_reference
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.batches import ROWS_PER_STREAM, Batching, Encoded, RowContent
from pipeline.tasks.classifier import NamedScores
from pipeline.tasks.hypotheses import HypothesisEncoder
from pipeline.tasks.pairs import as_text_classifier, choosing, classifies_text, is_sequence_classifier
from pipeline.tasks.text import TOKENIZER_PARTS
from pipeline.tasks.workload import LoopWorkload, Workload, WorkloadRequest

log = logging.getLogger(__name__)

#: That of transformers' pipeline.
DEFAULT_TEMPLATE = "This example is {}."
#: The most labels on which the reference check takes its longest text, which it runs twice for each.
LONG_CHECK_LABELS = 8


@dataclass
class ClassifyZeroShot(Task):
    name = "classify_zero_shot"
    files = TOKENIZER_PARTS
    has_reference_rows = True
    classifies = True
    classes_have_ids = False

    #: A list, or one text with commas between them.
    labels: Any = None
    template: str | None = None
    multi_label: bool | None = None
    top_k: int | None = field(default=None, metadata=COUNT_RULE)
    max_length: int | None = field(default=None, metadata=COUNT_RULE)

    def __post_init__(self) -> None:
        self.labels = _read_labels(self.labels)
        self.template = _checked_template(DEFAULT_TEMPLATE if self.template is None else self.template)
        #: Whether each label is judged on its own, as a lone label has to be.
        self._is_independent = bool(self.multi_label) or len(self.labels) == 1
        self._named = NamedScores(self.labels, self.top_k or (len(self.labels) if self.multi_label else 1))

    @classmethod
    def matches(cls, model: Model) -> bool:
        return classifies_text(model)

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        return is_sequence_classifier(config) and bool(_entailing(config))

    @classmethod
    def applies(cls, model: Model, options: Mapping[str, Any], run: RunFacts | None) -> bool:
        return "labels" in options

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        _entailment_class(config)
        self._column_in(data)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        self.entailment = _entailment_class(config := config_of(model))
        # The pipeline's rule, whatever the classes are called.
        self.contradiction = -1 if self.entailment == 0 else 0
        names = [name for _, name in sorted(_classes(config))]
        if self._is_independent and (against := names[self.contradiction]).lower() == "neutral":
            log.warning("As in transformers' pipeline, this model's entailment is weighed against '%s'.", against)
        return self, as_text_classifier(model)

    def prepare(self, model: Model, data: Dataset | None) -> None:
        column, hypotheses = self._column_in(data) if data else "text", map(str(self.template).format, self.labels)
        # Asked for a pair, it finds the token types that the model needs for one.
        pair = HypothesisEncoder.of(model, choosing([column] * 2, data), self.max_length, hypotheses=tuple(hypotheses))
        self.encoder = cast(HypothesisEncoder, replace(pair, columns=(column,)))
        self._pairs_per_row, self._weights = len(self.encoder.frames), model.weights

    def row_content(self, rows: Rows) -> RowContent:
        return self.encoder.row_content(rows)

    def encode(self, rows: Rows) -> Encoded:
        return self.encoder.encode(rows)

    def batching(self, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> Batching:
        usual = Batching.for_model(weights, device, max_rows, fixed_rows)
        return replace(usual, rows_per_stream=max(2, ROWS_PER_STREAM // len(self.labels)))

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        """A row's pairs may take several calls, so that memory does not grow with the number of labels."""
        batching = Batching.for_model(self._weights, graph.device, None, fixed_batch_of(graph.inputs))
        logits = np.empty(len(feeds["input_ids"]) * self._pairs_per_row, np.float32)
        for positions, pairs in self.encoder.pairs(feeds, batching):
            logits[positions] = self.answer(pairs, graph.run(pairs))["logits"][: len(positions)]
        return {"logits": logits.reshape(-1, self._pairs_per_row)}

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        """One logit for each pair."""
        logits = np.asarray(outputs.get("logits", next(iter(outputs.values()))), np.float32)
        if logits.ndim != 2 or logits.shape[1] <= max(1, self.entailment):
            raise UnsupportedError(
                f"The model gives {list(logits.shape[1:])} values for a pair, not a score for each class in its "
                "config.json. Name a model that was trained on entailment, such as facebook/bart-large-mnli."
            )
        return {"logits": logits[:, self.entailment] - (logits[:, self.contradiction] if self._is_independent else 0)}

    def columns(self, answer: Arrays) -> dict[str, Any]:
        logits = answer["logits"]
        return self._named.columns(logits, sigmoid(logits) if self._is_independent else softmax(logits))

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays], origin: str) -> Parity:
        """The top label must hold, and where each label is judged on its own, its side of one half too."""
        parity = compare(expected, actual, origin, classifies=True)
        wanted, got = (np.concatenate([answer["logits"] for answer in side]) >= 0 for side in (expected, actual))
        if self._is_independent and (same := float((wanted == got).mean())) < (parity.agreement or 0):
            return replace(parity, agreement=same, agrees_on="labels")
        return parity

    def classes(self, answer: Arrays) -> Any:
        return answer["logits"].argmax(axis=1)

    def class_names(self) -> Sequence[str]:
        return list(self.labels)

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        """A row is a text against every label."""
        if request.data is None:
            self.prepare(build.model, None)
        usual = super().workload(build, request)
        return LoopWorkload(usual.batches, usual.batch_size, usual.facts | {"labels": len(self.labels)}, self)

    def natural_rows(self) -> Rows:
        return self.encoder.natural_rows()

    def reference_rows(self) -> Rows:
        rows = self.encoder.reference_rows()
        return rows if len(self.labels) <= LONG_CHECK_LABELS else Rows(rows.table.slice(0, 2))

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        if self.why_no_reference(model):
            return None
        options = {"hypothesis_template": self.template, "multi_label": bool(self.multi_label)}
        texts = rows.values(self.encoder.columns[0])
        return self._named.expected(text_reference.zero_shot(model, texts, self.labels, self.max_length, **options))

    def why_no_reference(self, model: Model) -> str:
        if not (self.matches(model) and _entailing({"label2id": config_of(model).get("label2id")})):
            return "transformers' pipeline takes a ForSequenceClassification model with entailment in its label2id"
        return text_reference.why_not(model, "transformers") or ""

    def _column_in(self, data: Dataset) -> str:
        if len(data.chosen_columns) > 1:
            raise RequestError("classify_zero_shot takes one column. Set data.column to one name.")
        if data.label_column and len(self.labels) == 1:
            raise RequestError("One label is always the prediction, so it has no accuracy. Remove data.label.")
        return data.chosen_columns[0] if data.chosen_columns else data.main_column(TEXT_COLUMNS, "text")


def _read_labels(given: Any) -> list[str]:
    listed = [part.strip() for part in given.split(",")] if isinstance(given, str) else given
    if (
        not isinstance(listed, Sequence)
        or not listed
        or not all(isinstance(each, str | int | float) for each in listed)
    ):
        raise RequestError("classify_zero_shot needs a list of labels, as in 'task.labels=[billing,bug,other]'.")
    labels = list(map(str, listed))
    for name, count in Counter(map(plain_name, labels)).items():
        if count > 1 or not name:
            raise RequestError(
                f"task.labels has {f'{name!r} more than once' if name else 'an empty label'}. Remove it."
            )
    return labels


def _checked_template(template: str) -> str:
    try:
        fields = {(name, spec) for _, name, spec, _ in string.Formatter().parse(template) if name is not None}
        if fields in ({("", "")}, {("0", "")}) and template.format("label"):
            return template
    except (ValueError, IndexError):
        pass
    raise RequestError(
        f"task.template needs one {{}} where the label goes, as in '{DEFAULT_TEMPLATE}', and it is '{template}'. "
        "Write any other brace twice."
    )


def _classes(config: Mapping[str, Any]) -> set[tuple[int, str]]:
    """Each class's index and name, by either of the config's two tables."""
    by_index, by_name = (config.get(key) or {} for key in ("id2label", "label2id"))
    return {(int(n), str(name)) for n, name in by_index.items()} | {(int(n), name) for name, n in by_name.items()}


def _entailing(config: Mapping[str, Any]) -> set[int]:
    return {index for index, name in _classes(config) if name.lower().startswith("entail")}


def _entailment_class(config: Mapping[str, Any]) -> int:
    if len(found := _entailing(config)) != 1:
        names = ", ".join(f"{index}={name}" for index, name in sorted(_classes(config))[:6]) or "no classes"
        raise UnsupportedError(
            f"task.labels needs a model with one class named entailment, and its id2label and label2id have {names}. "
            "Use a model such as facebook/bart-large-mnli, or name the classes in its config.json."
        )
    return found.pop()
