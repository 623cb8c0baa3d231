"""entity_f1, exact_match and token_f1, from each form of label."""

import json
import random
import re

import pyarrow as pa
import pyarrow.parquet
import pytest

from pipeline.config.schema import DataConfig
from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError
from pipeline.tasks.answer_question import AnswerQuestion
from pipeline.tasks.answer_scores import AnswerScorer
from pipeline.tasks.classify_tokens import ClassifyTokens
from pipeline.tasks.entities import Tag
from pipeline.tasks.entity_scores import CELL, EntityScorer
from tests.makers import predict
from tests.span_models import TAGS, json_lines, tagger

slow = pytest.mark.slow
TEXT = "🙂 Ada King left (Paris)."
FOUND = [{"label": "PER", "start": 2, "end": 10}, {"label": "PER", "start": 17, "end": 22}]


def labelled(labels, **columns):
    return Dataset(DataConfig(path=str(json_lines([{"label": each, **columns} for each in labels])), label="label"))


def entity_metrics(labels, text=TEXT, skip=False):
    scorer = EntityScorer(labelled(labels, text=text), "text", list(map(Tag.of, TAGS)), skip)
    scorer.add(labels, pa.table({CELL: [json.dumps(text)] * len(labels), "entities": [FOUND] * len(labels)}))
    return scorer.metrics()


@pytest.mark.parametrize(
    "label",
    [
        [{"label": "PER", "start": 2, "end": 10, "text": "Ada King"}, {"label": "LOC", "start": 17, "end": 22}],
        [{"entity_group": "per", "start": 2, "end": 10}, {"type": "LOC", "start": 17, "end": 22}],
        [[2, 10, "PER"], [17, 22, "LOC"]],
        '[[2, 10, "PER"], [17, 22, "LOC"]]',
        "[(2, 10, 'PER'), (17, 22, 'LOC')]",
        pytest.param(["O", "B-PER", "I-PER", "O", "B-LOC"], marks=slow),
        pytest.param("O B-PER L-PER O U-LOC", marks=slow),
        pytest.param("O PER PER O LOC", marks=slow),
    ],
)
def test_forms_of_entity_labels(label):
    assert entity_metrics([label, None, ""]) == {"entity_f1": 0.5, "rows_scored": 1}
    assert entity_metrics([label, []]) == {"entity_f1": pytest.approx(1 / 3), "rows_scored": 2}


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ([[2, 99, "PER"]], "from 2 to 99, in a text of 24"),
        ([{"label": "PER", "start": 3, "end": 6, "text": "Ada"}], "where the text has 'da '"),
        ([{"start": 2, "end": 5}], "not a start, an end and a label"),
        (["O", "B-PER"], "2 tags.*5 words"),
        ([0, 1, 2, 0, 3], "does not say which name"),
        (1, "no list"),
    ],
)
def test_a_bad_entity_label_is_refused_or_left_unscored(label, message):
    with pytest.raises(RequestError, match=f"row 1.*{message}.*Set data.label"):
        ClassifyTokens().check_data({"id2label": dict(enumerate(TAGS))}, labelled([label], text=TEXT))
    with pytest.raises(RequestError, match=f"row 2.*{message}.*on_error=skip"):
        entity_metrics([[], label])
    assert entity_metrics([[], label], skip=True)["rows_scored"] == 1


def test_entity_types_that_the_model_lacks(caplog):
    with pytest.raises(RequestError, match="types PERSON, and the model has PER, LOC"):
        entity_metrics([[[2, 10, "PERSON"]]])
    assert entity_metrics([[[2, 10, "PER"], [11, 15, "ACT"]]])["entity_f1"] == 0.5
    assert "ACT" in caplog.text


@slow
def test_a_conll_file_scores_as_seqeval_does(tmp_path):
    from seqeval.metrics import f1_score

    chance = random.Random(0)
    words = [["".join(chance.choices("abc", k=3)) for _ in range(chance.randint(1, 40))] for _ in range(30)]
    # The file numbers the tags in another order than the model.
    names, ids = TAGS[::-1], [chance.choices(range(5), k=len(row)) for row in words]
    features = {"ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "List"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(
        pa.table({"id": range(30), "tokens": words, "ner_tags": ids}, metadata=metadata), "in.parquet"
    )
    columns, record = predict(tagger(tmp_path / "model"), "in.parquet", "engine=torch", "data.label=ner_tags")
    predicted, spans = [["O"] * len(row) for row in words], []
    for row, (tags, entities) in enumerate(zip(predicted, columns["entities"], strict=True)):
        for each in entities:
            first, count = each["start"] // 4, len(each["text"].split())
            tags[first : first + count] = [f"B-{each['label']}", *[f"I-{each['label']}"] * (count - 1)]
            spans.append(" ".join(words[row])[each["start"] : each["end"]] == each["text"])
    expected = f1_score([[names[n] for n in row] for row in ids], predicted)
    assert all(spans) and 0 < expected < 1
    assert record.metrics.entity_f1 == pytest.approx(expected)


def answer_metrics(labels, prediction, no_answer=False):
    scorer = AnswerScorer(labelled(labels), no_answer, skip_unknown=False)
    scorer.add(labels, pa.table({"prediction": [prediction] * len(labels)}))
    return scorer.metrics()


@pytest.mark.parametrize(
    ("label", "prediction", "exact", "f1"),
    [
        ("The  Eiffel Tower.", "eiffel tower", 1, 1),
        ("in the old town hall", "a town hall, Leeds", 0, 4 / 7),
        ("go go go", "go", 0, 0.5),
        ("theatre", "atre", 0, 0),
        (["Paris, France", "Paris"], "Paris", 1, 1),
        ({"text": ["Lyon", "in Paris"], "answer_start": [0, 9]}, "Paris", 0, 2 / 3),
        ([{"text": "Paris", "answer_start": 3}], "Paris", 1, 1),
        ('{"text": ["Paris"], "answer_start": [3]}', "Paris", 1, 1),
        ("['Lyon', 'Paris']", "Paris", 1, 1),
        ("[sic] Paris", "sic Paris", 1, 1),
        (1867.0, "1867", 1, 1),
        ({"text": [], "answer_start": []}, "", 1, 1),
        ([], "Paris", 0, 0),
        (["the", "Paris"], "", 0, 0),
    ],
)
def test_squad_scores(label, prediction, exact, f1):
    assert answer_metrics([label, None], prediction) == {
        "exact_match": exact,
        "token_f1": pytest.approx(f1),
        "rows_scored": 1,
    }


def test_an_empty_cell_means_no_answer_only_if_the_model_may_say_so(caplog):
    assert answer_metrics(["", "a b"], "", no_answer=True)["exact_match"] == 0.5
    assert answer_metrics(["", []], "b")["rows_scored"] == 1
    assert "set task.no_answer=true" in caplog.text


@pytest.mark.parametrize("label", [True, {"spans": ["a"]}, "{'text': array(['a'], dtype=object)}", "['a' 'b']"])
def test_a_column_that_holds_no_answers_is_refused(label):
    with pytest.raises(RequestError, match=re.escape("Set data.label to a column of right answers")):
        AnswerQuestion().check_data({}, labelled([label], question="a", context="b"))
