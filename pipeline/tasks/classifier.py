"""What the classifying tasks share: from logits to the model's own labels and their scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.build.parity import Parity, compare
from pipeline.config.schema import COUNT_RULE
from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError, UnsupportedError
from pipeline.files import read_json_if_present
from pipeline.models.formula import apply, best_of, floats, sigmoid, softmax, total
from pipeline.models.language import config_of, labels_of
from pipeline.models.model import Arrays, Model
from pipeline.models.processing import Postprocess
from pipeline.tasks.base import Task

TIED_WITHIN = 1e-3
#: What a model with one score predicts below one half, and from there up.
NO_AND_YES = ("0", "1")
#: With no more labels than this for each of the best, the logits are about as small as those, and cross as they are.
FEW_LABELS = 4
#: Each further class takes some ten operators to find.
MOST_ON_DEVICE = 10
BEST_CLASSES, BEST_SCORES = "classes", "scores"
#: A transformers pipeline's output: each row's labels and scores, all of them, best first.
Ranked = Sequence[Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class NamedScores:
    """The columns for the best `top_k` of some labels. Of equal logits, the first label wins."""

    labels: Sequence[str]
    top_k: int

    def columns(self, logits: NDArray[Any], scores: NDArray[Any]) -> dict[str, Any]:
        order = np.argsort(-logits, axis=1, kind="stable")[:, : self.top_k]
        return self.of_best(order, np.take_along_axis(scores, order, axis=1))

    def of_best(self, classes: NDArray[Any], best: NDArray[Any]) -> dict[str, Any]:
        names = np.array(self.labels, dtype=object).take(classes, mode="clip")
        top = {"top_predictions": names, "top_scores": best} if self.top_k > 1 else {}
        return {"prediction": names[:, 0], "score": best[:, 0], **top}

    def names(self, names: NDArray[Any]) -> dict[str, Any]:
        return {"prediction": names[:, 0], **({"top_predictions": names} if self.top_k > 1 else {})}

    def expected(self, ranked: Ranked) -> dict[str, list[Any]]:
        """The same columns from the reference library."""
        scores = [[each["score"] for each in row] for row in ranked]
        names: list[Any] = [[each["label"] for each in row[: self.top_k]] for row in ranked]
        for position, row in enumerate(scores):
            # Rounding decides the order of scores that tie.
            if any(math.isclose(*pair, rel_tol=TIED_WITHIN) for pair in pairwise(row[: self.top_k + 1])):
                names[position] = None
        top = {"top_predictions": names, "top_scores": [row[: self.top_k] for row in scores]} if self.top_k > 1 else {}
        return {"prediction": [row and row[0] for row in names], "score": [row[0] for row in scores], **top}


@dataclass(frozen=True)
class BestClasses:
    """The postprocessing of a classifier with many labels: the indices and scores of the best."""

    labels: int
    top_k: int
    problem: str | None

    @property
    def key(self) -> str:
        return repr(self)

    def __call__(self, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
        logits = _logits_in(outputs, self.labels)
        classes, best = best_of(logits, _scores(logits, self.problem, self.labels), self.labels, self.top_k)
        # NaN may be in a class that is not among the best. It alone is neither above 0 nor below 1.
        only_nan = apply("where", apply("exceeds", logits, 0) + apply("exceeds", 1, logits), 0, logits)
        return {BEST_CLASSES: classes, BEST_SCORES: best, "some logit": total(only_nan)}


def _indices(answer: Arrays) -> NDArray[np.int64]:
    # A row with NaN is failed later, and until then may name any class.
    return np.nan_to_num(answer[BEST_CLASSES]).astype(np.int64)


def _logits_in(outputs: Mapping[str, Any], labels: int) -> Any:
    logits = outputs.get("logits", next(iter(outputs.values())))
    if len(shape := np.shape(logits)) != 2 or shape[1] != (labels or shape[1]):
        raise UnsupportedError(
            f"The model gives {list(shape[1:])} values for a row, not one score for each of its "
            f"{labels} labels, so it is no classifier. Use task=embed or task=tensors."
        )
    return floats(logits)


def _scores(logits: Any, problem: str | None, labels: int) -> Any:
    if problem == "regression":
        return logits
    return sigmoid(logits) if problem == "multi_label_classification" or labels == 1 else softmax(logits)


@dataclass
class Classify(Task):
    classifies = True

    top_k: int = field(default=1, metadata=COUNT_RULE)

    def prepare(self, model: Model, data: Dataset | None) -> None:
        self._read_classes(read_json_if_present(model.assets / "config.json") if model.assets else {}, data)

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        """Afterwards `class_names` gives the config's. The model's own files have the last word, in `prepare`."""
        self._read_classes(config, data)

    def _read_classes(self, config: Mapping[str, Any], data: Dataset | None) -> None:
        self._labels = labels_of(config) if config else []
        self._problem = config.get("problem_type")
        if data and data.label_column and self._problem == "regression":
            raise RequestError("This model predicts a number, not a class, so it has no accuracy. Remove data.label.")
        # One score has no top class to agree on.
        self.classifies = len(self._labels) != 1 and self._problem != "regression"
        has_many = len(self._labels) > FEW_LABELS * self.top_k and self.top_k <= MOST_ON_DEVICE
        self._postprocess = BestClasses(len(self._labels), self.top_k, self._problem) if has_many else None
        if self._says_yes_or_no(len(self._labels)):
            # The first release predicted the one label in every row, so its saved rows must not serve.
            self.predictions = NO_AND_YES

    def postprocess(self, model: Model) -> Postprocess | None:
        if "_labels" not in vars(self):
            self._read_classes(config_of(model), None)
        return self._postprocess

    def class_names(self) -> Sequence[str]:
        return NO_AND_YES if len(self._labels) == 1 else self._labels

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return {"logits": _logits_in(outputs, len(self._labels))}

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays], origin: str) -> Parity:
        has_classes = self.classifies or self._says_yes_or_no(len(self._labels))
        return compare(expected, actual, origin, has_classes, ranks=True)

    def classes(self, answer: Arrays) -> NDArray[Any]:
        """The top class. A model with a single score says yes from one half up."""
        if BEST_CLASSES in answer:
            return _indices(answer)[:, 0]
        logits = answer["logits"]
        return np.asarray(logits.argmax(axis=1) if logits.shape[1] > 1 else logits[:, 0] >= 0, np.int64)

    def columns(self, answer: Arrays) -> dict[str, Any]:
        if BEST_CLASSES in answer:
            return NamedScores(self._labels, self.top_k).of_best(_indices(answer), answer[BEST_SCORES])
        logits = answer["logits"]
        named = NamedScores(self._labels or [f"LABEL_{n}" for n in range(logits.shape[1])], self.top_k)
        columns = named.columns(logits, _scores(logits, self._problem, logits.shape[1]))
        if self._says_yes_or_no(logits.shape[1]):
            columns |= named.names(np.array(NO_AND_YES, dtype=object)[self.classes(answer)[:, None]])
        return columns

    def reference_columns(self, ranked: Ranked) -> dict[str, list[Any]]:
        if not all(self._says_yes_or_no(len(row)) for row in ranked):
            return NamedScores(self._labels, self.top_k).expected(ranked)
        scores = [row[0]["score"] for row in ranked]
        said = [None if math.isclose(s, 0.5, rel_tol=TIED_WITHIN) else NO_AND_YES[s >= 0.5] for s in scores]
        names: list[Any] = [name and [name] for name in said]
        top = {"top_predictions": names, "top_scores": [[score] for score in scores]}
        return {"prediction": said, "score": scores, **(top if self.top_k > 1 else {})}

    def _says_yes_or_no(self, scores: int) -> bool:
        return scores == 1 and self._problem != "regression"
