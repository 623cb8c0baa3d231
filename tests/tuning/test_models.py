"""Several models, and a floor on quality."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import pipeline
from pipeline.config.schema import TuneConfig
from pipeline.errors import RequestError
from pipeline.records.run import RunRecord, sections
from pipeline.runs.launch import Launch
from pipeline.tuning import floor, tuner
from pipeline.tuning.plan import Plan, make_plans
from pipeline.tuning.request import checked_request, unused_settings
from pipeline.tuning.space import Options, Space, Variant
from tests.makers import bert_folder, mlflow_runs, records, write
from tests.tuning.test_tune import SHORT, printed_commands

ONE_BUILD = [*SHORT, "engine=onnxruntime", "precision=fp32", "batch_size=4"]
TEXTS = [" ".join(words) for words in itertools.permutations(["red", "fox", "no", "7", "quiz"], 3)]
LABELLED = ["data.path=rows.csv", "data.label=label"]


def request(*overrides):
    with Launch(overrides) as launch:
        config = checked_request(launch.config(), launch.overrides)
        return config, unused_settings(config, launch.overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tune.min_quality=0.9", "data.path=rows.csv"], "data.label"),
        (["tune.min_quality=90", *LABELLED], "a fraction"),
        (["tune.min_quality=0.9", "tune.quality=acuracy", *LABELLED], "accuracy"),
        (["tune.quality=accuracy"], "needs a floor"),
        (["objective=througput"], "throughput_per_s"),
        (["objective=cost_per_million"], "price_per_hour"),
    ],
)
def test_a_request_is_refused_before_any_model_is_loaded(overrides, message):
    with (
        pytest.raises(RequestError, match=message),
        Launch(["model=files", "model.path=a,b", *overrides], sweeping=True) as launch,
    ):
        make_plans(launch)


def test_a_setting_is_obeyed_or_named():
    config, warnings = request("objective=latency_p50_ms")
    assert (config["tune"]["objective"], warnings) == ("latency", {})
    _, warnings = request("job=predict", "job.output=o.csv", "sweep.fail_fast=true", *LABELLED)
    assert warnings.keys() == {"job.output", "sweep.fail_fast", "data.label"}


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        (["objective=peak_rss_mb"], "throughput"),
        (["objective=throughput_per_s", "tune.objective=latency"], "latency"),
        (["objective=latency_p50_ms", "job=predict", "data.path=rows.csv"], "throughput"),
    ],
)
def test_an_objective_that_tune_cannot_obey_is_named(overrides, kept):
    config, warnings = request(*overrides)
    assert (config["tune"]["objective"], list(warnings)) == (kept, ["objective"])


@pytest.mark.parametrize(("metric", "kept"), [("accuracy", [False, True, True]), ("wer", [True, True, False])])
def test_an_error_rate_is_a_ceiling(monkeypatch, metric, kept):
    def score(self, contender):
        self._name(run := RunRecord(status="finished", metrics=sections({metric: contender.build_name})))
        return run

    monkeypatch.setattr(floor.Floor, "_score", score)
    bound = floor.Floor(TuneConfig(min_quality=0.5), None, None)
    assert [bound.admits(SimpleNamespace(build_name=value)) for value in (0.4, 0.5, 0.6)] == kept


@pytest.mark.parametrize("spent_s", [0, 1000])
def test_a_model_that_hangs_leaves_the_others_their_share(monkeypatch, spent_s):
    clock, tried = [spent_s], []

    def hang(timeout_s, _):
        def run():
            tried.append(timeout_s)
            clock[0] += timeout_s
            raise pipeline.RunError("Timed out")

        return SimpleNamespace(record=RunRecord(error=sections({"stage": "build", "message": ""})), run=run)

    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(tuner, "Supervisor", hang)
    monkeypatch.setattr(tuner.Tuner, "_request", lambda self, contender, phase, timeout_s, **_: timeout_s)
    space = Space(Options({Variant(engine, "cpu", "fp32"): 1 for engine in "ab"}, cores=1), {}, False)
    plans = [Plan({"tune": {"budget_s": 90}, "job": {}, "timeout_s": None}, [], {}, {}, space, name) for name in "xyz"]
    assert tuner.Tuner(plans, None, None, deadline=90)._search() == []
    assert tried == [30, 30, 30]


@pytest.fixture
def rivals():
    """A slow model that gave the labels, a quick one that did not, and the quick one's accuracy by transformers."""
    import transformers

    head = {"head": "BertForSequenceClassification", "id2label": {0: "a", 1: "b", 2: "c"}, "initializer_range": 1.0}
    folders = bert_folder(Path("right"), num_hidden_layers=3, **head), bert_folder(Path("quick"), **head)
    right, quick = (
        [each["label"] for each in transformers.pipeline("text-classification", str(folder))(TEXTS)]
        for folder in folders
    )
    write("rows.csv", "text,label\n" + "".join(f"{text},{label}\n" for text, label in zip(TEXTS, right, strict=True)))
    accuracy = sum(ours == theirs for ours, theirs in zip(right, quick, strict=True)) / len(TEXTS)
    assert accuracy < 0.9
    return accuracy


