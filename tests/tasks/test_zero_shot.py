"""The options, scores and gate of classify_zero_shot. tests/differential holds its answers to the pipeline's."""

from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn.metrics import accuracy_score, f1_score

import pipeline
from pipeline import Predictor, RequestError
from pipeline.config.schema import ParityConfig
from pipeline.engines.torch.session import TorchSession
from pipeline.tasks.classify_zero_shot import ClassifyZeroShot
from tests.jobs.ray.test_parts import in_parts
from tests.makers import BRIEF, bert_folder, predict, write
from tests.pair_models import NLI, encoder_decoder

slow = pytest.mark.slow
TORCH = ("engine=torch", "stages.build.reference=false")
LABELS = "task.labels=[cat,no,1.10]"
ROWS = "text,kind\n" + "".join(f"{'ab ' * n}{n * 91},{['cat', 'NO', '1.10'][n % 3]}\n" for n in range(9))


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    names = {"id2label": NLI, "label2id": {name: index for index, name in NLI.items()}}
    return bert_folder(tmp_path_factory.mktemp("nli"), "BertForSequenceClassification", **names)


def test_labels_pick_the_task_and_are_scored_by_name(nli):
    write("in.csv", ROWS)
    with in_parts(2, stop_after=2), pytest.raises(InterruptedError):
        predict(nli, "in.csv", *TORCH, LABELS, "data.label=kind")
    columns, record = predict(nli, "in.csv", *TORCH, LABELS, "data.label=kind")
    assert (record.task.name, list(columns)[2:]) == ("classify_zero_shot", ["prediction", "score"])
    truth, found = [kind.lower() for kind in columns["kind"]], columns["prediction"]
    assert (record.metrics.accuracy, record.metrics.rows_resumed > 0) == (accuracy_score(truth, found), True)
    assert record.metrics.macro_f1 == pytest.approx(f1_score(truth, found, average="macro"))
    columns, record = predict(nli, "in.csv", *TORCH)
    assert (record.task.name, set(columns["prediction"]) <= set(NLI.values())) == ("classify_text", True)


def test_a_number_is_no_index_into_the_users_labels(nli):
    write("in.csv", "text,kind\na,1\nb,0\n")
    with pytest.raises(RequestError, match=r"label '1', which is none of those given \(yes, no\)"):
        predict(nli, "in.csv", *TORCH, "task.labels=[yes,no]", "data.label=kind")


def test_a_lone_label_is_weighed_against_its_contradiction(nli):
    write("in.csv", ROWS)
    columns, _ = predict(nli, "in.csv", *TORCH, "task.labels=cat")
    expected = transformers.pipeline("zero-shot-classification", str(nli), device="cpu")(columns["text"], ["cat"])
    np.testing.assert_allclose(columns["score"], [row["scores"][0] for row in expected], atol=1e-5)


def test_many_labels_run_in_batches_of_bounded_size(nli, monkeypatch):
    sizes, run = [], TorchSession.run
    labels = [f"label {n}" for n in range(300)]
    with Predictor.open(["model=files", f"model.path={nli}", *TORCH, f"task.labels=[{','.join(labels)}]"]) as predictor:
        monkeypatch.setattr(TorchSession, "run", lambda s, f: sizes.append(f["input_ids"].size) or run(s, f))
        assert predictor.predict(["a b " * 100])["prediction"][0].as_py() in labels
    assert max(sizes) <= 4096 < sum(sizes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": None}, "needs a list of labels"),
        ({"labels": [["a"]]}, "needs a list of labels"),
        ({"labels": ["a", "A"]}, "'a' more than once"),
        ({"labels": "a,,b"}, "an empty label"),
        *[({"template": text}, "needs one {}") for text in ("none", "{label}", "{} {}", "{", "{0.real}", "{:9}")],
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(RequestError, match=message):
        ClassifyZeroShot(**{"labels": ["a", "b"]} | options)


def test_a_model_with_no_entailment_class_and_a_hypothesis_with_no_room_are_refused(nli, sentiment):
    write("in.csv", ROWS)
    with pytest.raises(RequestError, match=r"one class named entailment.*0=NEGATIVE"):
        predict(sentiment, "in.csv", *TORCH, LABELS, "task=classify_zero_shot")
    with pytest.raises(RequestError, match="no room for the text"):
        predict(nli, "in.csv", *TORCH, LABELS, "task.max_length=12")


def test_the_gate_holds_each_independent_label_to_its_side_of_one_half():
    source, build = ([{"logits": np.array([[3, second]] * 4, "f")}] for second in (0.1, -0.1))
    found = [ClassifyZeroShot(["a", "b"], multi_label=each).compare(source, build, "data") for each in (False, True)]
    assert found[0].shortfall(ParityConfig(), is_reduced=True) is None
    assert "agreement on labels is 0.500" in found[1].shortfall(ParityConfig(), is_reduced=True)


@slow
@pytest.mark.parametrize("data", [[], ["data.path=in.csv"]])
def test_a_benchmark_times_every_label(nli, data):
    write("in.csv", ROWS)
    record = pipeline.run(["model=files", f"model.path={nli}", *TORCH, LABELS, *BRIEF, "tracking=none", *data])
    assert (record.status, record.data.labels, record.metrics.throughput_per_s > 0) == ("finished", 3, True)


@slow
def test_tensors_for_barts_decoder_still_go_to_the_tensors_task():
    np.savez("in.npz", input_ids=[[0, 9, 2]], decoder_input_ids=[[2, 0, 9]], attention_mask=[[1, 1, 1]])
    columns, record = predict(encoder_decoder("bart"), "in.npz", *TORCH)
    assert (record.task.name, len(columns["logits"][0])) == ("tensors", 3)


@slow
@pytest.mark.thorough
def test_bart_large_labels_as_the_pipeline():
    repo, data = "facebook/bart-large-mnli", Path(__file__).parents[2] / "docs/examples/tickets.csv"
    columns, _ = predict("hub", data, f"model.repo={repo}", "data.column=body", "task.labels=[billing,bug,other]")
    library = transformers.pipeline("zero-shot-classification", repo, device="cpu")
    expected = library(columns["body"], ["billing", "bug", "other"])
    assert columns["prediction"] == [row["labels"][0] for row in expected]
    np.testing.assert_allclose(columns["score"], [row["scores"][0] for row in expected], atol=1e-3)
