"""task.choices, against a plain forward pass of transformers."""

import numpy as np
import pytest

from pipeline import Predictor, RequestError, RunError
from pipeline.build.decoder.graph import DecoderGraph
from pipeline.generation.choices import shares
from tests.engines.test_decoders import EXTRAS
from tests.labellers import likeliest, log_probabilities, rows_file
from tests.language import CONTEXT, PROMPTS, TEMPLATE, llama_folder
from tests.makers import predict

TORCH = ("engine=torch", "threads=1")
CHOICES = ["a", "in", "er", "th", "B", "k"]
OPTION = "task.choices=[a,in,er,th,B,k]"


def prompts_file(prompts=PROMPTS, **columns):
    return rows_file([{"prompt": text} | {k: v[n] for k, v in columns.items()} for n, text in enumerate(prompts)])


@pytest.mark.parametrize("engine", ["torch", *EXTRAS])
def test_the_reply_is_the_likeliest_choice_in_any_batch(engine, llama):
    # The template writes "assistant: REPLY", and its prompt ends before that space.
    names, scores = likeliest(llama, [f"<s>user: {prompt}</s>\nassistant: " for prompt in PROMPTS], CHOICES)
    assert len(set(names)) > 1
    labels = [names[0].upper(), names[1], next(name for name in CHOICES if name != names[2]), None, names[4]]
    data = prompts_file(truth=labels)
    for size in (1, 5):
        given = (f"engine={engine}", "threads=1", OPTION, f"batch_size={size}", "data.label=truth")
        columns, record = predict(llama, data, *given)
        assert list(columns) == ["prompt", "truth", "prediction", "score"]
        assert (columns["prediction"], columns["score"]) == (names, pytest.approx(scores, abs=1e-4))
        assert (record.metrics.accuracy, record.metrics.rows_scored) == (0.75, 4)
    assert record.build.reference.columns == ["prediction", "score"]


def test_raw_text_gets_one_space_before_the_choice(llama):
    prompts, choices = ["Kind:", "Kind: ", "Kind:\n"], ["the", "in", "a"]
    names, scores = likeliest(llama, ["Kind: ", "Kind: ", "Kind:\n"], choices, add_special=True)
    columns, _ = predict(llama, prompts_file(prompts), *TORCH, "task.chat=false", "task.choices=[the,in,a]")
    assert (columns["prediction"], columns["score"]) == (names, pytest.approx(scores, abs=1e-4))


def test_a_template_that_ends_its_prompt_with_a_line_break_gets_no_space(tmp_path):
    template = TEMPLATE.replace("}}: {{", "}}:\n{{").replace("assistant:", "assistant:\n")
    folder = llama_folder(tmp_path / "model", template)
    turns = [{"role": "user", "content": "Hi"}] * 2
    starts = ["<s>user:\nHi</s>\nassistant:\n", "<s>user:\nHi</s>\nuser:\nHi</s>\nassistant:\n"]
    names, scores = likeliest(folder, starts, CHOICES)
    columns, _ = predict(folder, prompts_file(["Hi", turns]), *TORCH, OPTION)
    assert (columns["prediction"], columns["score"]) == (names, pytest.approx(scores, abs=1e-4))


def test_a_reply_counts_for_the_longest_choice_that_it_begins_with(llama):
    found = shares([[1], [1, 2], [1, 2, 3], [1, 4, 5], [6]], np.log([0.5, 0.4, 0.1, 0.05, 0.3]) - 900)
    assert found == pytest.approx(np.array([0.05, 0.3, 0.1, 0.05, 0.3]) / 0.8)
    short, long = log_probabilities(llama, ["Hi a", "Hi ab"], add_special=True)
    columns, _ = predict(llama, prompts_file(["Hi"]), *TORCH, "task.chat=false", "task.choices=[ab,a]")
    assert (columns["prediction"], columns["score"]) == (["a"], [pytest.approx(1 - np.exp(long - short), abs=1e-6)])


def test_a_row_with_no_room_for_a_choice_or_no_text_is_bad_alone(llama):
    data = prompts_file(["a" * (CONTEXT - 6), "a" * (CONTEXT - 5), [1, 300], "Hi"])
    columns, _ = predict(llama, data, *TORCH, "task.chat=false", "task.choices=[abc,d]", "job.on_error=skip")
    assert [name is None for name in columns["prediction"]] == [False, True, True, False]
    assert "no room in the context for a choice of 3" in columns["error"][1]
    assert "token ids" in columns["error"][2]


def test_a_program_gets_the_same_columns(llama):
    given = ["model=files", f"model.path={llama}", *TORCH, "task.choices=[1,2]", "task.template='Say {word}'"]
    names, scores = likeliest(llama, ["<s>user: Say Hi</s>\nassistant: "], ["1", "2"])
    with Predictor.open(given) as predictor:
        table = predictor.predict(["Hi"])
        assert table.to_pylist() == [{"word": "Hi", "prediction": names[0], "score": pytest.approx(*scores, abs=1e-4)}]
        assert predictor.predict([]).schema == table.schema


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("task.choices=[a]", "two or more"),
        ("task.choices=[]", "two or more"),
        ("task.choices=ab", "two or more"),
        ("task.choices=[a,b,a]", "'a' twice"),
        ("task.choices=[a,[b]]", "no text"),
        ("task.choices=[a,'']", "none empty"),
        ("task.choices=[a,'</s>']", "turns the choice '</s>' into ''"),
        ("task.choices=[a,b] task.temperature=1", "task.temperature cannot be used with task.choices"),
        ("task.choices=[a,bcd] task.max_new_tokens=2", "'bcd' has 4 tokens"),
        ("task.choices=[bug,other] data.label=truth", "the label 'bugs', .* Did you mean 'bug'"),
    ],
)
def test_what_cannot_be_chosen_is_refused(llama, given, message):
    with pytest.raises(RequestError, match=message):
        predict(llama, prompts_file(["Hi"], truth=["bugs"]), *TORCH, *given.split())


def test_the_gate_refuses_a_build_that_changes_the_choices_though_its_next_tokens_pass(llama, monkeypatch):
    given = (llama, prompts_file(), *TORCH, OPTION, "precision=bf16", "parity.max_perplexity_ratio=2")
    found = predict(*given, "parity.min_agreement=0.7")[1].build.answers_parity
    assert (found.rows, found.agrees_on) == (len(PROMPTS), "choices") and found.max_error > 0
    score = DecoderGraph.score

    def reversed_at_bf16(graph, prompts, replies):
        return [each[::-1] if graph.precision == "bf16" else each for each in score(graph, prompts, replies)]

    monkeypatch.setattr(DecoderGraph, "score", reversed_at_bf16)
    with pytest.raises(RunError, match=r"agreement on choices is 0\.000"):
        predict(*given, "parity.min_agreement=0.7", "batch_size=2")