@pytest.mark.slow
@pytest.mark.thorough
def test_a_quicker_model_below_the_floor_cannot_win(command, rivals):
    models = ["model=files", "model.path=quick,right", *LABELLED, *ONE_BUILD, "job=predict", "data.limit=8"]
    done = command("tune", *models, "tune.min_quality=0.9", "price_per_hour=2", "tune.register=it")
    scored = [run for run in records() if run.config.tracking.tags.tune_phase == "score"]
    assert [(run.metrics.accuracy, run.metrics.rows_scored) for run in scored] == [(rivals, 60), (1, 60)]
    assert re.search(rf"Dropped model.path='?quick.*: accuracy {rivals:.4g} \(95% interval", done.stdout)
    assert "A million rows cost" in done.stdout
    (best,) = Path("outputs").glob("*/best.yaml")
    assert yaml.safe_load(best.read_text())["model"]["path"] == str(Path("right").absolute())

    (parent,) = (run.data for run in mlflow_runs() if "kind" in run.data.tags)
    assert (parent.tags["best.name"], parent.params["tune.min_quality"]) == (
        "confirm: model.path=right streams=1",
        "0.9",
    )
    assert parent.metrics["best.accuracy_ci95_low"] < parent.metrics["best.accuracy"] == 1
    assert parent.metrics["best.rows_scored"] == 60
    registered = printed_commands(done)[-1]
    assert pipeline.run([*registered, "job=predict", *LABELLED]).metrics.accuracy == 1


@pytest.mark.slow
@pytest.mark.thorough
def test_the_winning_model_is_exported_and_a_benchmarks_trials_are_not_scored(command, rivals):
    write("conf/mine.yaml", "defaults: [config, _self_]\ntune: {space: {model.path: [right, quick]}, min_quality: 0.9}")
    mine = ["--config-dir", "conf", "--config-name", "mine", "model=files", *LABELLED, *ONE_BUILD, "tracking=none"]
    command("tune", *mine)
    assert [run.config.tracking.tags.tune_phase for run in records() if "accuracy" in run.metrics] == ["score"] * 2
    command("export", next(Path("outputs").glob("*_tune_*")), "--to", "served")
    assert pipeline.run(["model=files", "model.path=served", "job=predict", *LABELLED]).metrics.accuracy == 1


@pytest.mark.slow
@pytest.mark.thorough
def test_a_floor_that_nothing_keeps(command, rivals):
    given = ["tune", "model=files", "model.path=quick", *LABELLED, *ONE_BUILD, "tracking=none", "tune.min_quality=0.9"]
    assert re.search(rf"The best was .*: accuracy {rivals:.4g}", command(*given, expect=1).stderr)
    assert not list(Path("outputs").glob("*/best.yaml"))
    assert "one of: accuracy, macro_f1" in command(*given, "tune.quality=wer", expect=2).stderr


@pytest.mark.slow
def test_models_of_two_tasks_are_refused(command, bert, sentiment):
    done = command("tune", "model=files", f"model.path={bert},{sentiment}", *ONE_BUILD, expect=2)
    assert "does embed and" in done.stderr and "Only speed is judged" in done.stderr
    assert not records()
