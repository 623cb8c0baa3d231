"""Tiny random models that tag tokens and answer questions."""

import json

from tests.makers import bert_folder, write

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tagger(folder, tags=TAGS, **settings):
    return bert_folder(folder, "BertForTokenClassification", id2label=dict(enumerate(tags)), **settings)


def answerer(folder, **settings):
    return bert_folder(folder, "BertForQuestionAnswering", **settings)


def json_lines(rows, name="rows.jsonl"):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))
