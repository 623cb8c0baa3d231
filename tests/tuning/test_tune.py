import shlex
from pathlib import Path

import pyarrow.parquet
import pytest

import pipeline
from pipeline.tuning import options
from tests.makers import cosines, mlflow_runs, predict, records, write

SHORT = ["tune.trial_s=0.05", "device=cpu", "threads=1"]
ROWS = "text\nthe red fox\nno\n"


def printed_commands(done):
    return [shlex.split(line)[1:] for line in done.stdout.splitlines() if line.startswith("  pipeline ")]


def embeddings(command, arguments):
    given = [text for text in arguments if text != "data.path=FILE"]
    command(*given, "job=predict", f"data.path={write('rows.csv', ROWS)}", "job.output=e.parquet", "job.overwrite=true")
    return pyarrow.parquet.read_table("e.parquet")["embedding"].to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "batch_size"), [("onnxruntime", "1,16"), pytest.param("torch", "16", marks=pytest.mark.thorough)]
)
def test_the_winner_is_written_registered_and_runs_predict(command, bert, engine, batch_size):
    space = [f"engine={engine}", "precision=fp32", f"batch_size={batch_size}"]
    done = command("tune", "model=files", f"model.path={bert}", *SHORT, *space, "tune.register=mine")
    trials = records()
    assert {run.config.tracking.tags.tune_phase for run in trials} == {"search", "confirm"}
    assert len(trials[-1].processes) >= 2
    assert {run.run_id for run in trials} == {
        r.info.run_id for r in mlflow_runs() if "mlflow.parentRunId" in r.data.tags
    }

    _, with_best, with_registered = printed_commands(done)
    expected = predict(bert, write("rows.csv", ROWS), "engine=torch")[0]["embedding"]
    assert "model.uri=models:/mine/1" in with_registered
    for arguments in (with_best, with_registered):
        assert cosines(embeddings(command, arguments), expected).min() > 0.99999
        assert max(records(), key=lambda run: run.started).engine.name == engine

    from mlflow.models import Model

    (manifest,) = Path("outputs").glob("**/artifacts/model/MLmodel")
    assert "input_ids" in Model.load(manifest).signature.inputs.input_names()


@pytest.mark.slow
@pytest.mark.thorough
def test_best_yaml_holds_the_winner(command, quick):
    done = command("tune", *quick, *SHORT, "engine=onnxruntime", "precision=fp32", "batch_size=1,256", "tracking=none")
    (best,) = Path("outputs").glob("*/best.yaml")
    run = pipeline.run([], best.parent, "best")
    assert f"threads=1 streams=1 batch_size={run.engine.batch_size}." in done.stdout
    assert "tune_phase" not in run.config.tracking.tags


@pytest.mark.slow
def test_a_limit_that_nothing_keeps(command, quick):
    space = ["engine=onnxruntime", "precision=fp32", "batch_size=1", "tracking=none"]
    done = command("tune", *quick, *SHORT, *space, "tune.max_memory_mb=1", expect=1)
    assert "against tune.max_memory_mb=1" in done.stderr
    assert not list(Path("outputs").glob("*/best.yaml"))


@pytest.mark.slow
def test_a_build_that_misses_the_gate_cannot_win(command, bert):
    space = ["engine=onnxruntime", "precision=fp32,int8", "batch_size=4", "parity.min_cosine=1", "tracking=none"]
    done = command("tune", "model=files", f"model.path={bert}", *SHORT, *space)
    assert {run.config.precision: run.status for run in records()} == {"fp32": "finished", "int8": "failed"}
    assert "trials): engine=onnxruntime device=cpu precision=fp32" in done.stdout


@pytest.mark.slow
def test_the_budget_ends_a_trial_that_hangs(command, quick):
    stage = "stages.wait={_target_:tests.plugins.outside.misbehave,fault:hang}"
    done = command("tune", *quick, *SHORT, "engine=onnxruntime", stage, "tune.budget_s=5", "tracking=none", expect=1)
    assert "No trial finished within tune.budget_s=5" in done.stderr
    assert "timeout_s" not in done.stderr


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("seed=1,2", "does not search over seed"),
        ("tune.objective=speed", "throughput"),
        ("tune.register=x", "needs MLflow"),
    ],
)
@pytest.mark.slow
def test_a_wrong_request(command, quick, wrong, message):
    assert message in command("tune", *quick, "tracking=none", wrong, expect=2).stderr


@pytest.mark.parametrize(("flags", "emulated"), [(["avx2"], True), (["avx512_bf16"], False), ([], False)])
def test_a_precision_that_the_cpu_emulates_is_not_worth_a_trial(monkeypatch, flags, emulated):
    monkeypatch.setattr(options, "cpu_flags", lambda: flags)
    assert options._is_emulated("bf16", pipeline.Device("cpu")) == emulated
