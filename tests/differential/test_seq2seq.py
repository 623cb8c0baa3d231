"""Encoder-decoder models through the real Predictor, against transformers' `generate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pipeline import Predictor
from pipeline.devices import vulkan
from pipeline.errors import UnsupportedError
from pipeline.generation.vocabulary import passages
from pipeline.predictor.opening import built_context
from tests.language import ANY_QUALITY
from tests.makers import write
from tests.seq2seq import SOURCES, SUMMARISER, common_tokens, from_transformers, seq2seq_folder, with_settings

COUNT = 14
slow, thorough = pytest.mark.slow, pytest.mark.thorough
ENGINES = ["onnxruntime", "torch", pytest.param("ctranslate2", marks=slow)]
SLOW_ENGINES = ["onnxruntime", *(pytest.param(name, marks=slow) for name in ("torch", "ctranslate2"))]
UNCHECKED = "stages.build.reference=false"


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = seq2seq_folder(tmp_path_factory.mktemp("t5"), "t5", feed_forward_proj="gated-gelu")
    return with_settings(folder, eos_token_id=[1, *common_tokens(folder, 2)], max_new_tokens=COUNT)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = seq2seq_folder(tmp_path_factory.mktemp("bart"), "bart")
    return with_settings(folder, **SUMMARISER, eos_token_id=[2, *common_tokens(folder, 2)])


def edited(folder, **settings):
    return with_settings(shutil.copytree(folder, Path("model").absolute(), dirs_exist_ok=True), **settings)


def opened(folder, *overrides):
    return Predictor.open(["model=files", f"model.path={folder}", "device=cpu", "threads=1", *overrides])


def replies(folder, *overrides):
    """From one mixed batch, which must give what a row gives alone."""
    with opened(folder, *overrides) as predictor:
        together = predictor.predict(SOURCES)["prediction"].to_pylist()
        assert predictor.predict(SOURCES[:1])["prediction"].to_pylist() == together[:1]
    return together


@pytest.mark.parametrize("engine", ENGINES)
def test_greedy_replies_are_those_of_transformers(t5, engine):
    expected = from_transformers(t5, SOURCES)
    assert len(set(map(len, expected))) > 2
    assert replies(t5, f"engine={engine}") == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_a_summariser_has_its_own_beams_lengths_and_forced_tokens(bart, engine):
    expected = from_transformers(bart, SOURCES)
    assert len(set(map(len, expected))) > 2
    assert replies(bart, f"engine={engine}") == expected


@pytest.mark.parametrize("engine", SLOW_ENGINES)
def test_without_its_beams_it_keeps_its_other_rules(bart, engine):
    expected = from_transformers(bart, SOURCES, num_beams=1)
    assert expected != from_transformers(bart, SOURCES)
    assert replies(bart, f"engine={engine}", "task.ignore_settings=[num_beams]") == expected


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"early_stopping": False},
        {"early_stopping": "never"},
        {"length_penalty": -0.5, "early_stopping": False},
        {"length_penalty": 0.0, "num_beams": 2},
        {"renormalize_logits": True, "no_repeat_ngram_size": 1, "min_length": 10},
        {"repetition_penalty": 1.6},
        {"forced_bos_token_id": None, "forced_eos_token_id": None, "min_length": 0},
    ],
    ids=str,
)
def test_each_setting_of_beam_search_is_obeyed(bart, settings):
    without_the_first = from_transformers(edited(bart, **dict(list(settings.items())[1:])), SOURCES)
    expected = from_transformers(folder := edited(bart, **settings), SOURCES)
    assert expected != without_the_first
    assert replies(folder, "engine=torch", UNCHECKED) == expected


@slow
def test_a_stop_string_ends_a_beam(bart):
    stop, tokenizer = from_transformers(bart, SOURCES[:1])[0][2], transformers.AutoTokenizer.from_pretrained(bart)
    expected = from_transformers(bart, SOURCES, stop_strings=[stop], tokenizer=tokenizer)
    assert replies(bart, f"task.stop=['{stop}']") == [text.partition(stop)[0] for text in expected]


@slow
@pytest.mark.parametrize(
    ("kind", "engines", "settings"),
    [
        ("t5", "onnxruntime ctranslate2", {"tie_word_embeddings": False, "num_decoder_layers": 1}),
        ("mbart", "onnxruntime ctranslate2", {"scale_embedding": True}),
        ("umt5", "", {}),
        pytest.param("mt5", "onnxruntime ctranslate2", {}, marks=thorough),
        pytest.param("pegasus", "onnxruntime ctranslate2", {"activation_function": "relu"}, marks=thorough),
        pytest.param("marian", "onnxruntime", {"activation_function": "swish"}, marks=thorough),
        pytest.param("bart", "onnxruntime", {"decoder_attention_heads": 4}, marks=thorough),
        *(pytest.param(kind, "", {}, marks=thorough) for kind in ("longt5", "m2m_100", "blenderbot-small", "mvp")),
        pytest.param("led", "", {"attention_window": 4}, marks=thorough),
        pytest.param(
            "switch_transformers", "", {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}, marks=thorough
        ),
    ],
)
def test_each_family_runs_on_the_engines_that_take_it_and_the_others_refuse(kind, engines, settings):
    folder = with_settings(seq2seq_folder(Path(kind).absolute(), kind, **settings), num_beams=2, max_length=8)
    expected = from_transformers(folder, SOURCES)
    for engine in ("auto", "onnxruntime", "ctranslate2"):
        if engine in ("auto", *engines.split()):
            assert replies(folder, f"engine={engine}") == expected
        else:
            with pytest.raises(UnsupportedError, match="Use engine=torch"):
                opened(folder, f"engine={engine}")


@slow
def test_a_tokenizer_that_is_written_in_python_serves_too():
    folder = with_settings(seq2seq_folder(Path("byt5").absolute(), "t5", transformers.ByT5Tokenizer()), max_length=8)
    assert any(expected := from_transformers(folder, SOURCES))
    assert replies(folder) == expected


@slow
@thorough
def test_marian_reads_and_writes_by_its_own_two_tables():
    import sentencepiece

    pieces = ["<s>", "<pad>", "</s>", "<unk>"]
    for side, texts in (("source", passages()[:8]), ("target", passages()[8:])):
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_prefix=side, vocab_size=90)
        pieces += sentencepiece.SentencePieceProcessor(f"{side}.model").id_to_piece(list(range(90)))
    vocabulary = write("vocab.json", json.dumps({piece: n for n, piece in enumerate(dict.fromkeys(pieces))}))
    tokenizer = transformers.MarianTokenizer("source.model", "target.model", str(vocabulary))
    folder = seq2seq_folder(Path("marian").absolute(), "marian", tokenizer, decoder_start_token_id=1)
    with_settings(folder, num_beams=3, max_length=9, min_length=4, bad_words_ids=[[1]], renormalize_logits=True)
    assert any(expected := from_transformers(folder, SOURCES))
    assert replies(folder) == expected
    # The reference check compares their probabilities.
    assert set(replies(folder, "task.choices=[the rent,sleep]")) <= {"the rent", "sleep"}


@slow
@thorough
def test_onnxruntime_generates_on_vulkan(t5, command):
    data, env = (
        write("in.csv", "\n".join(["text", *SOURCES[:3]])),
        {"VK_DRIVER_FILES": str(vulkan.HOME / "lavapipe.json")},
    )
    given = [
        "model=files",
        f"model.path={t5}",
        "job=predict",
        f"data.path={data}",
        "job.output=out.jsonl",
        "tracking=none",
    ]
    command(*given, "engine=onnxruntime", "device=vulkan", "device.allow_software=true", env=env)
    found = [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]
    assert found == from_transformers(t5, SOURCES[:3])


@pytest.mark.parametrize("engine", SLOW_ENGINES)
@pytest.mark.parametrize("kind", ["t5", pytest.param("bart", marks=slow)])
def test_choices_have_the_probabilities_of_a_forward_pass(kind, engine, request):
    folder, names = request.getfixturevalue(kind), ["ab", "ac", "a", "bc"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)

    @torch.no_grad()
    def log_probability(source, name):
        given = tokenizer(source, text_target=name, return_tensors="pt")
        return -model(**given).loss * given.labels.shape[1]

    expected = torch.tensor([[log_probability(source, name) for name in names] for source in SOURCES]).softmax(dim=1)
    with opened(folder, f"engine={engine}", f"task.choices=[{','.join(names)}]") as predictor:
        found = predictor.predict(SOURCES).to_pydict()
    assert found["prediction"] == [names[best] for best in expected.argmax(dim=1)]
    np.testing.assert_allclose(found["score"], expected.amax(dim=1), atol=1e-4)


@pytest.mark.parametrize("engine", SLOW_ENGINES)
def test_a_schema_holds_after_a_forced_first_token_and_is_refused_with_beams(bart, engine):
    schema = write(
        "schema.json", json.dumps({"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 2})
    )
    folder, given = edited(bart, eos_token_id=2), (f"engine={engine}", f"task.json_schema={schema}")
    with pytest.raises(UnsupportedError, match=r"num_beams=4.*json_schema.*ignore_settings=\[num_beams\]"):
        opened(folder, *given)
    for reply in replies(folder, *given, "task.ignore_settings=[num_beams,no_repeat_ngram_size]"):
        assert {"a", "b"} >= set(json.loads(reply)) > set()


@slow
def test_sampled_replies_are_the_same_on_every_engine(t5):
    first, *others = (
        replies(t5, f"engine={engine}", "task.temperature=1") for engine in ("torch", "onnxruntime", "ctranslate2")
    )
    assert others == [first, first]
    assert first != from_transformers(t5, SOURCES)


@pytest.mark.parametrize("engine", ["onnxruntime", pytest.param("ctranslate2", marks=slow)])
def test_int8_stays_close_to_its_source(bart, engine):
    limits = [f"parity.{key}={value}" for key, value in ANY_QUALITY.items()]
    given = ["model=files", f"model.path={bart}", "device=cpu", f"engine={engine}", "precision=int8", *limits]
    quality = built_context(given, None, "config").build.quality
    assert quality.agreement > 0.85
    assert 1e-6 < abs(quality.perplexity_ratio - 1) < 0.25


@slow
@thorough
@pytest.mark.parametrize("repo", ["google/flan-t5-small", "google-t5/t5-small"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_real_models(repo, precision):
    sources = [f"translate English to German: {text}" for text in ("The house is small.", "Where is the station?")]
    with Predictor.open(["model=hub", f"model.repo={repo}", "device=cpu", f"precision={precision}"]) as predictor:
        found = predictor.predict(sources)["prediction"].to_pylist()
    assert found[0].startswith("Das Haus")
    assert precision == "int8" or found == from_transformers(repo, sources, max_new_tokens=256)
