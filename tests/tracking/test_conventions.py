"""What MLflow's users expect of a run, read back from a real SQLite store."""

import getpass
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.analysis.ranking import rank
from pipeline.config.composer import Composer
from pipeline.records.run import SweepRecord, sections
from pipeline.sweeps.parent import best_of, summarise
from pipeline.tracking import flatten
from pipeline.tracking.caller import caller_variables, describe_source, without_credentials
from pipeline.tracking.listing import list_runs
from pipeline.tracking.names import run_name
from pipeline.tracking.store import Destination
from pipeline.tracking.sync import sync
from tests.makers import mlflow_runs, records, stored_run, write

PARENT = "mlflow.parentRunId"
TRACKING = {"enabled": True, "uri": None, "experiment": None, "timeout_s": 5, "run_name": None, "tags": {}}


def destination(**tracking):
    return Destination.from_config({"tracking": TRACKING | tracking, "output_dir": "outputs"})


def repository(folder, remote="https://ci:s3cret@git.example/team/models.git"):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()

    Path(folder).mkdir(exist_ok=True)
    git("init", "-qb", "trunk")
    git("commit", "-q", "--allow-empty", "-m", str(folder))
    git("remote", "add", "origin", remote)
    return git("rev-parse", "HEAD")


def client(uri=None):
    from mlflow import MlflowClient

    return MlflowClient(uri or destination().uri)


def experiment_of(run_id):
    return client().get_experiment(client().get_run(run_id).info.experiment_id).name


def stored_sweep(*overrides, **fields):
    sweep = SweepRecord(overrides=list(overrides), config=sections({"tracking": TRACKING}), **fields)
    sweep.folder = Path("outputs/sweep")
    sweep.folder.mkdir(parents=True)
    sweep.save()
    return sweep


def job_of(sweep, latencies_ms, *overrides, **options):
    run = stored_run(sweep.folder / str(len(records(sweep.folder))), latencies_ms, *overrides, **options)
    run.sweep_id = sweep.id
    return run


@pytest.mark.parametrize(
    ("remote", "kept"),
    [
        ("https://me:s3cret@host/a.git", "https://host/a.git"),
        ("https://s3cret@host/a.git", "https://host/a.git"),
        ("https://me:s3/c@r#et@host:8443/a.git", "https://host:8443/a.git"),
        ("https://host/a.git?token=s3cret", "https://host/a.git"),
        ("git@host:team/a.git", "git@host:team/a.git"),
        ("me:s3cret@host:a.git", "host:a.git"),
    ],
)
def test_a_remote_keeps_no_credentials(remote, kept):
    assert without_credentials(remote) == kept


def test_the_commit_is_the_scripts_and_for_the_command_the_working_folders(monkeypatch):
    here, there = repository("."), repository("jobs")
    monkeypatch.setattr(sys, "argv", [str(write("jobs/nightly.py", ""))])
    assert (describe_source()["name"], describe_source()["commit"]) == ("jobs/nightly.py", there)
    told = caller_variables()
    monkeypatch.setattr(sys, "argv", [str(Path(pipeline.__file__).with_name("__main__.py"))])
    assert (describe_source()["name"], describe_source()["commit"]) == ("pipeline", here)
    for name, value in told.items():
        monkeypatch.setenv(name, value)
    assert describe_source()["commit"] == there


