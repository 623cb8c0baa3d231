"""Rerankers and zero-shot classifiers through the real Predictor, against CrossEncoder and transformers' pipeline."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from pipeline.errors import UnsupportedError
from tests.differential.text_models import (
    CHAT,
    LIMIT,
    TEXTS,
    assert_classifies_as_transformers,
    classifier,
    edit,
    opened,
    together_and_alone,
    word_pieces,
)
from tests.pair_models import NLI, encoder_decoder

slow = pytest.mark.slow
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
LABELS = ["cat", "the long one", "x"]
ZERO_SHOT = [f"task.labels=[{','.join(LABELS)}]", "task.template=It is {}.", "task.top_k=3"]
IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"


def assert_scores_as_cross_encoder(folder, *overrides, limit=None):
    library = CrossEncoder(str(folder), device="cpu", local_files_only=True, max_length=limit)
    expected = library.predict(PAIRS, batch_size=1)
    assert np.ptp(expected) > 1e-3, "the model must tell the rows apart"
    for columns in together_and_alone(folder, PAIRS, "data.column=[a,b]", *overrides):
        assert list(columns) == ["a", "b", "score"]
        np.testing.assert_allclose(columns["score"], expected, atol=2e-5)


def assert_labels_as_the_pipeline(folder, *overrides, multi_label=False, limit=LIMIT):
    library = transformers.pipeline("zero-shot-classification", str(folder), device="cpu")
    library.tokenizer.model_max_length = limit
    texts = [*TEXTS, " ", "it ends </s> twice"]
    options = {"candidate_labels": LABELS, "hypothesis_template": "It is {}.", "multi_label": multi_label}
    expected = [library([text], **options)[0] for text in texts]
    assert np.ptp([row["scores"] for row in expected], axis=0).max() > 1e-3, "the model must tell the rows apart"
    for columns in together_and_alone(folder, texts, *ZERO_SHOT, f"task.multi_label={multi_label}", *overrides):
        assert columns["top_predictions"] == [row["labels"] for row in expected]
        assert columns["prediction"] == [row["labels"][0] for row in expected]
        np.testing.assert_allclose(columns["top_scores"], [row["scores"] for row in expected], atol=2e-5)


def saved_cross_encoder(**options):
    CrossEncoder(str(classifier("bert", num_labels=1)), device="cpu", **options).save("saved", create_model_card=False)
    return classifier("bert", num_labels=1).with_name("saved")


@slow
@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "deberta-v2", "modernbert", "qwen3"])
def test_a_reranker(kind):
    assert_scores_as_cross_encoder(classifier(kind, num_labels=1), limit=LIMIT - 2 * (kind == "xlm-roberta"))


@pytest.mark.parametrize(
    "stated",
    [
        pytest.param({"sbert_ce_default_activation_function": IDENTITY}, marks=slow),
        {"sbert_ce_default_activation_function": IDENTITY, "sentence_transformers": {"activation_fn": TANH}},
    ],
)
def test_the_activation_in_config_json(stated):
    edit((folder := classifier("bert", num_labels=1)) / "config.json", **stated)
    assert_scores_as_cross_encoder(folder)


@slow
def test_the_files_that_sentence_transformers_saves():
    prompts = {"prompts": {"ask": "Q: "}, "default_prompt_name": "ask"}
    folder = saved_cross_encoder(activation_fn=torch.nn.Tanh(), max_length=20, **prompts)
    edit(folder / "config.json", sbert_ce_default_activation_function=IDENTITY)
    assert_scores_as_cross_encoder(folder)
    # They count for nothing without this one.
    (folder / "modules.json").unlink()
    assert_scores_as_cross_encoder(folder)


@slow
@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config_sentence_transformers.json", {"activation_fn": "own.Sigmoid"}, "activation_fn='own.Sigmoid'"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"truncation": "only_first"}}}, "truncation"),
        ("sentence_bert_config.json", {"transformer_task": "text-generation"}, "transformer_task"),
        ("modules.json", {"path": "1_Dense", "type": "sentence_transformers.models.Dense"}, "models.Dense"),
    ],
)
def test_what_rerank_cannot_follow_is_refused_by_name(file, change, named):
    file = saved_cross_encoder() / file
    stated = json.loads(file.read_text())
    file.write_text(json.dumps([*stated, change] if isinstance(stated, list) else stated | change))
    with pytest.raises(UnsupportedError, match=named), opened(file.parent, "task=rerank") as predictor:
        predictor.predict(PAIRS)


@slow
def test_a_chat_template_that_the_library_would_use_is_refused():
    folder = classifier("bert", word_pieces(chat_template=CHAT), num_labels=1)
    assert "message" in CrossEncoder(str(folder), device="cpu")[0].modality_config
    with pytest.raises(UnsupportedError, match="chat_template"), opened(folder, "task=rerank") as predictor:
        predictor.predict(PAIRS)


def test_zero_shot_on_bart():
    assert_labels_as_the_pipeline(encoder_decoder("bart"))


@slow
@pytest.mark.parametrize("kind", ["mbart", "t5"])
def test_zero_shot_on_other_encoder_decoders(kind):
    assert_labels_as_the_pipeline(encoder_decoder(kind))


@slow
@pytest.mark.parametrize("kind", ["bert", "deberta-v2", "xlnet", "fnet"])
def test_zero_shot_with_each_label_on_its_own(kind):
    order = {"bert": (2, 1, 0), "deberta-v2": (0, 2, 1)}.get(kind, (0, 1, 2))
    names = {index: NLI[n].upper() for index, n in enumerate(order)}
    folder = classifier(kind, id2label=names, label2id={name: index for index, name in names.items()})
    assert_labels_as_the_pipeline(folder, multi_label=True)


@slow
def test_zero_shot_cuts_only_the_text_and_on_the_tokenizers_side():
    tokenizer = word_pieces(truncation_side="left")
    folder = classifier("bert", tokenizer, id2label=NLI, label2id={name: n for n, name in NLI.items()})
    assert_labels_as_the_pipeline(folder, "task.max_length=20", limit=20)


@slow
def test_bart_on_onnxruntime_with_labels_and_without():
    folder = encoder_decoder("bart")
    assert_labels_as_the_pipeline(folder, "engine=onnxruntime")
    assert_classifies_as_transformers(folder, "engine=onnxruntime")
