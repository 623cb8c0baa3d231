"""An exported model, through MLflow's own loading, parsing and signature enforcement."""

import base64
import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow.exceptions import MlflowException

from pipeline.errors import RequestError
from tests.exported import assert_same, columns_of, exported, invoke, json_forms, loaded
from tests.makers import WEIGHT, affine_onnx, predict, save_onnx, write
from tests.task_cases import CASES, saved_rows

TEXTS = ["007", "NA", "null", "1.10", " a, b ", "=1"]


@pytest.fixture(scope="module")
def affine(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("affine")):
        return exported(affine_onnx("net.onnx"), saved_rows([{"x": [1.5, 2, 3, 4]}]))


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """A model of texts that needs no torch."""
    with contextlib.chdir(tmp_path_factory.mktemp("echo")):
        graph = save_onnx("net.onnx", "net (string[N] x) => (string[N] y) { y = Identity(x) }")
        return exported(graph, saved_rows([{"x": "a"}]))


def test_a_frame_keeps_its_index_and_whole_numbers_are_floats(affine):
    frame = pd.DataFrame({"id": [7, 8], "x": [[1, 2, 3, 4], [0, 0, 0, 1]]}, index=[5, 3])
    answer = loaded(affine).predict(frame)
    assert list(answer.columns) == ["x", "y"] and list(answer.index) == [5, 3]
    np.testing.assert_allclose(np.stack(answer["y"]), np.array(frame["x"].tolist()) @ WEIGHT, rtol=1e-6)


@pytest.mark.parametrize("served", [True, False])
def test_every_json_form_gives_the_same_records(affine, served):
    model, rows = loaded(affine, served), [{"x": [1, 2, 3, 4]}, {"x": [0, 0, 0, 1]}]
    for body in [*json_forms(rows), {"inputs": [row["x"] for row in rows]}]:
        status, records = invoke(model, body)
        assert status == 200, records
        assert_same(records, [row | {"y": (np.array(row["x"]) @ WEIGHT).tolist()} for row in rows])


def test_infinity_is_served_as_null(affine):
    _, (record,) = invoke(loaded(affine, served=True), {"inputs": [[0, 0, 3e38, 3e38]]})
    assert record["y"] == [None] * 3


def test_a_bad_row_is_the_callers_fault(affine):
    status, answer = invoke(loaded(affine, served=True), {"dataframe_records": [{"x": [1, 2, 3, 4]}, {"x": [1]}]})
    assert status == 400 and "Row 2 of the input" in answer["message"]
    assert "stack_trace" not in answer and "job.on_error" not in answer["message"]
    with pytest.raises(MlflowException, match="Row 1 of the input"):
        loaded(affine).predict(pd.DataFrame({"x": [None]}))


def test_text_stays_text(echo):
    model = loaded(echo, served=True)
    for body in [*json_forms([{"x": text} for text in TEXTS]), {"inputs": TEXTS}]:
        assert invoke(model, body) == (200, [{"x": text, "y": text} for text in TEXTS])


def test_the_folder_is_plain_and_pinned(affine):
    files = [file for file in affine.rglob("*") if file.is_file()]
    assert not [file for file in files if file.suffix in (".pkl", ".pickle") or file.read_bytes()[:2] == b"\x80\x04"]
    assert (affine / "code/pipeline/conf/config.yaml").is_file()
    pins = (affine / "requirements.txt").read_text().split()
    assert pins == yaml.safe_load((affine / "conda.yaml").read_text())["dependencies"][-1]["pip"]
    names = {pin.partition("==")[0] for pin in pins if "==" in pin and "+" not in pin}
    assert len(names) == len(pins) and {"mlflow-skinny", "onnxruntime"} <= names
    assert not names & {"torch", "transformers", "mlflow", "inference-pipeline"}
    model = loaded(affine, served=True)
    assert invoke(model, yaml.safe_load((affine / "serving_input_example.json").read_text()))[0] == 200
    assert model.metadata.get_output_schema().to_dict()[-1]["items"] == {"type": "float"}


def test_model_config_sets_the_streams_and_the_merging(affine):
    predictor = loaded(affine, model_config={"streams": 2, "merge_calls": False}).get_raw_model()
    assert len(predictor.graphs) == 2 and predictor.merge_calls is False
    with pytest.raises(RequestError, match="streams cannot be '0'"):
        loaded(affine, model_config={"streams": 0})


def test_another_package_of_our_name_is_named(affine):
    write("pipeline.py", "")
    load = f"import pipeline_loader; pipeline_loader._load_pyfunc({str(affine / 'data')!r})"
    script = f"import sys, pipeline; sys.path.insert(0, {str(affine / 'code')!r}); {load}"
    done = subprocess.run([sys.executable, "-Bc", script], capture_output=True, text=True)
    assert f"has imported another, from {Path('pipeline.py').absolute()}" in done.stderr


