import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests.makers import predict, write

TEXTS = ["=SUM(A1)", "@cmd", "-5", "+1 555 x", "007", "", 'say "é"\nagain']


@pytest.fixture
def expected():
    write("in.jsonl", "".join(json.dumps({"text": text, "=id": {"n": n}}) + "\n" for n, text in enumerate(TEXTS)))
    return np.array(predict("tiny", "in.jsonl")[0]["embedding"], np.float32)


def csv_rows():
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.slow
def test_csv_escapes_formulas_unless_told_not_to(expected):
    predict("tiny", "in.jsonl", output="out.csv")
    header, *rows = csv_rows()
    assert header == ["text", "'=id", "embedding"]
    assert [row[0] for row in rows] == ["'=SUM(A1)", "'@cmd", "-5", "'+1 555 x", *TEXTS[4:]]
    np.testing.assert_array_equal(np.array([json.loads(row[2]) for row in rows], np.float32), expected)
    predict("tiny", "in.jsonl", "job.escape_formulas=false", output="out.csv")
    assert [row[0] for row in csv_rows()[1:]] == TEXTS


def test_json_lines_lose_nothing(expected):
    predict("tiny", "in.jsonl", output="out.jsonl")
    rows = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]
    assert [(row["text"], row["=id"]) for row in rows] == [(text, {"n": n}) for n, text in enumerate(TEXTS)]
    np.testing.assert_array_equal(np.array([row["embedding"] for row in rows], np.float32), expected)


def test_npy_marks_a_failed_row_with_nan(expected):
    predict("tiny", "in.jsonl", "job.on_error=skip", "data.max_cell_bytes=8", output="out.npy")
    np.testing.assert_allclose(np.load("out.npy"), [*expected[:-1], [np.nan] * 32], atol=1e-5)
    assert json.loads(Path("failures.json").read_text())[0]["row"] == 7


def test_several_results_make_a_structured_array(sentiment, expected):
    columns, _ = predict(sentiment, "in.jsonl", "engine=torch")
    predict(sentiment, "in.jsonl", "engine=torch", output="out.npy")
    assert np.load("out.npy")["prediction"].tolist() == columns["prediction"]
