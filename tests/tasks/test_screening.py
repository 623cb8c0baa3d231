"""What config.json shows to be hopeless is refused before the weights are fetched, and nothing else is."""

import json

import numpy as np
import pytest

from pipeline import RequestError
from pipeline.config.composer import Composer
from pipeline.predictor.context import context_with
from pipeline.tasks.classify_text import ClassifyText
from pipeline.tasks.table import TASKS
from tests.makers import bert_folder, write
from tests.sources.mock_hub import serving

TABLE = "subject,body,kind\nhello,a b c,x\n"
NLI = {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}}
ONE_SCORE = {"id2label": {0: "LABEL_0"}}
HOPELESS = [
    ("BertForMaskedLM", {}, [], "No task answers"),
    ("BertForMaskedLM", {}, ["data.column=body"], "No task answers"),
    ("BertForTokenClassification", {}, [], "holds the text"),
    ("BertForTokenClassification", {}, ["data.column=body", "task.temperature=1"], "task.temperature does not apply"),
    ("BertForTokenClassification", {}, ["data.column=body", "task=generate"], "generate cannot run"),
    ("BertForMaskedLM", {}, ["data.column=body", "task=classify_tokens"], "classify_tokens cannot run"),
    ("BertForQuestionAnswering", {}, [], "question"),
    ("BertForSequenceClassification", {}, [], "holds the text"),
    ("BertForSequenceClassification", {"problem_type": "regression"}, ["data.column=body", "data.label=kind"], "label"),
    ("BertForSequenceClassification", ONE_SCORE, ["task=rerank", "data.column=body"], "column"),
    ("BertForSequenceClassification", NLI, ["task.labels=[yes,no]"], "holds the text"),
    ("BertForSequenceClassification", NLI, ["data.column=body", "data.label=kind"], "has the label 'x'"),
    ("BertForSequenceClassification", NLI, ["data.column=body", "data.group=kind"], "data.group"),
    ("BertForTokenClassification", {}, ["data.column=body", "data.label=kind"], "1 tags"),
    ("LlamaForCausalLM", {}, ["data.column=body", "task.choices=[a,b]", "data.label=kind"], "has the label 'x'"),
    ("BertModel", {"vocab_size": 9}, ["data.column=body", "data.label=kind"], "data.label"),
    ("LlamaForCausalLM", {}, ["task.template={subject}: {bdy}"], "bdy"),
    ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, [], "holds the prompt"),
    ("WhisperForConditionalGeneration", {}, [], "holds the audio"),
    ("ResNetForImageClassification", {}, [], "holds the image"),
    ("DetrForObjectDetection", {}, [], "holds the image"),
]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        yield server


def load(*overrides):
    with Composer([*overrides, "device=cpu"]) as composer:
        return context_with("model", composer.config())


def files_of(architecture, settings):
    """A model whose weights cannot be loaded."""
    config = {"architectures": [architecture], "model_type": architecture.split("For")[0].lower(), **settings}
    return {"config.json": json.dumps(config).encode(), "tokenizer.json": b"{}", "model.safetensors": b"no weights"}


@pytest.mark.parametrize(("architecture", "settings", "overrides", "cause"), HOPELESS)
@pytest.mark.slow
def test_only_the_config_is_fetched(hub, architecture, settings, overrides, cause):
    hub.repos["me/model"] = files_of(architecture, settings)
    with pytest.raises(RequestError, match=cause) as refusal:
        load("model=hub", "model.repo=me/model", "job=predict", f"data.path={write('in.csv', TABLE)}", *overrides)
    assert hub.asked == {"config.json"}
    assert all(part in str(refusal.value) for part in (architecture, "The columns: subject, body, kind.", *TASKS))


def test_a_gguf_file_is_not_fetched_for_an_unknown_column(hub):
    hub.repos["me/model"] = {"model.gguf": b"GGUF"}
    with pytest.raises(RequestError, match="bdy"):
        load("model=hub", "model.repo=me/model", f"data.path={write('in.csv', TABLE)}", "task.template={bdy}")
    assert not hub.asked


