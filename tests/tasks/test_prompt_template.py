"""task.template, and the scores of free replies against data.label."""

import copy
import pickle

import pyarrow as pa
import pytest

from pipeline import RequestError
from pipeline.config.schema import DataConfig
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.tasks.generate import Generate
from pipeline.tasks.prompt_template import PromptTemplate
from pipeline.tasks.reply_scores import ReplyScorer
from tests.labellers import rows_file
from tests.language import from_transformers
from tests.makers import predict

TORCH = ("engine=torch", "task.max_new_tokens=8", "threads=1")


def test_columns_fill_the_template_and_a_cells_braces_stay_text(llama):
    data = rows_file([{"Subject": "{body}", "body": "a {0} }{"}, {"Subject": 7, "body": ""}, {"Subject": "x"}])
    columns, _ = predict(llama, data, *TORCH, "task.template={subject}: {body}, or?", "job.on_error=skip")
    assert columns["prediction"] == [*from_transformers(llama, ["{body}: a {0} }{, or?", "7: , or?"], 8), None]
    assert columns["error"][2] == "column 'body' has no value"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ('{{"k": "{a}"}}{a}', '{"k": "\\n"}\\n'),
        ("{a.b} {0} {x: y!r}", "dotted zero odd"),
        (r"{0}\n\tC:\\new\d", "zero\n\tC:\\new\\d"),
    ],
)
def test_a_name_is_a_whole_column_and_only_the_template_has_escapes(template, expected):
    rows = Rows(pa.table({"a": ["\\n"], "a.b": ["dotted"], "0": ["zero"], "x: y!r": ["odd"]}))
    assert PromptTemplate.parse(template).fill(rows, 100) == [expected]


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        ("{subjet}", {}, "no column 'subjet'. Did you mean 'subject'"),
        ("{subject.__class__}", {}, "no column 'subject.__class__'"),
        ("{subject[0]}", {}, r"no column 'subject\[0\]'"),
        ('{subject} as {"a": 1}', {}, "{{ or }} for a brace"),
        ("{subject} {", {}, "stray '{' at character 11"),
        ("{} {subject}", {}, "stray '{}'"),
        ("subject", {}, "names no column"),
        ("{subject}", {"column": "body"}, r"Remove data\.column"),
        ("{subject}", {"label": "tags"}, "one text for each row"),
    ],
)
def test_a_bad_template_or_label_is_refused_with_no_model(template, settings, message):
    data = Dataset(DataConfig(path=str(rows_file([{"subject": "a", "body": "b", "tags": ["c"]}])), **settings))
    with pytest.raises(RequestError, match=message):
        Generate(template=template).check_data({}, data)


def scored(labels, replies, window, is_json=False):
    scorer = copy.deepcopy(pickle.loads(pickle.dumps(ReplyScorer(is_json))))
    for start in range(0, len(labels), window):
        results = pa.table({"prediction": pa.array(replies[start : start + window], pa.string())})
        scorer.add(labels[start : start + window], results)
    return scorer.metrics()


@pytest.mark.slow
def test_scores_are_the_libraries_own_in_any_windows(caplog):
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    labels = ["The cat sat on the mat.", "Paris", "Où est la gare?", "42", "東京", "Nothing came"]
    replies = ["the cat is on a mat", "Paris", "Où est le train?", "42", "東京都", ""]
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(labels, replies, strict=True)]
    chrf = sacrebleu.corpus_chrf(replies, [labels]).score
    expected = {"exact_match": 2 / 6, "rouge_l": sum(rouge) / 6, "chrf": chrf, "rows_scored": 6}
    labels[3], replies[1] = 42.0, " Paris\n"
    for window in (1, 4, 9):
        assert scored([None, *labels, "failed", " "], ["a", *replies, None, "b"], window) == pytest.approx(expected)
    assert "Labels with none of a to z or 0 to 9: 1." in caplog.text
    assert scored([None], ["a"], 1) == {}


@pytest.mark.slow
def test_json_matches_whatever_its_spacing_and_order():
    labels = ['{"b":[1.0],"a":"é"}', {"a": "é", "b": [1]}, {"a": "é", "b": [True]}, {"a": "é"}]
    assert scored(labels, [*['{"a": "\\u00e9", "b": [1]}'] * 3, '{"a": "'], 4, is_json=True)["exact_match"] == 0.5


@pytest.mark.slow
def test_a_job_scores_its_replies(llama):
    right = from_transformers(llama, ["Hi"], 8)[0]
    data = rows_file([{"prompt": "Hi", "reply": text} for text in (right, "no")])
    metrics = predict(llama, data, *TORCH, "data.label=reply")[1].metrics
    assert (metrics.exact_match, metrics.rows_scored) == (0.5, 2)
    assert 50 < metrics.chrf < 100


@pytest.mark.slow
def test_a_key_that_only_another_rows_label_has_is_no_mismatch():
    labels, scorer = pa.array([{"team": "bug"}, {"team": "bug", "urgent": True}]), ReplyScorer(True, has_structs=True)
    scorer.add(labels.to_pylist(), pa.table({"prediction": ['{"team": "bug"}', '{"team": "bug"}']}))
    assert scorer.metrics()["exact_match"] == 0.5
