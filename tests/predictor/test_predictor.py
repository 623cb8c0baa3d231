import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given, strategies as st
from sentence_transformers import SentenceTransformer

from pipeline import Predictor, RequestError, RowError
from tests.language import PROMPTS, from_transformers, llama_folder
from tests.makers import PLUGINS, WEIGHT, affine_onnx, photo, predict, write

TEXTS = ["a cat sat", "", "word " * 40, "Mixed Case, and more!", "x"]


def opened(path, *overrides, **options):
    return Predictor.open(["model=files", f"model.path={path}", "device=cpu", *overrides], **options)


@pytest.fixture(scope="module")
def encoder(bert):
    with opened(bert, "streams=2", "threads=2") as predictor:
        yield predictor


@pytest.fixture(scope="module")
def doubler(tmp_path_factory):
    with opened(affine_onnx(tmp_path_factory.mktemp("net") / "net.onnx"), "batch_size=3", "job.on_error=skip") as made:
        yield made


@pytest.mark.parametrize(
    "given",
    [
        list,
        tuple,
        np.array,
        pd.Series,
        pa.array,
        lambda texts: {"text": texts},
        lambda texts: [{"text": text} for text in texts],
        lambda texts: pd.DataFrame({"text": texts}, index=range(9, 4, -1)),
        lambda texts: pd.DataFrame({"text": pd.Categorical(texts)}),
        lambda texts: pa.record_batch({"text": texts}),
        lambda texts: pa.table({"text": pa.chunked_array([texts[:2], texts[2:]], pa.large_string())}),
    ],
)
def test_any_kind_of_table_gives_sentence_transformers_vectors(encoder, bert, given):
    table = encoder.predict(given(TEXTS))
    assert (table.column_names, table["text"].to_pylist()) == (["text", "embedding"], TEXTS)
    np.testing.assert_allclose(table["embedding"].to_pylist(), SentenceTransformer(str(bert)).encode(TEXTS), atol=2e-5)


@pytest.mark.parametrize("task", ["classify_text", "classify_image", "generate", "tensors"])
@pytest.mark.slow
def test_the_table_is_the_jobs_file_and_no_rows_give_its_columns(task, sentiment, resnet, llama, net):
    for seed in range(3):
        photo(seed).save(f"{seed}.png")
    model, column, values, *overrides = {
        "classify_text": [sentiment, "text", TEXTS, "task.top_k=2"],
        "classify_image": [resnet, "image", ["0.png", "1.png", "2.png"], "engine=torch"],
        "generate": [llama, "text", PROMPTS, "engine=torch", "task.details=true", "task.temperature=1"],
        "tensors": [net, "x", [[1.0, 2, 3, 4], [5, 6, 7, 8]]],
    }[task]
    pyarrow.parquet.write_table(pa.table({column: values}), "in.parquet")
    predict(model, "in.parquet", *overrides)
    expected = pyarrow.parquet.read_table("out.parquet")
    with opened(model, *overrides) as predictor:
        table, empty = predictor.predict(values), predictor.predict([])
    assert table.schema == expected.schema
    for name in expected.column_names:
        is_close = "score" in name and np.allclose(table[name].to_pylist(), expected[name].to_pylist(), atol=1e-6)
        assert is_close or table[name].to_pylist() == expected[name].to_pylist()
    assert (len(empty), empty.column_names) == (0, expected.column_names)
    assert empty.schema.types[1:] == expected.schema.types[1:]


def test_pairs_match_the_transformers_pipeline(sentiment):
    pairs = [("a cat", "sat down"), ("x", "y z")]
    with opened(sentiment, "data.column=[question,passage]") as predictor:
        table = predictor.predict(pairs)
        with pytest.raises(RequestError, match="each of question, passage"):
            predictor.predict(["ab"])
    reference = transformers.pipeline("text-classification", str(sentiment), device="cpu")
    expected = reference([{"text": first, "text_pair": second} for first, second in pairs])
    assert table.column_names == ["question", "passage", "prediction", "score"]
    assert table["score"].to_pylist() == pytest.approx([row["score"] for row in expected], abs=1e-5)


