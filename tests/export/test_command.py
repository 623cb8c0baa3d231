"""`pipeline export`, from a run's record to a model that is served."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow.parquet
import pytest
import requests
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import pipeline
from pipeline.cli.main import main
from pipeline.errors import RequestError
from pipeline.export.choice import choose_run
from pipeline.export.folder import CODE, LOADER, drafting
from pipeline.export.origin import origin_of
from pipeline.records.run import Section, SweepRecord
from pipeline.runs.stored import runs_under
from tests.chains import chain_arguments
from tests.exported import assert_same, columns_of, invoke, loaded
from tests.makers import WEIGHT, affine_onnx, records, stored_run, write
from tests.servers import mlflow_server
from tests.task_cases import CASES, WORDS, picture, saved_rows
from tests.two_steps import stored_chain, two_steps


def refusal(capsys, *arguments):
    assert main(["export", *map(str, arguments)]) == 2
    assert not list(Path().glob(".export*"))
    return capsys.readouterr().err


def export(run, *arguments, to="model"):
    assert main(["export", str(run), "--to", to, *arguments]) == 0
    return Path(to).absolute()


def job(model, data, *overrides):
    given = ["job=predict", "model=files", f"model.path={model}", f"data.path={data}", "device=cpu"]
    return pipeline.run([*given, "tracking=none", *overrides])


def output_of(run):
    return pyarrow.parquet.read_table(run.data.output).to_pydict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"status": "failed", "error": Section(message="No room.")}, r"status failed \(No room\)"),
        ({"engine": Section(name="endpoint")}, "called an endpoint"),
    ],
)
def test_a_run_with_no_build_is_refused(change, message):
    vars(run := stored_run("run", [1])).update(change)
    with pytest.raises(RequestError, match=message):
        choose_run("run", [run])


def test_a_step_names_its_chain(capsys):
    chain = stored_chain("chain", {"a": {}})
    assert f"Name the chain: {chain.id}" in refusal(capsys, "chain/steps/a", "--to", "model")


def test_a_stored_config_runs_no_code_without_trust(capsys):
    run = stored_run("run", [1])
    run.config.task["_target_"] = "os.system"
    run.save()
    assert "--trust" in refusal(capsys, "run", "--to", "model")


def test_a_sweep_names_its_jobs_and_a_tuning_gives_its_winner():
    slow, fast = stored_run("many/0", [9, 9.1, 9]), stored_run("many/1", [1, 1.1, 1], engine="torch")
    SweepRecord(folder=Path("many")).save()
    with pytest.raises(RequestError, match=rf"(?s)Name one:\n  {fast.id}.*\(winner\)\n  {slow.id}"):
        choose_run("many", runs_under([Path("many")]))
    SweepRecord(folder=Path("many"), kind="tune").save()
    with pytest.raises(RequestError, match="has no winner"):
        choose_run("many", runs_under([Path("many")]))
    best = write("many/best.yaml", f"# Tuned for latency, and confirmed by run {slow.id}.\n")
    assert choose_run("many", runs_under([best])).id == slow.id


def test_only_an_export_is_replaced_and_only_when_asked(capsys):
    write("mine/notes.txt", "")
    assert "never replaced" in refusal(capsys, "run", "--to", "mine", "--overwrite")
    old = write(f"model/{CODE}/{LOADER}.py", "old")
    assert "Add --overwrite" in refusal(capsys, "run", "--to", "model")
    with pytest.raises(KeyboardInterrupt), drafting(Path("model").absolute(), True) as draft:
        write(draft / "half", "")
        raise KeyboardInterrupt
    assert old.read_text() == "old"
    with drafting(Path("model").absolute(), True) as draft:
        write(draft / "whole", "")
    assert {str(path) for path in Path().rglob("*")} == {"mine", "mine/notes.txt", "model", "model/whole"}


def test_the_origin_names_no_place_and_no_secret():
    run = stored_run("run", [1])
    run.model.update(name="/home/ann/my models/net.onnx")
    run.engine.update(reason="torch cannot run /home/ann/net.onnx, see https://example.org/a/b")
    run.environment.update(working_dir="/home/ann")
    overrides = ["model.path=/home/ann/net.onnx", "tracking.uri=http://ann:word@host", "model.token=hf_" + "a" * 30]
    origin = origin_of(run, {"": run}, overrides)
    assert origin["overrides"] == ["model.path=net.onnx", "model.token=***"]
    assert origin["run"]["engine"]["reason"] == "torch cannot run net.onnx, see https://example.org/a/b"
    assert origin["run"]["model"]["name"] == "net.onnx" and "ann" not in json.dumps(origin["run"]["environment"])


@pytest.mark.slow
def test_an_int8_run_is_registered_moved_and_served(sentiment, capsys, tmp_path, monkeypatch):
    data = saved_rows({"text": text} for text in WORDS)
    run = job(sentiment, data, "precision=int8", "parity.min_agreement=0", "batch_size=1", "output_dir=runs")
    folder = export(run.id, "output_dir=runs", "--register", "moods")
    assert "mlflow models serve -m model " in capsys.readouterr().out
    origin = json.loads((folder / "run.json").read_text())
    assert origin["run"]["id"] == run.id and origin["builds"][0]["build"]["int8"] == run.build.int8
    for file in (file for file in folder.rglob("*") if file.is_file()):
        assert not any(os.fsencode(place) in file.read_bytes() for place in (tmp_path.parent, sys.prefix)), file
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    assert client.get_run(client.get_model_version("moods", "1").run_id).data.tags["id"] == run.id

    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "empty"))
    monkeypatch.delenv("PYTHONPATH")
    with mlflow_server(folder.rename(tmp_path / "moved here")) as url:
        answer = requests.post(f"{url}/invocations", json={"inputs": WORDS}).json()
        assert_same(columns_of(answer["predictions"]), output_of(run))
        bad = requests.post(f"{url}/invocations", json={"inputs": ["a", None]})
    assert bad.status_code == 400 and "Row 2 of the input" in bad.text and "Traceback" not in bad.text
    assert "JSON keeps them" in bad.text
    assert list(tmp_path.glob("moved here/code/pipeline/export/__pycache__/pyfunc*"))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_benchmark_is_exported_to_skip_bad_rows(quick):
    run = pipeline.run([*quick, "tracking=none"])
    answer = columns_of(loaded(export(run.folder, "job.on_error=skip")).predict({"x": [[0, 0, 0, 1], [1]]}))
    assert_same(answer["y"], [WEIGHT[3].tolist(), None])
    assert answer["error"][0] is None and "shape" in answer["error"][1]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_calibrated_build_outlives_its_rows_but_not_the_cache(resnet, capsys, monkeypatch, tmp_path):
    def photos(first):
        return saved_rows({"image": picture(seed)} for seed in range(first, first + 8))

    run = job(resnet, photos(0), "precision=int8", "parity.min_agreement=0", "parity.min_cosine=0")
    expected = output_of(run) | {"image": [Path(name).read_bytes() for name in output_of(run)["image"]]}
    photos(8)
    assert_same(columns_of(loaded(export(run.folder)).predict({"image": expected["image"]})), expected)
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "empty"))
    assert "add precision=int8" in refusal(capsys, run.folder, "--to", "second")


@pytest.mark.slow
def test_the_input_may_change_and_the_model_may_not(net, capsys):
    run = job(net, data := saved_rows([{"x": [1, 2, 3, 4]}]))
    saved_rows([{"x": [4, 3, 2, 1]}])
    export(run.folder)
    assert "the gate judged today's rows" in capsys.readouterr().err
    data.rename("other.jsonl")
    assert "data.path=FILE" in refusal(capsys, run.folder, "--to", "second")
    affine_onnx(net, weight=WEIGHT * 2)
    assert "has changed since run" in refusal(capsys, run.folder, "--to", "second", "data.path=other.jsonl")
    assert not Path("second").exists()


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["skip", pytest.param("fail", marks=pytest.mark.thorough)])
def test_a_chain_gives_its_jobs_output(on_error):
    given = [*two_steps(), "steps.c.model.path=first.onnx", "steps.c.data.column=[b_y,b_y]", "tracking=none"]
    given.append("steps.c.where.price='1.10'")
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    rows = [row | {"price": 2.0 if number == 4 else 1.1} for number, row in enumerate(rows)]
    bad = [*rows[:3], rows[0] | {"x": [1]}]
    saved_rows([*rows, *bad] if on_error == "skip" else rows, "rows.jsonl")
    run = pipeline.run([*given, f"job.on_error={on_error}"])
    folder, expected = export(run.folder), output_of(run)
    model, frame = loaded(folder), pd.DataFrame({name: expected[name] for name in ("x", "kind", "price")})
    assert_same(columns_of(model.predict(frame)), expected)
    _, answer = invoke(loaded(folder, served=True), {"inputs": frame.to_dict("list")})
    assert_same(columns_of(answer), expected)
    assert columns_of(model.predict(frame[1:2]))["c_y"] == [None]
    if on_error == "skip":
        assert expected["error"][-1].startswith("step a: ")
    else:
        with pytest.raises(MlflowException, match="Step 'a': Row 4 of the input"):
            model.predict(pd.DataFrame(bad))


@pytest.mark.slow
@pytest.mark.thorough
def test_spoken_bytes_feed_a_later_step(tmp_path, sentiment):
    pytest.importorskip("piper")
    voice, ears = (CASES[name].make(Path(name).absolute()) for name in ("speak", "ctc") if not Path(name).mkdir())
    steps = {
        "said": {"model": {"path": voice}},
        "heard": {"model": {"path": ears}, "engine": "torch", "data": {"column": "said_audio"}},
        "mood": {"model": {"path": sentiment}, "data": {"column": "heard_prediction"}},
    }
    run = pipeline.run(
        chain_arguments(steps, saved_rows({"text": text} for text in WORDS[:3]), "tracking=none"), "conf"
    )
    expected = output_of(run)
    expected["said_audio"] = [Path(path).read_bytes() for path in expected["said_audio"]]
    assert_same(columns_of(loaded(export(run.folder)).predict({"text": WORDS[:3]})), expected)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_tunings_winner_is_found_by_its_mlflow_id(command, quick):
    space = ["engine=onnxruntime", "device=cpu", "precision=fp32", "threads=1", "batch_size=1,256"]
    assert "pipeline export outputs/" in command("tune", *quick, *space, "tune.trial_s=0.05").stdout
    (home,) = Path("outputs").glob("*_tune_*")
    tuning, best, trials = SweepRecord.load(home), (home / "best.yaml").read_text(), records()
    shutil.rmtree(home)
    origin = json.loads((export(tuning.run_id, "--register", "net") / "run.json").read_text())
    (winner,) = (run for run in trials if run.id in best)
    version = MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}").get_model_version("net", "1")
    assert origin["run"]["id"] == winner.id and version.run_id == winner.run_id


@pytest.mark.slow
@pytest.mark.thorough
def test_its_requirements_alone_serve_it(sentiment, tmp_path):
    run = job(sentiment, saved_rows({"text": text} for text in WORDS), "engine=onnxruntime")
    folder, python = export(run.folder), tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", folder / "requirements.txt"], check=True)
    installed = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*")}
    assert "onnxruntime" in installed and not installed & {"torch", "transformers", "pipeline"}
    bare = {"PYTHONPATH": "", "PIPELINE_CACHE": str(tmp_path / "empty")}
    with mock.patch.dict(os.environ, bare), mock.patch("sys.executable", str(python)), mlflow_server(folder) as url:
        answer = requests.post(f"{url}/invocations", json={"inputs": WORDS}).json()
    assert_same(columns_of(answer["predictions"]), output_of(run))
