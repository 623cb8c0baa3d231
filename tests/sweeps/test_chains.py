import json
from pathlib import Path

import pyarrow.parquet
import pytest

import pipeline
from pipeline import RequestError
from pipeline.cli.main import main
from pipeline.records.steps import step_records
from pipeline.tracking.flatten import PARENT_TAG
from tests.makers import PLUGINS, mlflow_runs, processes_in, records, start, wait_until
from tests.two_steps import second_model, two_steps


def computed(chains, step):
    return sorted(step_records(chain)[step].metrics.rows_computed for chain in chains)


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[], pytest.param(["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], marks=pytest.mark.thorough)]
)
def test_the_steps_before_the_swept_one_are_computed_once(command, launcher):
    done = command("-m", *two_steps(), "steps.b.batch_size=1,2", *launcher)
    chains, (folder,) = records(), Path("outputs").glob("*_sweep_*")
    assert (computed(chains, "a"), computed(chains, "b")) == ([0, 9], [5, 5])
    assert "[2/2] steps.b.batch_size=2" in done.stderr
    assert not (folder / ".steps").exists()
    one, other = (pyarrow.parquet.read_table(chain.data.output) for chain in chains)
    assert one.select(["x", "a_y"]) == other.select(["x", "a_y"])

    first_s = max(chains, key=lambda chain: chain.steps[0].metrics.rows_computed).steps[0].metrics.predict_s
    for chain in chains:
        assert chain.metrics.predict_s == pytest.approx(
            first_s + chain.steps[1].metrics.predict_s + chain.metrics.write_s
        )
    assert len({round(chain.metrics.throughput_per_s * chain.metrics.predict_s) for chain in chains}) == 1
    ranked = json.loads((folder / "report.json").read_text())["runs"]
    assert [run["rank"] for run in ranked] == [1, 2]
    assert sorted([*run["settings"].items()] for run in ranked) == [[("steps.b.batch_size", size)] for size in "12"]

    sweep = json.loads((folder / "sweep.json").read_text())["run_id"]
    parents = {sweep: None} | {chain.run_id: sweep for chain in chains}
    parents |= {step.run_id: chain.run_id for chain in chains for step in step_records(chain).values()}
    assert {run.info.run_id: run.data.tags.get(PARENT_TAG) for run in mlflow_runs()} == parents


@pytest.mark.slow
@pytest.mark.thorough
def test_a_resumed_sweep_keeps_its_jobs_and_its_shared_step(command, tmp_path):
    hang = "steps.b.stages.wait={_target_:outside.hang_at,batch_size:2,before:execute}"
    sweep = ["--config-dir", PLUGINS, "-m", *two_steps(), hang, "tracking=none", "steps.b.batch_size=1,2,3"]
    process = start(*sweep)
    wait_until(Path("hanging").exists)
    process.kill()
    process.wait()
    wait_until(lambda: not processes_in(tmp_path), 10)
    resumed = command(*sweep)
    assert resumed.stderr.count("already done") == 1
    assert computed([chain for chain in records() if chain.status == "finished"], "a") == [0, 0, 9]
    assert not list(Path("outputs").glob("*/.steps"))


@pytest.mark.slow
def test_a_finished_job_is_kept_until_a_later_steps_model_changes():
    sweep = [*two_steps(), "tracking=none", "sweep.resume=true"]
    ids = [pipeline.sweep(sweep)[0].id for _ in range(2)]
    second_model(gain=2)
    assert ids[0] == ids[1] != pipeline.sweep(sweep)[0].id


@pytest.mark.parametrize(
    "overrides",
    [
        ["job.overwrite=true", "job.output=out.csv,OUT.csv"],
        ["job.update=true", "job.output=out.csv,./out.csv"],
        ["job.update=true", "job.output=out_${seed}.csv", "seed=1,2", "steps.b.batch_size=1,2"],
    ],
)
@pytest.mark.slow
def test_jobs_that_would_replace_each_others_output_are_refused(overrides):
    with pytest.raises(RequestError, match=r"differ in (job.output|steps.b.batch_size) would both write"):
        pipeline.sweep([*two_steps(), "tracking=none", *overrides])
    assert not list(Path("outputs").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("part", [pytest.param("${seed}", marks=pytest.mark.thorough), "${hydra:job.num}"])
def test_updates_with_names_of_their_own_are_not_ranked_once_they_reuse(command, part):
    two_steps()
    job = ["job=predict", "model=files", "model.path=first.onnx", "data.path=rows.jsonl", "data.column=x"]
    sweep = ["-m", *job, "tracking=none", "job.update=true", f"job.output=out_{part}.jsonl", "seed=0,1"]
    assert "leads" in command(*sweep).stdout
    assert sorted(file.name for file in Path().glob("out_*")) == ["out_0.jsonl", "out_1.jsonl"]
    again = command(*sweep)
    assert "not ranked on speed: 2" in again.stdout
    assert "leads" not in again.stdout
    assert "warning" not in again.stderr


def test_a_chain_is_not_tuned(capsys):
    assert main(["tune", *two_steps(), "tracking=none"]) == 2
    assert "`pipeline -m ... steps.a.precision=fp32,int8`" in capsys.readouterr().err
