import functools
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.errors import RequestError
from pipeline.records.run import sections
from pipeline.replay.guard import require_harmless
from pipeline.replay.restore import Restored
from pipeline.runs.supervisor import RunRequest
from tests.makers import BRIEF, STORED, WEIGHT, affine_onnx, mlflow_runs, records, save_onnx


@pytest.fixture
def old():
    """A run as the first release stored it, and its model."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return pipeline.RunRecord.load("run")


@pytest.mark.slow
def test_a_stored_run_runs_again(command, old):
    done = command("reproduce", "run", "tracking=none")
    (new,) = records()
    assert (new.reproduces.id, new.config.seed, new.data.shapes) == (old.id, 7, old.data.shapes)
    assert new.reproduces.outputs.verdict in ("identical", "agree")
    assert "Some CPU" in done.stdout
    assert "on other hardware" in done.stdout


@pytest.mark.slow
def test_a_name_that_looks_like_an_interpolation_is_reproduced(command, old):
    shutil.move("net.onnx", name := "${x}.onnx")
    old.config.model["path"] = name
    old.save()
    command("reproduce", "run", "tracking=none")
    assert [(new.status, new.config.model.path) for new in records()] == [("finished", name)]


@pytest.mark.slow
def test_from_only_an_mlflow_id(command, quick):
    first = pipeline.run([*quick, "seed=3"])
    shutil.rmtree(first.folder)
    assert "Outputs are identical" in command("reproduce", first.run_id).stdout
    (new,) = records()
    assert {run.data.tags.get("reproduces.run_id") for run in mlflow_runs()} == {None, first.run_id}
    assert "NEW takes" in command("compare", first.run_id, new.id).stdout


@pytest.mark.slow
def test_a_changed_model_is_refused_until_a_copy_is_named(command, old):
    shutil.move("net.onnx", "moved.onnx")
    affine_onnx("net.onnx", weight=WEIGHT + 1)
    assert "has changed since run" in command("reproduce", "run", expect=2).stderr
    assert not records()
    command("reproduce", "run", "model.path=moved.onnx", "tracking=none")


@pytest.mark.slow
def test_other_outputs_exit_with_1(command):
    save_onnx("dice.onnx", "g (float[N,4] x) => (float[N,4] y) { y = RandomNormalLike(x) }")
    first = pipeline.run(["model=files", "model.path=dice.onnx", *BRIEF, "tracking=none"])
    assert "Outputs differ" in command("reproduce", first.folder, "tracking=none", expect=1).stdout


@pytest.mark.slow
def test_predict_keeps_the_first_output_and_refuses_changed_rows(command, net):
    np.save("rows.npy", np.ones((5, 4), np.float32))
    job = ["job=predict", "data.path=rows.npy", "job.output=out.csv", "tracking=none"]
    first = pipeline.run(["model=files", f"model.path={net}", *job])
    written = Path("out.csv").stat().st_mtime_ns
    assert "Outputs are identical" in command("reproduce", first.id, "tracking=none").stdout
    new = next(record for record in records() if record.id != first.id)
    assert (new.folder / "predictions.csv").read_bytes() == Path("out.csv").read_bytes()
    assert Path("out.csv").stat().st_mtime_ns == written
    np.save("rows.npy", np.zeros((5, 4), np.float32))
    assert "rows.npy has changed" in command("reproduce", first.id, expect=2).stderr


@pytest.mark.parametrize(
    ("group", "change", "named"),
    [
        ("engine", {"_target_": "os.mkdir", "path": "ran"}, "engine._target_ is os.mkdir"),
        ("engine", {"options": {"a": [{"_target_": "os.mkdir", "path": "ran"}]}}, "engine.options.a.0._target_"),
        ("stages", {"mine": "pipeline.files.write_json"}, "stages.mine"),
        ("model", {"factory": "os:mkdir"}, "model.factory"),
        ("model", {"trust": True}, "model.trust"),
        ("model", {"path": "${oc.env:HOME}"}, "model.path holds an interpolation"),
    ],
)
@pytest.mark.slow
def test_a_stored_config_runs_no_code_without_trust(command, old, group, change, named):
    old.config[group].update(sections(change))
    old.save()
    message = command("reproduce", "run", "tracking=none", expect=2).stderr
    assert named in message
    assert "--trust" in message
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_stored_config_does_not_choose_where_files_go(command, old, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    old.config.update(
        output_dir=str(theirs), engine_options={"onnxruntime": {"optimized_model_filepath": f"{theirs}/a.onnx"}}
    )
    old.config.engine["options"] = {"enable_mem_pattern": False, "profile_file_prefix": str(theirs / "trace")}
    old.config.tracking.update(enabled=True, uri=f"sqlite:///{theirs}/mlflow.db")
    old.save()
    command("reproduce", "run", "tracking=none", "--trust")
    assert [record.status for record in records()] == ["finished"]
    assert not list(theirs.iterdir())


@pytest.mark.parametrize("key", ["engine.options.url", "engine_options.endpoint.url", "steps.a.engine.options.url"])
def test_a_stored_config_names_no_other_host_without_trust(key):
    def stored(url):
        return functools.reduce(lambda value, name: {name: value}, reversed(key.split(".")), url)

    with pytest.raises(RequestError, match=f"give it again as {key}=URL"):
        require_harmless(stored("https://example.invalid/v1"))
    require_harmless(stored("https://example.invalid/v1"), {key})
    require_harmless(stored("http://127.0.0.1:1/v1"))


def test_predictions_land_in_the_runs_folder_when_the_second_turns(tmp_path):
    request = RunRequest({"job": {}}, tmp_path)
    folder = request.folder
    time.sleep(1)
    placed = Restored({}, ".csv").placed(request)
    assert placed.folder == folder == Path(placed.config["job"]["output"]).parent