def test_a_folder_is_not_loaded():
    for name, content in files_of("BertForMaskedLM", {}).items():
        write(f"model/{name}", content)
    with pytest.raises(RequestError, match=r"(?s)No task answers.*BertForMaskedLM"):
        load("model=files", "model.path=model", f"data.path={write('in.csv', TABLE)}")


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return bert_folder(tmp_path_factory.mktemp("masked"), "BertForMaskedLM", type_vocab_size=1)


def task_for(folder, *overrides):
    return load("model=files", f"model.path={folder}", *overrides).task.name


def test_what_ran_without_a_task_still_runs(masked):
    texts = f"data.path={write('in.txt', 'a b')}"
    write("ids.jsonl", '{"input_ids": [2, 7, 3], "attention_mask": [1, 1, 1]}')
    write("own.csv", 'a,b\n"[2, 7, 3]","[1, 1, 1]"\n')
    np.savez("ids.npz", input_ids=[[2, 7, 3]], attention_mask=[[1, 1, 1]])
    assert task_for(masked) == "tensors"
    assert task_for(masked, "task.outputs=logits") == "tensors"
    assert task_for(masked, "data.path=ids.jsonl") == task_for(masked, "data.path=ids.npz") == "tensors"
    assert task_for(masked, "data.path=own.csv", "data.inputs.input_ids=a", "data.inputs.attention_mask=b") == "tensors"
    assert task_for(masked, texts, "task=embed") == "embed"


def test_a_benchmark_may_name_a_label_that_it_does_not_score(bert):
    table = write("in.csv", "body,kind\na b,x\n")
    assert task_for(bert, f"data.path={table}", "data.label=kind") == "embed"


def test_unknown_labels_may_be_skipped(sentiment):
    labelled = (f"data.path={write('in.csv', TABLE)}", "data.column=body", "data.label=kind")
    assert task_for(sentiment, *labelled, "job=predict", "job.on_error=skip") == "classify_text"


@pytest.mark.parametrize("head", ["BertForTokenClassification", "BertForQuestionAnswering"])
def test_tensors_for_a_model_that_now_has_a_task(head):
    write("ids.jsonl", '{"input_ids": [2, 7, 3], "attention_mask": [1, 1, 1]}')
    assert task_for(bert_folder("model", head, type_vocab_size=1), "data.path=ids.jsonl") == "tensors"


@pytest.mark.parametrize("data", ["pixels.npy", "pixels.jsonl"])
def test_pixels_in_a_column_of_any_name(data):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained("model")
    np.save("pixels.npy", pixels := np.zeros((1, 3, 8, 8), np.float32))
    write("pixels.jsonl", json.dumps({"photo": pixels[0].tolist()}))
    assert task_for("model", f"data.path={data}") == "tensors"


def test_other_files_may_overrule_the_config(masked, bert, hub):
    texts = f"data.path={write('in.txt', 'a b')}"
    assert task_for(masked, texts, f"model.assets={bert}") == "embed"
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    hub.repos["me/model"] = {file.name: file.read_bytes() for file in masked.iterdir()} | {
        "modules.json": json.dumps(
            [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules]
        ).encode(),
        "1_Pooling/config.json": b'{"word_embedding_dimension": 32, "pooling_mode_mean_tokens": true}',
    }
    assert load("model=hub", "model.repo=me/model", texts).task.name == "embed"


def test_an_export_is_not_judged_by_its_config(hub, net):
    hub.repos["me/model"] = {"model.onnx": net.read_bytes(), "config.json": b'{"architectures": ["BertForMaskedLM"]}'}
    table = write("in.csv", "a,b,c,d\n1,2,3,4\n")
    assert load("model=hub", "model.repo=me/model", f"data.path={table}").task.name == "tensors"


class AnyColumns(ClassifyText):
    def prepare(self, model, data):
        super().prepare(model, None)


class Picky(AnyColumns):
    def check_data(self, config, data):
        raise RequestError(f"Not a {config['model_type']}.")


def test_a_users_task_is_held_only_to_its_own_check(sentiment):
    own = ("task=classify_text", f"data.path={write('in.csv', TABLE)}")
    assert task_for(sentiment, *own, f"task._target_={__name__}.AnyColumns") == "classify_text"
    with pytest.raises(RequestError, match="Not a bert"):
        task_for(sentiment, *own, f"task._target_={__name__}.Picky")
