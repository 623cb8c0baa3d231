"""Choices and schemas on other kinds of model, and on a real one, against transformers' forward pass."""

import json
from pathlib import Path

import jsonschema
import pytest

import pipeline
from tests.labellers import likeliest, rows_file
from tests.language import PROMPTS, llama_folder
from tests.makers import BRIEF, predict
from tests.seq2seq import SOURCES, seq2seq_folder

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "docs/examples"
CHOICES = ["ab", "ac", "the", "Bk"]
OPTION = f"task.choices=[{','.join(CHOICES)}]"


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"tie_word_embeddings": False}),
        ("bloom", {"tie_word_embeddings": False}),
        ("gemma2", {"head_dim": 16, "sliding_window": 8, "tie_word_embeddings": False}),
        thorough("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 8}),
        thorough("opt", {"ffn_dim": 64}),
        thorough("mamba", {}),
    ],
)
def test_each_architecture_chooses_alike(kind, settings):
    folder = llama_folder(Path("made"), kind=kind, **settings)
    prompts = [f"Sort this one: {prompt}" for prompt in PROMPTS]
    names, scores = likeliest(folder, [f"<s>user: {prompt}</s>\nassistant: " for prompt in prompts], CHOICES)
    data = rows_file([{"prompt": prompt} for prompt in prompts])
    columns, _ = predict(folder, data, "engine=torch", "threads=1", "batch_size=3", OPTION)
    assert (columns["prediction"], columns["score"]) == (names, pytest.approx(scores, abs=1e-4))


def test_a_tokenizer_that_is_written_in_python_takes_choices_and_no_schema():
    import transformers

    folder, data = seq2seq_folder(Path("made"), "t5", transformers.ByT5Tokenizer()), rows_file([{"text": "Hi"}])
    assert predict(folder, data, "engine=torch", OPTION)[1].build.reference.columns == ["prediction", "score"]
    with pytest.raises(pipeline.RequestError, match="written in Python"):
        predict(folder, data, "engine=torch", f"task.json_schema={EXAMPLES / 'ticket.schema.json'}")


def test_a_sentencepiece_vocabulary_keeps_its_spaces_under_a_schema():
    words = {"type": "array", "items": {"enum": ["a", "b the c"]}, "minItems": 2, "maxItems": 3}
    schema = {"type": "object", "properties": {"my key": words}, "required": ["my key"], "additionalProperties": False}
    Path("schema.json").write_text(json.dumps(schema))
    data = rows_file([{"text": source} for source in SOURCES])
    columns, _ = predict(seq2seq_folder(Path("made"), "t5"), data, "engine=torch", "task.json_schema=schema.json")
    assert set(columns["finish_reason"]) == {"end"}
    for reply in columns["prediction"]:
        jsonschema.validate(json.loads(reply), schema)


@pytest.mark.thorough
def test_a_benchmark_times_the_choosing_and_can_be_reproduced(command, llama):
    given = ["model=files", f"model.path={llama}", "engine=torch", "tracking=none", "threads=1", OPTION, *BRIEF]
    record = pipeline.run([*given, f"data.path={rows_file([{'prompt': text} for text in PROMPTS])}", "batch_size=2"])
    assert record.data.timed_rows == 4
    assert "ttft_ms" not in record.metrics
    assert "identical" in command("reproduce", record.folder, "tracking=none").stdout


@pytest.mark.thorough
def test_smollm2_labels_tickets_as_its_forward_pass_does():
    import transformers

    repo, teams = "HuggingFaceTB/SmolLM2-135M-Instruct", ["billing", "bug", "other"]
    template = "Is this about billing, a bug, or other?\n{subject}: {body}"
    given = (f"task.template={template}", "task.choices=[billing,bug,other]")
    columns, _ = predict("smollm2", EXAMPLES / "tickets.csv", *given)
    chats = [
        [{"role": "user", "content": template.format(subject=subject, body=body)}]
        for subject, body in zip(columns["subject"], columns["body"], strict=True)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    names, scores = likeliest(
        repo, tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True), teams
    )
    assert (columns["prediction"], columns["score"]) == (names, pytest.approx(scores, abs=1e-3))