def test_which_experiment_a_run_goes_to(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///theirs.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "7")
    assert (destination().experiment, destination().experiment_id) == (None, "7")
    assert destination(uri="sqlite:///another.db").experiment_id is None
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    assert (destination().experiment, destination().experiment_id) == ("team", None)
    assert destination(experiment="inference-pipeline").experiment == "inference-pipeline"


@pytest.mark.parametrize(("variable", "name"), [(None, "inference-pipeline"), ("team", "team")])
def test_an_experiment_that_is_not_configured_still_interpolates(monkeypatch, variable, name):
    if variable:
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", variable)
    with Composer(["output_dir=runs/${tracking.experiment}"]) as composer:
        config = composer.config()
    assert (config["output_dir"], config["tracking"]["experiment"]) == (f"runs/{name}", None)


def test_a_job_is_named_by_what_was_swept():
    sweep = stored_sweep("--config-name=mine", "engine=a,b", "job.duration_s=1e-2", "data.column=[x, y]")
    run = job_of(sweep, [1], "engine=a", "job.duration_s=0.01", "data.column=[x,y]", "+model.path='my net.onnx'")
    assert run_name(run) == "engine=a model.path=my net.onnx"
    run.config.tracking["run_name"] = "its own"
    assert run_name(run) == "its own"


@pytest.mark.parametrize(
    ("second", "verdict", "names"),
    [([1.1, 1.0, 1.25], "tie", "engine=a; engine=b"), ([9, 9.1, 9.2], "winner", "engine=a")],
)
def test_the_parent_names_the_best_or_all_that_tie(second, verdict, names):
    sweep = stored_sweep("engine=b,a", status="finished")
    runs = [job_of(sweep, second, "engine=b", engine="b"), job_of(sweep, [0.9, 1.0, 1.2], "engine=a", engine="a")]
    summarise(sweep, runs, best_of(rank(runs)))
    tags, params = flatten.tags_of(sweep), flatten.params_of(sweep)
    assert (tags["best.verdict"], tags["best.name"]) == (verdict, names)
    assert flatten.metrics_of(sweep)["best.latency_p50_ms"] == 1.0
    assert (params["swept"], params["engine"], params["job"]) == ("engine", "b,a", "benchmark")


def test_a_scores_interval_is_two_metrics():
    run = stored_run("run", [1], accuracy=0.8)
    run.intervals = sections({"accuracy": [0.7, 0.9]})
    assert flatten.metrics_of(run).items() >= {"accuracy_ci95_low": 0.7, "accuracy_ci95_high": 0.9}.items()


@pytest.mark.slow
def test_a_sweep_in_mlflow(command, quick):
    commit = repository(".")
    grid = ["-m", *quick, "engine=onnxruntime", "data.limit=null", "sweep.resume=true"]
    command(*grid, "batch_size=2", "model.assets=null,absent", expect=1, env={"MLFLOW_EXPERIMENT_NAME": "team"})
    runs = {run.info.run_name.partition(" ")[0]: run for run in mlflow_runs()}
    assert runs.keys() == {"sweep", "model.assets=null", "model.assets=absent"}
    parent, good = runs["sweep"], runs["model.assets=null"]
    assert runs["model.assets=absent"].info.status == "FAILED"
    source = {"name": "pipeline", "type": "LOCAL", "git.commit": commit, "git.branch": "trunk", "git.dirty": "false"}
    source["git.repoURL"] = "https://git.example/team/models.git"
    for run in runs.values():
        assert experiment_of(run.info.run_id) == "team"
        assert run.data.tags.items() >= {f"mlflow.source.{key}": value for key, value in source.items()}.items()
        assert run.data.tags["mlflow.user"] == run.info.user_id == getpass.getuser()
        assert not {"null", "{}", "[]"} & set(run.data.params.values())
    assert not [file for file in Path("outputs").rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
    assert parent.data.params.items() >= {"swept": "model.assets", "model.assets": "null,absent"}.items()
    assert parent.data.metrics["best.latency_p50_ms"] == good.data.metrics["latency_p50_ms"]
    assert parent.data.tags["best.run_id"] == good.info.run_id

    command(*grid, "batch_size=3", "model.assets=null", env={"MLFLOW_EXPERIMENT_NAME": "team"})
    resumed = client().get_run(parent.info.run_id).data
    assert (resumed.params["batch_size"], resumed.tags["resumed.batch_size"]) == ("2", "3")
    assert resumed.tags["best.run_id"] != good.info.run_id

    shutil.rmtree(next(Path("outputs").glob("*_sweep_*")))
    assert "latency_p50_ms" in command("compare", parent.info.run_id, good.info.run_id).stdout
    for name, count in (("team", 3), ("another", 0)):
        listed = command("runs", "--server", "--json", env={"MLFLOW_EXPERIMENT_NAME": name}).stdout
        assert listed.count('"status"') == count


@pytest.mark.slow
def test_sync_sends_what_was_true_when_the_run_ran_and_none_of_its_rows(quick, monkeypatch):
    commit = repository(".")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "then")
    write("blocked", "")
    run = pipeline.run([*quick, "tracking.uri=sqlite:///blocked/mlflow.db"])
    assert run.run_id is None
    for name in ("row_scores.parquet", "disagreements.csv", "report.html"):
        write(run.folder / name, "a row")
    write(run.folder / ".upload/report.html", "figures")
    shutil.rmtree(".git")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "now")

    (synced,) = sync(Path("outputs"), destination().uri)
    assert experiment_of(synced.run_id) == "then"
    assert client().get_run(synced.run_id).data.tags["mlflow.source.git.commit"] == commit
    sent = {file.name: file.read_text() for file in Path("outputs/mlartifacts").rglob("*.*")}
    assert sent["report.html"] == "figures"
    assert "a row" not in sent.values()
    ((listed,), _) = list_runs({"tracking": TRACKING | {"experiment": "then"}, "output_dir": "outputs"})
    assert listed["config"]["parity"]["max_perplexity_ratio"] is None


@pytest.mark.slow
def test_a_wrong_experiment_id_loses_no_run(quick, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", destination().uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
    assert any("Correct MLFLOW_EXPERIMENT_ID" in text for text in pipeline.run(quick).warnings)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    (synced,) = sync(Path("outputs"))
    assert experiment_of(synced.run_id) == "Default"


@pytest.mark.slow
@pytest.mark.thorough
def test_an_active_run_becomes_the_parent(quick):
    script = f"""
import sys
import pipeline
pipeline.run({[*quick, "tracking.run_name=before"]})
assert "mlflow" not in sys.modules
import mlflow
mlflow.set_experiment("study")
with mlflow.start_run(run_name="mine") as mine:
    before = mlflow.get_run(mine.info.run_id).to_dictionary()
    pipeline.run({[*quick, "tracking.run_name=one"]})
    pipeline.sweep({[*quick, "tracking.run_name=many", "batch_size=1,2"]})
    pipeline.run({[*quick, "tracking.run_name=apart", f"tracking.uri={destination().uri}"]})
    assert mlflow.active_run() is mine
    assert mlflow.get_run(mine.info.run_id).to_dictionary() == before
"""
    subprocess.run([sys.executable, write("study.py", script)], check=True)
    runs = mlflow_runs(f"sqlite:///{Path('mlflow.db').absolute()}")
    names = {run.info.run_id: run.info.run_name for run in runs}
    parents = {run.info.run_name: names.get(run.data.tags.get(PARENT)) for run in runs}
    assert parents == {"mine": None, "one": "mine", "many": "mine", "batch_size=1": "many", "batch_size=2": "many"}
    assert len({(run.info.experiment_id, run.data.tags["mlflow.source.name"]) for run in runs}) == 1
    ours = {run.info.run_name: (experiment_of(run.info.run_id), run.data.tags.get(PARENT)) for run in mlflow_runs()}
    assert ours == dict.fromkeys(["before", "apart"], ("inference-pipeline", None))
