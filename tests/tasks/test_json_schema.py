"""task.json_schema. A model with random weights tries every way out, and `jsonschema` is the judge."""

import json
import pickle
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from pipeline import RequestError, read_model
from pipeline.generation.json_schema import JsonOptions, JsonReplies, read_grammar
from pipeline.generation.vocabulary import vocabulary_of
from pipeline.tasks.generate import Generate
from tests.engines.test_decoders import EXTRAS
from tests.labellers import rows_file
from tests.language import PROMPTS, WORDS, llama_folder, tiny_gguf
from tests.makers import predict, write

TICKET = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["bug", "fee", "é ."]},
        "rank": {"type": "integer", "minimum": 1, "maximum": 5},
        "note": {"type": "string", "maxLength": 4},
    },
    "required": ["kind", "rank", "note"],
    "additionalProperties": False,
}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    TICKET,
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": None}, {"type": "boolean"}], "items": False},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{2}$"},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "format": "date"},
    {"type": "number", "exclusiveMinimum": -0.5, "exclusiveMaximum": 0.25},
    {"type": "integer", "multipleOf": 7, "minimum": -30, "maximum": 30},
    {"type": "string", "enum": ["a", "bcd", 1], "minLength": 2},
    {"$defs": {"n": DIGIT}, "$ref": "#/$defs/n", "minimum": 7},
    {"allOf": [DIGIT, {"maximum": 2}]},
    {"oneOf": [DIGIT, {"type": "null"}]},
    {"type": "object", "patternProperties": {"^[ab]$": DIGIT}, "additionalProperties": False, "maxProperties": 1},
    {"type": "object", "properties": {"minProperties": DIGIT}, "required": ["b"], "additionalProperties": DIGIT},
]


def schema_file(schema):
    return write("schema.json", schema if isinstance(schema, str) else json.dumps(schema))


def run(model, schema, *overrides, prompts=PROMPTS[:4]):
    data = rows_file([{"prompt": prompt} for prompt in prompts])
    return predict(model, data, f"task.json_schema={schema_file(schema)}", "threads=1", *overrides)


@pytest.mark.parametrize("engine", ["torch", *EXTRAS])
def test_replies_are_valid_and_the_same_in_any_batch(engine, llama):
    columns, record = run(llama, TICKET, f"engine={engine}")
    assert columns["finish_reason"] == ["end"] * 4
    assert record.metrics.rows_unfinished == 0
    for reply in columns["prediction"]:
        jsonschema.validate(json.loads(reply), TICKET)
    assert len(set(columns["prediction"])) > 1
    assert run(llama, TICKET, "engine=torch", "batch_size=1")[0] == columns


@pytest.mark.slow
def test_a_gguf_files_own_vocabulary_is_held_to_the_schema(tmp_path):
    columns, _ = run(tiny_gguf(tmp_path / "tiny.gguf"), TICKET, "engine=ggml", "task.temperature=2")
    assert columns["finish_reason"] == ["end"] * 4
    for reply in columns["prediction"]:
        jsonschema.validate(json.loads(reply), TICKET)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_any_walk_through_the_allowed_tokens_is_valid(llama, schema):
    replies = JsonReplies(read_grammar(Path(schema_file(schema))), vocabulary_of(read_model(llama)))
    random, finished = np.random.default_rng(0), 0
    choose = JsonOptions(replies=replies).chooser(range(20))
    closing = np.isin(WORDS, [f"<0x{ord(sign):02X}>" for sign in '"}]'])
    for row in range(20):
        ids = []
        while len(ids) < 100 and not set(ids) & set(replies.vocabulary.end_ids):
            ids.append(choose(row, (random.gumbel(size=len(WORDS)) + 3 * closing).astype(np.float32)))
        if ids[-1] in replies.vocabulary.end_ids:
            finished += 1
            jsonschema.validate(json.loads(replies.text(ids)), schema, format_checker=jsonschema.FormatChecker())
    assert finished >= 10


def test_a_reply_that_is_cut_short_is_counted_and_marked_though_the_model_forces_its_end(tmp_path):
    folder = llama_folder(tmp_path / "model")
    settings = folder / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"forced_eos_token_id": 2}))
    columns, record = run(folder, TICKET, "engine=torch", "task.max_new_tokens=6")
    assert (columns["finish_reason"], record.metrics.rows_unfinished) == (["length"] * 4, 4)
    assert all(reply.startswith('{"k') for reply in columns["prediction"])


def test_the_files_content_is_in_the_identity_and_travels_with_the_task(llama):
    def task_with(schema):
        task, model = Generate(json_schema=str(schema_file(schema))).for_model(read_model(llama))
        task.prepare(model, None)
        return task

    first, again, other = task_with(TICKET), task_with(TICKET), task_with({"const": 7})
    assert first.identity() == again.identity() != other.identity()
    Path(other.json_schema).unlink()
    choose = pickle.loads(pickle.dumps(other)).options.chooser([0])
    assert WORDS[choose(0, -np.arange(len(WORDS), dtype=np.float32) % 40)] in ("<0x37>", "<0x20>", "▁")
    assert not {"template", "choices", "json_schema", "grammar"} & Generate().identity()[1].keys()


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "cannot be enforced: .*uniqueItems"),
        ({"properties": {"a": {"not": DIGIT}}, "x-guidance": {"lenient": True}}, 'cannot be enforced: .*"not"'),
        ({"oneOf": [DIGIT, {"type": "number"}]}, "cannot be enforced: .*oneOf"),
        ({"type": "object", "minProperties": 2}, "cannot be enforced: .*minProperties"),
        ({"type": "string", "format": "isbn"}, "format: isbn"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"name": "ticket", "schema": TICKET}, "is no JSON Schema"),
        ([], "is no JSON Schema"),
        ('{"type": ', "Cannot read .* as JSON"),
        ('{"type": "string", "type": "null"}', "'type' twice"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, message):
    with pytest.raises(RequestError, match=message):
        Generate(json_schema=str(schema_file(schema)))


def test_options_that_would_break_the_json_are_refused():
    with pytest.raises(RequestError, match="which is no file"):
        Generate(json_schema="absent.json")
    for other in ({"stop": "}"}, {"choices": ["a", "b"]}):
        with pytest.raises(RequestError, match="cannot be used with"):
            Generate(json_schema=str(schema_file(TICKET)), **other)