@pytest.mark.slow
def test_two_exports_with_other_code_share_a_process(affine, echo, monkeypatch):
    with (shutil.copytree(echo, Path("newer")) / "code/pipeline/errors.py").open("a") as file:
        file.write("# changed\n")
    monkeypatch.delenv("PYTHONPATH")
    script = f"""from mlflow.pyfunc import load_model
first, second = load_model({str(affine)!r}), load_model("newer")
print(first.predict([{{"x": [0, 0, 0, 10]}}])["y"][0].round(), second.predict({{"x": ["NA"]}})["y"][0])"""
    done = subprocess.run([sys.executable, "-Bc", script], capture_output=True, text=True)
    assert done.stdout == f"{(WEIGHT[3] * 10).round()} NA\n", done.stderr
    assert f"another version of `pipeline` than the one in {affine}" in done.stderr


@pytest.mark.slow
def test_a_text_model_takes_dicts_and_csv(sentiment):
    data = saved_rows({"review": text} for text in TEXTS)
    expected, _ = predict(sentiment, data)
    folder = exported(sentiment, data)
    for given in ({"review": TEXTS}, [{"review": text} for text in TEXTS], pd.DataFrame({"review": TEXTS})):
        assert_same(columns_of(loaded(folder).predict(given)), expected)
    server = loaded(folder, served=True)
    assert_same(columns_of(invoke(server, {"inputs": TEXTS})[1]), expected)
    status, records = invoke(server, "review\n007\n1.10\n")
    assert_same(columns_of(records), {name: [cells[0], cells[3]] for name, cells in expected.items()})
    status, answer = invoke(server, "review\nNA\n")
    assert status == 400 and "JSON keeps them" in answer["message"]
    assert invoke(server, {"dataframe_records": [{"review": ["a", "b"]}]})[0] == 400
    assert list(loaded(folder).predict(pd.DataFrame({"review": []}, dtype=str)).columns) == list(expected)


@pytest.mark.slow
@pytest.mark.thorough
def test_messages_reach_a_chat_model_as_they_are(llama):
    rows = [{"messages": [{"role": "user", "content": text}]} for text in ("a cat", "no")]
    overrides = ("engine=torch", "task.max_new_tokens=5")
    replies = predict(llama, data := saved_rows(rows), *overrides)[0]["prediction"]
    folder = exported(llama, data, *overrides)
    expected = [row | {"prediction": reply} for row, reply in zip(rows, replies, strict=True)]
    assert loaded(folder).predict(pd.DataFrame(rows))[list(expected[0])].to_dict("records") == expected
    server = loaded(folder, served=True)
    for body in json_forms(rows):
        assert [{key: record[key] for key in expected[0]} for record in invoke(server, body)[1]] == expected


IN_CI = ("rerank", "entities", "classify_image")


@pytest.mark.slow
@pytest.mark.parametrize("name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.thorough) for n in CASES])
def test_each_task_gives_the_columns_of_its_job(name):
    case = CASES[name]
    if name == "speak":
        pytest.importorskip("piper")
    (home := Path("source").absolute()).mkdir()
    source, data = case.make(home), saved_rows(case.row(seed) for seed in range(4))
    overrides = (f"task={case.task}", "stages.build.reference=false", *case.overrides)
    expected, _ = predict(source, data, *overrides)
    folder = exported(source, data, *overrides)
    model = loaded(folder)
    names = model.metadata.get_input_schema().input_names()
    expected = {key: cells for key, cells in expected.items() if key != "note" or key in names}
    for key in expected.keys() & {"image", "audio"}:
        expected[key] = [Path(path).read_bytes() for path in expected[key]]
    frame = pd.DataFrame({key: expected[key] for key in names})
    assert_same(columns_of(model.predict(frame)), expected)
    assert model.metadata.get_output_schema().input_names() == list(expected)

    for key in expected.keys() & {"image", "audio"}:
        expected[key] = [base64.b64encode(content).decode() for content in expected[key]]
    server = loaded(folder, served=True)
    for body in json_forms(pd.DataFrame({key: expected[key] for key in names}).to_dict("records")):
        status, records = invoke(server, body)
        assert status == 200, records
        assert_same(columns_of(records), expected)
    for key in set(names) & {"image", "audio"}:
        assert_same(columns_of(invoke(server, "\n".join([key, *expected[key]]))[1]), expected)
        path = str(Path(case.row(0)[key]).absolute())
        assert {invoke(server, body)[0] for body in [*json_forms([{key: path}]), f"{key}\n{path}"]} == {400}
        with pytest.raises(MlflowException, match="Row 1"):
            model.predict(pd.DataFrame({key: [path]}))
