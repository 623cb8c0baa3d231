"""Label ids that a Parquet file names, as the `datasets` library writes them."""

import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet
import pytest
import transformers

from pipeline import RequestError
from pipeline.config.schema import DataConfig
from pipeline.data.dataset import Dataset
from pipeline.tasks.scoring import CLASS, ClassScorer
from tests.makers import predict


def parquet(names, ids, **columns):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({**columns, "label": ids}, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, "in.parquet")
    return "in.parquet"


def accuracy(given, own, ids, predicted):
    data = Dataset(DataConfig(path=parquet(given, ids), label="label"))
    scorer = ClassScorer(SimpleNamespace(classes_have_ids=True, class_names=lambda: own), data, skip_unknown=False)
    scorer.add(ids, pa.table({CLASS: predicted}))
    return scorer.metrics()["accuracy"]


def test_ids_in_another_order_are_matched_by_name(sentiment):
    texts, names = ["a", "the cat", "zz 9", "sat on it", "no!", "q q q q q"], ["positive", "negative", "neutral"]
    theirs = transformers.pipeline("text-classification", str(sentiment), device="cpu")(texts)
    data = parquet(names, [names.index(row["label"].lower()) for row in theirs], text=texts)
    assert predict(sentiment, data, "engine=torch", "data.label=label")[1].metrics.accuracy == 1


@pytest.mark.parametrize(
    ("given", "own", "predicted", "warns"),
    [
        (["sea_lion", "dog"], ["cat", "dog, hound", "Sea lion"], [2, 1], False),
        (["2", "1"], ["1", "2"], [1, 0], False),
        (["cat", "dog", "unused"], ["dog", "cat"], [1, 0], False),
        (["neg", "pos"], ["NEGATIVE", "POSITIVE"], [0, 1], False),
        (["bad", "good"], ["NEGATIVE", "POSITIVE"], [0, 1], True),
        (["bad", "good"], ["LABEL_0", "LABEL_1", "LABEL_2"], [0, 1], True),
    ],
)
def test_names_decide_and_else_positions(given, own, predicted, warns, caplog):
    assert accuracy(given, own, [0, 1, -1], [*predicted, 0]) == 1
    assert ("matched by position" in caplog.text) == warns


def test_two_classes_of_one_name_stay_apart():
    assert accuracy(["crane", "crane"], ["crane", "crane"], [0, 1], [0, 0]) == 0.5


@pytest.mark.parametrize(
    ("given", "own"),
    [
        (["pos", "neg"], ["NEGATIVE", "POSITIVE"]),
        (["bad", "good"], ["NEGATIVE", "NEUTRAL", "POSITIVE"]),
        (["bird", "cat"], ["cat", "dog"]),
    ],
)
def test_positions_are_not_taken_against_the_names(given, own):
    with pytest.raises(RequestError, match=f"label '0', which the file names '{given[0]}'"):
        accuracy(given, own, [0, 1], [0, 1])
