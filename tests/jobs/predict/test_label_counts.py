import pyarrow as pa
import pytest

from pipeline.jobs.predict.label_counts import LabelCounts
from pipeline.tasks.classify_text import ClassifyText
from pipeline.tasks.classify_tokens import ClassifyTokens
from pipeline.tasks.detect_objects import DetectObjects
from pipeline.tasks.generate import Generate
from pipeline.tasks.transcribe import Transcribe


def classifier(names=(), **config):
    task = ClassifyText()
    task._read_classes({"id2label": dict(enumerate(names)), **config} if names else {}, None)
    return task


def counted(task, **columns):
    counts, table = LabelCounts(task), pa.table(columns)
    for start in range(0, len(table), 2):
        counts.add(table.slice(start, 2))
    counts.add(pa.table({":error": ["a slice of failed rows has no result columns"]}))
    return counts.counts()


FOUND = [[{"label": "a"}, {"label": "b"}], None, [], [{"label": "b"}]]


@pytest.mark.parametrize(
    ("task", "columns", "expected"),
    [
        (classifier(["no", "yes"]), {"prediction": ["no", "yes", None, "yes"]}, {"yes": 2, "no": 1}),
        (classifier(), {"prediction": ["LABEL_1"]}, {"LABEL_1": 1}),
        (classifier(["LABEL_0"], problem_type="regression"), {"prediction": ["LABEL_0"]}, {}),
        (Generate(choices=["a", "b"]), {"prediction": ["b", "b", "a"]}, {"b": 2, "a": 1}),
        (Generate(), {"prediction": ["free text"]}, {}),
        (ClassifyTokens(), {"entities": FOUND}, {"b": 2, "a": 1}),
        (DetectObjects(), {"objects": FOUND}, {"b": 2, "a": 1}),
        (Transcribe(), {"prediction": ["hello", "salut", ""], "language": ["en", "fr", None]}, {"en": 1, "fr": 1}),
    ],
)
def test_only_labels_are_counted(task, columns, expected):
    assert list(counted(task, **columns).items()) == list(expected.items())


def test_rare_labels_are_counted_together():
    counts = counted(classifier(), prediction=[f"LABEL_{n}" for n in range(150)] + ["LABEL_149"])
    assert (len(counts), counts["LABEL_149"], counts["(other)"], sum(counts.values())) == (101, 2, 50, 151)
