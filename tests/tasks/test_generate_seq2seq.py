"""The task generate on encoder-decoder models: limits, refusals, and what `task=auto` makes of them."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from pipeline import GraphBuilder, RequestError
from pipeline.config.check import checked
from pipeline.engines.decoder import Request
from pipeline.engines.smoothing import smooth
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.jobs.ray.packing import PackedModel
from pipeline.models.reader import read_model
from pipeline.models.seq2seq import names_seq2seq
from pipeline.models.transformers_folder import load_transformers
from pipeline.predictor.context import context_with
from pipeline.runs.launch import Launch
from tests.makers import predict, write
from tests.seq2seq import POSITIONS, SOURCES, SUMMARISER, from_transformers, seq2seq_folder, with_settings

LONG = "a long text " * 8
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return with_settings(seq2seq_folder(tmp_path_factory.mktemp("bart"), "bart"), **SUMMARISER)


def texts(*rows):
    return write("in.jsonl", "".join(json.dumps({"text": row}) + "\n" for row in rows))


def task_of(folder, *overrides):
    with Launch(["model=files", f"model.path={folder}", "tracking=none", *overrides]) as launch:
        return context_with("model", checked(launch.compose())).task.name


def test_a_source_past_the_positions_is_an_error_unless_a_cut_is_asked_for(bart):
    data = texts("x" * (POSITIONS - 2), LONG)
    with pytest.raises(PipelineError, match=rf"98 tokens.*at most {POSITIONS}; task.max_length={POSITIONS} cuts"):
        predict(bart, data)
    columns, record = predict(bart, data, f"task.max_length={POSITIONS}")
    assert columns["prediction"] == from_transformers(bart, ["x" * (POSITIONS - 2), LONG], cut_to=POSITIONS)
    assert (record.metrics["rows_truncated"], record.engine["name"]) == (1, "onnxruntime")
    assert record.build["reference"]["checked"]


@slow
def test_a_reply_ends_at_the_last_position_and_a_forced_end_counts_as_unfinished(bart):
    folder = with_settings(shutil.copytree(bart, Path("model").absolute()), min_length=200)
    columns, record = predict(folder, texts("Hi"), "task.max_new_tokens=100", "task.details=true")
    assert (columns["output_tokens"], columns["finish_reason"]) == ([POSITIONS], ["context"])
    assert record.metrics["rows_unfinished"] == 1


@slow
def test_t5_takes_a_source_past_its_n_positions():
    folder = with_settings(seq2seq_folder(Path("t5").absolute(), "t5", n_positions=16), max_length=8)
    assert predict(folder, texts(LONG))[0]["prediction"] == from_transformers(folder, [LONG])


@slow
@pytest.mark.parametrize(
    ("settings", "overrides", "named"),
    [
        ({"num_beam_groups": 2, "diversity_penalty": 1.0}, [], "num_beam_groups=2"),
        ({"encoder_no_repeat_ngram_size": 3}, [], "encoder_no_repeat_ngram_size=3"),
        ({}, ["task.temperature=1"], "num_beams=4.*task.temperature"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(bart, settings, overrides, named):
    folder = with_settings(shutil.copytree(bart, Path("model").absolute()), **settings)
    with pytest.raises(UnsupportedError, match=f"{named}.*task.ignore_settings"):
        predict(folder, texts("Hi"), "engine=torch", *overrides)


def test_auto_generates_from_text_and_keeps_one_forward_pass_otherwise(bart):
    tensors = write("ids.jsonl", json.dumps({"input_ids": [0, 2], "attention_mask": [1, 1], "decoder_input_ids": [2]}))
    assert task_of(bart, f"data.path={texts('Hi')}") == task_of(bart, "task.max_new_tokens=4") == "generate"
    assert task_of(bart) == task_of(bart, f"data.path={tensors}") == "tensors"


@pytest.mark.parametrize(
    ("architecture", "config", "expected"),
    [
        ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, True),
        ("MarianMTModel", {"decoder_layers": 6}, True),
        ("T5EncoderModel", {"is_encoder_decoder": True}, False),
        ("BartForSequenceClassification", {"is_encoder_decoder": True}, False),
        ("WhisperForConditionalGeneration", {"is_encoder_decoder": True, "num_mel_bins": 80}, False),
        ("VisionEncoderDecoderModel", {"is_encoder_decoder": True}, False),
        ("LlavaForConditionalGeneration", {}, False),
    ],
)
def test_the_config_shows_which_models_read_a_text_and_write_one(architecture, config, expected):
    assert names_seq2seq({"architectures": [architecture], **config}) is expected


@pytest.mark.parametrize("engine", ["onnxruntime", *(pytest.param(n, marks=slow) for n in ("torch", "ctranslate2"))])
def test_a_build_travels_whole_and_drops_finished_rows(bart, engine, tmp_path, empty_cache):
    built = (
        GraphBuilder(engine)
        .use_cpu()
        .for_generation()
        .build(read_model(folder := shutil.copytree(bart, tmp_path / "model")))
    )
    packed = pickle.loads(pickle.dumps(PackedModel.of(built, built, bytes)))
    for gone in (folder, empty_cache):
        shutil.rmtree(gone)
    with packed.open(bytes).open() as graph:
        assert ["".join(graph.generate(SOURCES[1]))] == from_transformers(bart, SOURCES[1:2])
        with pytest.raises(RequestError, match="98 tokens"):
            graph.generate(LONG)
        steps = graph.steps(request := Request([[0, 9, 2]] * 3, 4, lambda row, _: 10 + row))
        assert next(steps) == {0: 10, 1: 11, 2: 12}
        request.finished.add(0)
        assert list(steps) == [{1: 11, 2: 12}] * 3


@slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [*(("t5", {"feed_forward_proj": name}) for name in ("relu", "gated-gelu", "gelu")), ("bart", {}), ("mbart", {})],
)
def test_smoothing_changes_the_weights_and_not_the_logits(kind, settings):
    model = read_model(seq2seq_folder(Path(kind).absolute(), kind, **settings))
    module, ids = load_transformers(model).module, torch.arange(3, 23).view(2, 10)
    with torch.no_grad():
        logits, head = module(ids, decoder_input_ids=ids).logits, module.lm_head.weight.clone()
        smooth(module, model)
        torch.testing.assert_close(module(ids, decoder_input_ids=ids).logits, logits, atol=1e-3, rtol=0)
    assert not torch.allclose(module.lm_head.weight, head)
