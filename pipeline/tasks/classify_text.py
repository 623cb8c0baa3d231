"""The model's own label for each text or pair of texts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.schema import COUNT_RULE
from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError
from pipeline.models.end_token import is_end_token_classifier
from pipeline.models.model import Model
from pipeline.tasks import text_reference
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.classifier import Classify
from pipeline.tasks.pairs import as_text_classifier, classifies_text, is_sequence_classifier
from pipeline.tasks.text import TOKENIZER_PARTS, TextEncoder


@dataclass
class ClassifyText(Classify):
    name = "classify_text"
    files = TOKENIZER_PARTS
    has_reference_rows = True

    max_length: int | None = field(default=None, metadata=COUNT_RULE)

    @classmethod
    def matches(cls, model: Model) -> bool:
        return classifies_text(model)

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        return is_sequence_classifier(config)

    @classmethod
    def applies(cls, model: Model, options: Mapping[str, Any], run: RunFacts | None) -> bool:
        """A request that gives an encoder-decoder its decoder's inputs is for `tensors`."""
        if run is None or not is_end_token_classifier(model):
            return True
        given = [*run.config.data.inputs, *run.config.data.shapes, *(run.data.schema.names if run.data else ())]
        return "decoder_input_ids" not in given and "outputs" not in options

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        _check_columns(data)
        super().check_data(config, data)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        return self, as_text_classifier(model)

    def prepare(self, model: Model, data: Dataset | None) -> None:
        super().prepare(model, data)
        if data:
            _check_columns(data)
        self.encoder = TextEncoder.of(model, data, self.max_length)

    def row_content(self, rows: Rows) -> RowContent:
        return self.encoder.row_content(rows)

    def encode(self, rows: Rows) -> Encoded:
        return self.encoder.encode(rows)

    def natural_rows(self) -> Rows:
        return self.encoder.natural_rows()

    def reference_rows(self) -> Rows:
        return self.encoder.reference_rows()

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        if self.why_no_reference(model):
            return None
        cells = zip(*map(rows.values, self.encoder.columns), strict=True)
        inputs = [dict(zip(("text", "text_pair"), row, strict=False)) for row in cells]
        return self.reference_columns(text_reference.ranked_labels(model, inputs, self.max_length))

    def why_no_reference(self, model: Model) -> str:
        other = "" if self.matches(model) else "transformers' pipeline takes only a ForSequenceClassification model"
        return text_reference.why_not(model, "transformers") or other


def _check_columns(data: Dataset) -> None:
    if len(data.chosen_columns or [data.main_column(TEXT_COLUMNS, "text")]) > 2:
        raise RequestError("classify_text takes one column, or a pair: 'data.column=[first,second]'.")
