"""Scores against the user's labels: the interface, and accuracy with macro F1."""

import logging
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pipeline.data.dataset import Dataset
from pipeline.data.rows import plain_name
from pipeline.errors import RequestError, nearest
from pipeline.models.model import Arrays

if TYPE_CHECKING:
    from pipeline.tasks.base import Task

log = logging.getLogger(__name__)

UNLABELLED = ("", "-1")
INDEX = re.compile(r"[0-9]+")
CLASS = ":class"


class Scorer(ABC):
    """Scores a job's results, window by window. It is pickled, and copied before it sees any."""

    def columns(self, answer: Arrays) -> dict[str, Any]:
        """What `add` needs beyond the task's own columns, under names that start with a colon."""
        return {}

    @abstractmethod
    def add(self, labels: Sequence[Any], results: pa.Table) -> None:
        """One label for each row of results. A row that failed holds nulls."""

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...


def label_text(value: Any) -> str:
    """One spelling for each label: a column with gaps turns 1 into 1.0."""
    text = plain_name("" if value is None else str(int(value) if isinstance(value, bool) else value))
    return text.partition(".")[0] if re.fullmatch(r"-?[0-9]+\.0+", text) else text


def _read_labels(
    data: Dataset, names: Sequence[str] | None, skip_unknown: bool, by_index: bool = True
) -> dict[str, list[int]] | None:
    """The classes that each label in the data stands for; None where the model names no classes."""
    column = data.label_column
    if column is None or not names:
        return None
    first_rows: dict[str, int] = {}
    for rows in data.windows():
        numbers = rows.numbers.tolist()
        for position, value in enumerate(rows.values(column)):
            if position not in rows.problems:
                first_rows.setdefault(label_text(value), numbers[position] + 1)
    known = _classes_by_name(names)
    found = [label for label in first_rows if label in known or label not in UNLABELLED]
    if data.label_names:
        known = _classes_by_id(data.label_names, names, by_index)
        found = [label for label in found if label not in UNLABELLED]
    # A model may name its classes 1 to 5, so digits are indices only when they are not all names.
    elif by_index and not all(label in known for label in found if INDEX.fullmatch(label)):
        known |= {str(index): [index] for index in range(len(names))}
    if unknown := [label for label in found if label not in known]:
        named = {str(index): name for index, name in enumerate(data.label_names or ())}.get(unknown[0])
        match, classes = nearest(named or unknown[0], names), f"class of the model ({_listed(names)})"
        what = (
            f"the file names '{named}'. That is no {classes}"
            if named
            else f"is neither a {classes} nor an index below {len(names)}"
            if by_index
            else f"is none of those given ({_listed(names)})"
        )
        problem = f"Row {first_rows[unknown[0]]} has the label '{unknown[0]}', which {what}." + (
            f" Did you mean '{match}'?" if match else ""
        )
        if not skip_unknown:
            raise RequestError(f"{problem} Correct it, or set job.on_error=skip to leave such rows unscored.")
        log.warning("%s Rows with such labels are not scored.", problem)
    return {label: known[label] for label in found if label in known}


def _classes_by_id(given: Sequence[str], names: Sequence[str], by_index: bool = True) -> dict[str, list[int]]:
    """The model's classes for each id of a file that names its ids. They go by position only if no name objects."""
    own, theirs = ([plain_name(name.replace("_", " ")) for name in each] for each in (names, given))
    known = _classes_by_name(own)
    # ImageNet's two cranes stay apart where the file and the model list them in the same place.
    by_name = {str(n): [n] if n in known[name] else known[name] for n, name in enumerate(theirs) if name in known}
    is_unnamed = all(name in (str(n), f"label {n}") for n, name in enumerate(own))
    if len(by_name) == len(given) or not by_index:
        return by_name
    # A name may be short for a class, as "pos" is for "positive".
    likely = [known.get(name) or [n for n, whole in enumerate(own) if whole.startswith(name)] for name in theirs]
    is_in_order = len(given) == len(names) and all(n in classes for n, classes in enumerate(likely) if classes)
    if not (is_unnamed or is_in_order):
        return by_name
    if not all(likely):
        log.warning(
            "The file's labels (%s) are not all classes of the model (%s), so they are matched by position.",
            *map(_listed, (given, names)),
        )
    return {str(n): [n] for n in range(len(names))}


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:5], *["..."] * (len(names) > 5)])


def _classes_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    """The classes that each name stands for. ImageNet lists synonyms with commas, and gives two classes one name."""
    whole: dict[str, list[int]] = {}
    synonyms: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        whole.setdefault(plain_name(name), []).append(index)
        for synonym in name.split(","):
            synonyms.setdefault(plain_name(synonym), []).append(index)
    return synonyms | whole


class ClassScorer(Scorer):
    def __init__(self, task: "Task", data: Dataset, skip_unknown: bool) -> None:
        self._task, self._classes = task, _read_labels(data, task.class_names(), skip_unknown, task.classes_have_ids)
        self._pairs: Counter[tuple[Any, Any]] = Counter()

    def columns(self, answer: Arrays) -> dict[str, Any]:
        if (classes := self._task.classes(answer)) is None:
            raise RequestError(f"The task {self._task.name} predicts no class here. Remove data.label.")
        return {CLASS: classes}

    def add(self, labels: Sequence[Any], results: pa.Table) -> None:
        pairs = zip(map(label_text, labels), results[CLASS].to_pylist(), strict=True)
        for (label, predicted), count in Counter(pairs).items():
            if predicted is None:
                continue
            if self._classes is None and label:
                self._pairs[label, label_text(predicted)] += count
            elif self._classes and (meant := self._classes.get(label)):
                self._pairs[predicted if predicted in meant else meant[0], predicted] += count

    def metrics(self) -> dict[str, float]:
        """Accuracy, and F1 averaged over the classes that occur as a label or as a prediction."""
        if all(predicted != "-1" for _, predicted in self._pairs):
            # It marks a row with no label, unless it is one of the model's own classes.
            self._pairs = Counter({pair: count for pair, count in self._pairs.items() if pair[0] != "-1"})
        if not self._pairs:
            log.warning("No row has both a label and a result, so there is no accuracy. Check data.label.")
            return {}
        occurrences: Counter[Any] = Counter()
        for (label, predicted), count in self._pairs.items():
            occurrences[label] += count
            occurrences[predicted] += count
        if self._classes is None and not {pair[0] for pair in self._pairs} & {pair[1] for pair in self._pairs}:
            label, predicted = next(iter(self._pairs))
            log.warning(
                "Labels such as '%s' never equal predictions such as '%s', so there is no accuracy. "
                "Spell data.label the way the model does.",
                label,
                predicted,
            )
            return {}
        total = self._pairs.total()
        return {
            "accuracy": sum(self._pairs[kind, kind] for kind in occurrences) / total,
            "macro_f1": sum(2 * self._pairs[kind, kind] / n for kind, n in occurrences.items()) / len(occurrences),
            "rows_scored": total,
        }
