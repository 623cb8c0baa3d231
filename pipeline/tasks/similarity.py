"""Two texts in a row, for an embedding model: which columns they are, and their vectors' similarity and rank."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows, as_names
from pipeline.errors import RequestError
from pipeline.models.formula import normalise
from pipeline.models.model import Arrays, Model
from pipeline.tasks import ranks
from pipeline.tasks.base import RunFacts
from pipeline.tasks.pairs import PASSAGE_COLUMNS, QUERY_COLUMNS, usual_pair
from pipeline.tasks.scoring import Scorer
from pipeline.tasks.similarity_scores import SimilarityScorer, check_numeric_labels

#: The names of a row's two vectors in an answer.
SIDES = ("first", "second")
#: By sentence-transformers' `similarity_fn_name`. Distances are negated, so that more is always closer.
MEASURES: dict[str, Callable[[Any, Any], Any]] = {
    "cosine": lambda first, second: (normalise(first) * normalise(second)).sum(axis=1),
    "dot": lambda first, second: (first * second).sum(axis=1),
    "euclidean": lambda first, second: -np.linalg.norm(first - second, axis=1),
    "manhattan": lambda first, second: -np.abs(first - second).sum(axis=1),
}
MEASURES["dot_product"] = MEASURES["dot"]
SENTENCE_COLUMNS = (("sentence1", "sentence_1", "text1", "text_1"), ("sentence2", "sentence_2", "text2", "text_2"))


def pair_in(data: Dataset) -> list[str] | None:
    """The two columns to compare, if data.column names two, or if a label or a group asks for a pair."""
    if data.chosen_columns or not (data.label_column or data.group_column):
        return data.chosen_columns if len(data.chosen_columns) == 2 else None
    return usual_pair(data) or usual_pair(data, SENTENCE_COLUMNS)


def reads_pairs(run: RunFacts) -> bool:
    if run.data:
        return pair_in(run.data) is not None
    named = as_names(run.config.data.column)
    return run.rows_come_later and (len(named) == 2 if named else run.config.data.group is not None)


def needs_a_pair(key: str, data: Dataset) -> RequestError:
    return RequestError(
        f"embed gives vectors, and {key} is for the similarity of two texts in a row. Set 'data.column=[A,B]' to "
        f"two of {', '.join(data.unnamed_choices)}, or remove {key}."
    )


def check_labels(data: Dataset) -> None:
    if data.label_column:
        (ranks.check_scorable if data.group_column else check_numeric_labels)(data)


@dataclass(frozen=True)
class Similarity:
    pair: Sequence[str]
    group: str | None
    measure: str = "cosine"


class ComparesPairs:
    """What a task that answers with a row's two vectors makes of them, here or on a server."""

    similarity: Similarity

    def list_columns(self, model: Model) -> list[str]:
        return [QUERY_COLUMNS[0], PASSAGE_COLUMNS[0]]

    def columns(self, answer: Arrays) -> dict[str, Any]:
        measure = MEASURES[self.similarity.measure]
        return {"similarity": measure(*(answer[side] for side in SIDES)).astype(np.float32)}

    def final_columns(self, results: Iterable[tuple[Rows, pa.Table]]) -> dict[str, pa.Array]:
        if self.similarity.group is None:
            return {}
        scored = ((rows, pa.table(dict.fromkeys(("score", ranks.LOGIT), each["similarity"]))) for rows, each in results)
        columns = ranks.ranked(scored, self.similarity.group, self.similarity.pair)
        return {"similarity": columns.pop("score"), **columns}

    def scorer(self, data: Dataset, skip_unknown: bool) -> Scorer:
        return (SimilarityScorer if self.similarity.group is None else ranks.RankScorer)(data, skip_unknown)