def test_threads_each_get_their_own_answers(encoder, bert):
    batches = [[f"{'word ' * (n % 7)}{n} {row}" for row in range(1 + n % 20)] for n in range(48)]
    with ThreadPoolExecutor(6) as pool:
        tables = list(pool.map(encoder.predict, batches))
    expected = SentenceTransformer(str(bert)).encode([text for batch in batches for text in batch])
    np.testing.assert_allclose(pa.concat_tables(tables)["embedding"].to_pylist(), expected, atol=2e-5)


def test_threads_take_turns_at_a_language_model(llama):
    with opened(llama, "engine=torch", "task.max_new_tokens=8", "threads=1") as model, ThreadPoolExecutor(5) as pool:
        replies = [table["prediction"][0].as_py() for table in pool.map(lambda text: model.predict([text]), PROMPTS)]
    assert replies == from_transformers(llama, PROMPTS, 8)


@given(st.lists(st.none() | st.integers(-99, 99), max_size=60))
def test_rows_keep_their_order_and_bad_ones_their_place(doubler, numbers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.data.memory.WINDOW_ROWS", 25)
        table = doubler.predict([None if number is None else [number] * 4 for number in numbers])
    assert table.column_names == ["x", "y", "error"]
    assert [error is not None for error in table["error"].to_pylist()] == [number is None for number in numbers]
    assert table["y"].to_pylist() == [None if n is None else pytest.approx(n * WEIGHT.sum(axis=0)) for n in numbers]


def test_one_calls_decimal_mark_does_not_decide_the_next(doubler):
    for cell, value in (("1,5", 1.5), ("1.250", 1.25)):
        (row,) = doubler.predict({name: [cell] for name in "abcd"})["y"].to_pylist()
        assert row == pytest.approx(value * WEIGHT.sum(axis=0))


def test_a_bad_row_is_named_and_a_cut_one_counted(encoder, caplog):
    with pytest.raises(RowError, match=r"Row 2 of the input: .*no value.*job.on_error=skip"):
        encoder.predict(["fine", None])
    assert len(encoder.predict(TEXTS)) == 5
    assert "cut to the length limit: 1" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("one text", "One row goes in a list"),
        ({"text": "one text"}, "not a list"),
        ({"text": ["a"], "id": [1, 2]}, "one length"),
        (["a", 1], "one length and type"),
        ({"title": ["a"], "body": ["b"]}, "data.column to one of: title, body"),
    ],
)
def test_what_is_no_table_is_refused(encoder, rows, message):
    with pytest.raises(RequestError, match=message):
        encoder.predict(rows)


def test_a_closed_predictor_says_so(net):
    with opened(net) as predictor:
        predictor.close()
    with pytest.raises(RequestError, match="closed"):
        predictor.predict([[1, 2, 3, 4]])


def test_the_gate_and_a_users_own_pieces_apply(net, bert, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    with pytest.raises(Exception, match=r"parity.min_cosine is 1"):
        opened(bert, "precision=int8", "parity.min_cosine=1")
    with opened(net, "task=lengths", "engine=reference", config_dir=PLUGINS) as predictor:
        assert predictor.predict(["one"]).to_pydict() == {"text": ["one"], "first": [pytest.approx(3 * 1.8)]}


def test_it_leaves_no_files_and_a_warm_one_imports_no_torch(bert):
    model = shutil.copytree(bert, "model")
    opened(model).close()
    script = "import sys, pipeline\npipeline.Predictor.open(['model=files', 'model.path=model']).predict(['a'])\n"
    write("use.py", script + "print(*{'torch', 'transformers', 'mlflow'} & set(sys.modules))")
    assert subprocess.check_output([sys.executable, "use.py"], text=True).strip() == ""
    assert {file.name for file in Path().iterdir()} == {"model", "use.py"}


@pytest.mark.parametrize("given", [list, lambda prompts: pd.DataFrame({"id": [1, 2], "prompt": prompts})])
def test_messages_reach_the_template_as_they_were_written(tmp_path, given):
    model = llama_folder(tmp_path / "model", template="{{ messages | tojson }}")
    prompts = [[{"role": "user", "content": "a", "n": {"y": None, "x": 1}}], "Hi"]
    with opened(model, "engine=torch", "task.max_new_tokens=8", "threads=1") as predictor:
        assert predictor.predict(given(prompts))["prediction"].to_pylist() == from_transformers(model, prompts, 8)
