"""Entities and answers of each architecture, alone and in mixed batches, against transformers."""

import re
import warnings

import numpy as np
import pytest
import torch
import transformers

from pipeline import Predictor
from tests.differential.text_models import LIMIT, opened, saved, together_and_alone
from tests.span_models import TAGS

slow = pytest.mark.slow
KINDS = ("bert", "distilbert", "roberta", "xlm-roberta", "deberta-v2", "albert", "modernbert", "convbert", "fnet")
QUICK = ("roberta",)
TEXTS = ["a cat sat", "Bo, of the Hague", "  led by the\tspaces ", "x 🙂 Zoë, Köln", "漢字 [SEP] it's\nhere", "É", ""]
LONG = " ".join(f"the w{n} Zoë🙂" if n % 5 == 0 else f"n{n}," for n in range(40))
PAIRS = [("who?", "a cat sat"), ("is it?", "  Zoë 🙂 of  Köln "), ("a", LONG), ("the end", LONG[40:]), ("b", "x")]
#: It fits every architecture, and leaves an odd number of tokens for some.
LENGTH = LIMIT - 3


def each(*others):
    return [kind if kind in QUICK else pytest.param(kind, marks=slow) for kind in (*KINDS, *others)]


def tagger(kind):
    return saved(kind, "ForTokenClassification", id2label=dict(enumerate(TAGS)))


def library_entities(pipeline, text):
    """The pipeline's entities, less the spaces at their edges and any that repeat a character."""
    with warnings.catch_warnings(action="ignore"):
        groups = pipeline(text) if text else []
    found = []
    for group in groups:
        if words := re.compile(r"\S(.*\S)?", re.DOTALL).search(text, group["start"], group["end"]):
            place = {"text": words[0], "start": words.start(), "end": words.end()}
            found.append({"label": group["entity_group"], **place, "score": float(group["score"])})
    found = pipeline.aggregate_overlapping_entities(found)
    return [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in found]


def assert_tags_as_transformers(folder, *overrides):
    pipeline = transformers.pipeline("token-classification", str(folder), device="cpu", aggregation_strategy="first")
    expected = [library_entities(pipeline, text) for text in TEXTS]
    assert sum(map(len, expected)) > 1
    together, alone = together_and_alone(folder, [*TEXTS, LONG], *overrides)
    assert together["entities"][:-1] == expected
    assert alone["entities"][:-1] == expected
    assert together["entities"][-1] == [pytest.approx(each, abs=1e-4) for each in alone["entities"][-1]]


@pytest.mark.parametrize("kind", each("gpt2", "llama", "xlnet"))
def test_entities(kind):
    assert_tags_as_transformers(tagger(kind))


def best_span(model, tokenizer, question, context, no_answer=False, length=LENGTH, overlap=6, longest=5):
    """Every span of every window that the tokenizer makes, by the sum of its logits."""
    side = int(tokenizer.padding_side == "right")
    tokenizer.truncation_side = "right"
    options = {"max_length": length, "stride": overlap, "truncation": ["only_first", "only_second"][side]}
    pair = (question, context) if side else (context, question)
    windows = tokenizer(*pair, return_overflowing_tokens=True, return_offsets_mapping=True, **options)
    spans, nulls = [], []
    for n, offsets in enumerate(windows["offset_mapping"]):
        with torch.no_grad():
            made = model(**{name: torch.tensor([windows[name][n]]) for name in tokenizer.model_input_names})
        starts, ends = made.start_logits[0].tolist(), made.end_logits[0].tolist()
        own = [at for at, owner in enumerate(windows.sequence_ids(n)) if owner == side]
        null = windows["input_ids"][n].index(tokenizer.cls_token_id) if tokenizer.cls_token else 0
        nulls.append(starts[null] + ends[null])
        texts = {
            (a, b): context[offsets[a][0] : offsets[b][1]].strip() for a in own for b in own if 0 <= b - a < longest
        }
        spans += [(starts[a] + ends[b], text) for (a, b), text in texts.items() if text]
    return "" if no_answer and min(nulls) > max(spans)[0] else max(spans)[1]


def assert_answers_as_transformers(folder, *overrides, no_answer=False):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [best_span(model, tokenizer, *pair, no_answer) for pair in PAIRS]
    options = (f"task.max_length={LENGTH}", "task.overlap=6", "task.max_answer_tokens=5", f"task.no_answer={no_answer}")
    together, alone = together_and_alone(folder, PAIRS, *options, *overrides)
    np.testing.assert_allclose(together["score"], alone["score"], atol=1e-5)
    for columns in (together, alone):
        assert columns["prediction"] == expected
        for (_, context), text, start, end in zip(PAIRS, expected, columns["start"], columns["end"], strict=True):
            assert context[start:end] == text if text else (start, end) == (None, None)
    return expected


@pytest.mark.parametrize("kind", each("xlnet", "gpt2"))
def test_answers(kind):
    assert_answers_as_transformers(saved(kind, "ForQuestionAnswering"))


def test_no_answer():
    expected = assert_answers_as_transformers(saved("electra", "ForQuestionAnswering"), no_answer=True)
    assert "" in expected and any(expected)


@slow
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", pytest.param("xla", marks=pytest.mark.thorough)])
def test_on_other_engines(engine):
    # XLA keeps the thread count of the first test in its process, and the others take the default.
    given = f"engine={engine}", "threads=auto"
    assert_tags_as_transformers(tagger("bert"), *given)
    assert_answers_as_transformers(saved("distilbert", "ForQuestionAnswering", folder="other"), *given)


@slow
@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta"])
def test_split_words_ends_a_word_at_punctuation_and_line_breaks(kind):
    folder = saved(kind, "ForTokenClassification", id2label={0: "B-PER", 1: "B-LOC"})
    for option, words in ((False, ["Bo,Al\nCy", "Di."]), (True, ["Bo", ",", "Al", "Cy", "Di", "."])):
        with opened(folder, f"task.split_words={option}") as predictor:
            (found,) = predictor.predict(["Bo,Al\nCy Di."])["entities"].to_pylist()
        assert [each["text"] for each in found] == words


@slow
@pytest.mark.thorough
def test_a_real_tagger():
    repo = "dslim/bert-base-NER"
    pipeline = transformers.pipeline("token-classification", repo, device="cpu", aggregation_strategy="first")
    texts = ["  🙂 José Martí left São Paulo for the United Nations.", "Angela Merkel's CDU", "nothing here"]
    with Predictor.open(["model=hub", f"model.repo={repo}", "device=cpu", "engine=torch"]) as predictor:
        *found, long = predictor.predict([*texts, "It rained all day in Lisbon. " * 150])["entities"].to_pylist()
    assert found == [library_entities(pipeline, text) for text in texts]
    assert [each["start"] for each in long] == list(range(21, 29 * 150, 29))


@slow
@pytest.mark.thorough
def test_a_real_answerer():
    repo = "distilbert/distilbert-base-cased-distilled-squad"
    context = "It rained all day. " * 150 + "🙂 The key is under the blue pot. " + "Then it stopped. " * 50
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(repo)
    expected = best_span(
        model, transformers.AutoTokenizer.from_pretrained(repo), "Where is the key?", context, False, 512, 128, 30
    )
    with Predictor.open(["model=hub", f"model.repo={repo}", "device=cpu", "engine=torch"]) as predictor:
        (row,) = predictor.predict([("Where is the key?", context)]).to_pylist()
    assert row["prediction"] == context[row["start"] : row["end"]] == expected
    assert "blue pot" in expected
