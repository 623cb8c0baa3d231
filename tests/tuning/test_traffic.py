"""Tuning for traffic, on real LoadGen. A bound is one that any machine keeps, or one that none does."""

import json
from pathlib import Path

import pytest

import pipeline
from pipeline import RequestError
from pipeline.runs.launch import Launch
from pipeline.tuning.plan import make_plans
from tests.makers import mlflow_runs, records
from tests.tuning.test_models import LABELLED, request, rivals  # noqa: F401
from tests.tuning.test_tune import SHORT, printed_commands

SERVER, BOUND = "job.scenario=server", "job.latency_bound_ms=60000"
TINY = [*SHORT, "engine=onnxruntime", "precision=fp32", "job.duration_s=0", "tune.budget_s=3000"]


def finalists():
    return [run for run in records() if run.config.tracking.tags.get("tune_phase") == "confirm"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([SERVER], "needs a bound"),
        ([BOUND], "is for job.scenario=server"),
        (["job.scenario=offline"], "Remove job.scenario=offline"),
        ([SERVER, BOUND, "job.target_qps=50"], "remove job.target_qps"),
        ([SERVER, BOUND, "tune.objective=latency"], "not the lowest latency"),
        ([SERVER, "tune.max_p99_ms=50"], "set job.latency_bound_ms"),
    ],
)
def test_a_request_is_refused_before_any_model_is_loaded(overrides, message):
    with pytest.raises(RequestError, match=message), Launch(["model=files", "model.path=a", *overrides]) as launch:
        make_plans(launch)


def test_a_setting_is_obeyed_or_named():
    _, unused = request(SERVER, BOUND, "objective=max_load_per_s", "job.duration_s=9", "job.repeats=9")
    assert list(unused) == ["job.repeats"]
    assert list(request("objective=max_load_per_s")[1]) == ["objective"]


@pytest.mark.slow
def test_the_winner_holds_its_rate_by_loadgens_verdict(command, net):
    model = ["model=files", f"model.path={net}", "price_per_hour=3.6"]
    done = command("tune", *model, *TINY, SERVER, BOUND, "batch_size=1,8")
    (report,) = Path("outputs").glob("*/report.json")
    best = max(finalists(), key=lambda run: run.metrics.max_load_per_s)
    rate = best.metrics.max_load_per_s
    summaries = [file.read_text() for file in best.folder.glob("loadgen/*/mlperf_log_summary.txt")]
    assert len(summaries) == 3
    assert all("Result is : VALID" in text and f"target_qps : {rate:g}\n" in text for text in summaries)
    assert best.metrics.cost_per_million == pytest.approx(1000 / rate)
    assert "with p99 under 60000 ms" in done.stdout and "Confirmed by 3 tests" in done.stdout

    first = json.loads(report.read_text())["runs"][0]
    (parent,) = [run.data for run in mlflow_runs() if "best.id" in run.data.tags]
    assert first["objective"] == parent.tags["best.objective"] == "max_load_per_s"
    assert first["id"] == parent.tags["best.id"].split()[0] == best.id
    assert parent.metrics["best.max_load_per_s"] == rate

    _, folder, _, name, *load = printed_commands(done)[0]
    again = pipeline.run([*load, "job.repeats=1", "job.max_calls=50", "tracking=none"], folder, name)
    assert (again.metrics.offered_per_s, again.engine.batch_size) == (rate, best.engine.batch_size)
    assert again.config.job.latency_bound_ms == 60000


@pytest.mark.slow
def test_a_bound_that_nothing_keeps(command, net):
    model = ["model=files", f"model.path={net}", "tracking=none"]
    done = command("tune", *model, *TINY, SERVER, "job.latency_bound_ms=0.001", "batch_size=1", expect=1)
    (trial,) = records()
    assert f"The lowest was p99 {trial.metrics.latency_p99_ms:#.3g} ms" in done.stderr
    assert "Raise job.latency_bound_ms" in done.stderr
    assert not list(Path("outputs").glob("*/best.yaml"))
    assert "is for task=generate" in command("tune", *model, *TINY, SERVER, "job.ttft_bound_ms=9", expect=2).stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_language_model_is_tuned_for_its_first_token_and_short_tests_confirm_nothing(command, llama):
    model = ["model=files", f"model.path={llama}", "task.max_new_tokens=2", "data.sequence_length=4", "tracking=none"]
    load = [SERVER, "job.ttft_bound_ms=60000", "job.max_calls=30"]
    done = command("tune", *model, *TINY, *load, "engine=torch", "batch_size=2")
    (best,) = finalists()
    assert (best.scenario.verdict, best.metrics.calls) == ("INVALID", 90)
    assert "unconfirmed, with first-token p99 under 60000 ms" in done.stdout
    assert "raise job.max_calls" in done.stdout
    assert f"left unconfirmed by run {best.id}" in (best.folder.parent / "best.yaml").read_text()
    assert printed_commands(done)[0][-2:] == [f"job.target_qps={best.metrics.max_load_per_s:g}", load[1]]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.usefixtures("rivals")
def test_a_model_below_the_floor_gets_no_traffic_and_an_unconfirmed_winner_is_exported(command):
    models = ["model=files", "model.path=quick,right", *LABELLED, "tune.min_quality=0.9", "tracking=none"]
    done = command("tune", *models, *TINY, SERVER, BOUND, "job.max_calls=100", "batch_size=4")
    assert "Dropped model.path=quick" in done.stdout
    assert {run.config.model.path for run in records() if "offered_per_s" in run.metrics} == {"right"}
    command("export", next(Path("outputs").glob("*_tune_*")), "--to", "served")
    assert pipeline.run(["model=files", "model.path=served", "job=predict", *LABELLED]).metrics.accuracy == 1
