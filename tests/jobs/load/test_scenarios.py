"""Real LoadGen. The engine sleeps, so that what a queue must do is known beforehand."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

import pipeline
from pipeline import RequestError, RunError
from pipeline.analysis.charts import charts_of
from pipeline.analysis.ranking import rank
from pipeline.jobs.load.batcher import Requests, ServedCall
from pipeline.jobs.load.scenario import highest_rate
from pipeline.jobs.load.trial import LoadPlan, token_times
from pipeline.jobs.timing import TimingPlan
from tests.makers import BRIEF, PLUGINS, affine_onnx


def run(net, *overrides, delay_s=None):
    engine = ["engine=slow", f"+engine.delay_s={delay_s}"] if delay_s is not None else []
    return pipeline.run(["model=files", f"model.path={net}", *BRIEF, "tracking=none", *engine, *overrides], PLUGINS)


def logged(record, test="00"):
    lines = (record.folder / "loadgen" / test / "mlperf_log_detail.txt").read_text().splitlines()
    return {entry["key"]: entry["value"] for entry in (json.loads(line.partition(" ")[2]) for line in lines)}


def samples(record):
    return json.loads((record.folder / "samples.json").read_text())["processes"][0]["latencies_ns"]


@pytest.mark.parametrize(
    ("scenario", "overrides", "kind", "rows"),
    [
        ("single_stream", [], "", 1),
        ("multi_stream", ["streams=2", "threads=2"], "_query", 8),
        ("server", ["job.target_qps=2000", "job.latency_bound_ms=60000"], "", 1),
    ],
)
@pytest.mark.slow
def test_the_figures_and_the_verdict_are_loadgens(net, scenario, overrides, kind, rows):
    Path("audit.config").write_text("*.*.min_query_count = 7\n")
    record = run(net, f"job.scenario={scenario}", *overrides)
    theirs, ours = logged(record), samples(record)
    assert (record.scenario.name, record.scenario.verdict) == (scenario, theirs["result_validity"])
    assert theirs["early_stopping_met"] is True
    assert (theirs["effective_schedule_rng_seed"] - theirs["effective_sample_index_rng_seed"]) % 2**32
    assert (len(ours), record.metrics.rows) == (theirs["result_query_count"], len(ours) * rows)
    assert [min(ours), max(ours)] == [theirs[f"result_{end}{kind}_latency_ns"] for end in ("min", "max")]
    assert record.metrics.latency_mean_ms * 1e6 == pytest.approx(theirs[f"result_mean{kind}_latency_ns"], abs=1)


@pytest.mark.slow
def test_offline_runs_whole_batches_and_fills_a_fixed_one():
    record = run(affine_onnx("fixed.onnx", batch=3), "job.scenario=offline", delay_s=0.001)
    assert record.metrics.rows == logged(record)["generated_samples_per_query"] == 3 * record.metrics.calls
    assert record.metrics.throughput_per_s == pytest.approx(logged(record)["result_samples_per_second"], rel=0.01)
    assert rank([record]).groups[0].objective == "throughput_per_s"


@pytest.mark.slow
def test_waiting_counts_and_batches_grow_with_the_load(net):
    load = ["job.scenario=server", "job.target_qps=1000", "job.max_calls=100", "job.latency_bound_ms=20"]
    alone, batched = (run(net, *load, f"batch_size={size}", delay_s=0.01) for size in (1, 6))
    # 100 arrive in about a tenth of a second, and each takes a hundredth.
    assert max(samples(alone)) > 0.8e9
    assert (alone.scenario.verdict, alone.metrics.mean_batch_size) == ("INVALID", 1)
    assert "queue kept growing" in " ".join(alone.warnings) and "raise job.max_calls" in " ".join(alone.warnings)
    assert 4 < batched.metrics.mean_batch_size <= 6
    (chart,) = [chart for chart in charts_of(rank([alone, batched])) if "offered load" in chart["title"]]
    drawn = {trace["y"][0] for trace in chart["data"] if trace["mode"] == "markers"}
    assert drawn == {alone.metrics.latency_p99_ms, batched.metrics.latency_p99_ms}


@pytest.mark.slow
def test_a_search_ends_on_a_rate_that_held(net, command):
    search = ["job.scenario=server", "job.latency_bound_ms=2000", "batch_size=4"]
    record = run(net, *search, "job.repeats=2", "tracking=mlflow", delay_s=0.002)
    rate, tests = record.metrics.max_load_per_s, record.scenario.tests
    assert 0 < rate < record.metrics.capacity_per_s <= 2000
    assert [(test.offered_per_s, test.valid) for test in tests[-2:]] == [(rate, True)] * 2
    assert logged(record, f"{len(tests) - 1:02}")["effective_target_qps"] == pytest.approx(rate, rel=1e-4)
    assert "Latency against offered load" in (record.folder / "load.html").read_text()
    assert len(list(Path("outputs/mlartifacts").rglob("mlperf_log_summary.txt"))) == len(tests)
    with pytest.raises(RunError, match="one row alone takes"):
        run(net, "job.scenario=server", "job.latency_bound_ms=1", delay_s=0.002)


@pytest.mark.slow
def test_generation_under_load(llama):
    text = ["engine=torch", "threads=1", "task.max_new_tokens=2", "data.sequence_length=4", "job.max_calls=40"]
    record = run(llama, *text, "job.scenario=server", "job.target_qps=5000", "batch_size=4")
    assert record.metrics.calls == 40 and record.metrics.mean_batch_size > 1
    tokens = json.loads((record.folder / "samples.json").read_text())["processes"][0]["tokens"]
    first, between, whole = (np.array(ns) for ns in (tokens["first_ns"], tokens["between_ns"], samples(record)))
    assert (first > 0).all() and (first + between <= whole).all()
    # The last rows wait for nine batches, so most of their time passes before the first token.
    assert record.metrics.ttft_p99_ms > record.metrics.latency_p99_ms / 2
    assert record.metrics.output_tokens_per_s == pytest.approx(2 * record.metrics.throughput_per_s)
    assert "tokens_per_s" not in record.metrics
    assert {"TTFT p99", "p99 ms"} <= set(rank([record]).groups[0].table()[0])


@pytest.mark.parametrize(
    ("scenario", "latencies", "first_ns"),
    [("server", [100, 90, 70], [40, 30, 50]), ("multi_stream", [110], [50, 50, 70]), ("offline", [], [20, 20, 10])],
)
def test_a_first_token_is_timed_from_where_the_latency_starts(scenario, latencies, first_ns):
    # On two streams, the later call ends first.
    calls = [ServedCall(range(2, 3), 150, 180, [[160, 175]]), ServedCall(range(2), 120, 200, [[140, 195]] * 2)]
    times = token_times(calls, latencies, LoadPlan(scenario, TimingPlan(1, 0, 1, 1, 2), 3, 0, Path()), 4)
    assert (times.first_ns, times.between_ns) == (first_ns, [55, 55, 15])


@pytest.mark.slow
def test_a_failing_call_ends_the_test(net):
    np.save("rows.npy", np.concatenate([np.ones((900, 4)), -np.ones((100, 4))]))
    load = ["job.scenario=server", "job.target_qps=5000", "data.path=rows.npy", "job.warmup=1"]
    with pytest.raises(RunError, match="a negative number"):
        run(net, *load, "engine=slow", "engine._target_=outside.Picky")


@given(limit=st.floats(1, 2000), lucky=st.booleans())
def test_the_search_finds_the_limit_from_below(limit, lucky):
    tried = []

    def holds(rate):
        tried.append(rate)
        return rate <= limit or (lucky and len(tried) == 1)

    found = highest_rate(1000, holds, repeats=3)
    if limit < 70 and found is None:
        return
    assert 0.89 * min(limit, 1000) <= found <= limit
    assert tried[-3:] == [found] * 3


def test_rows_of_unequal_length_are_padded_under_their_mask():
    rows = [{"ids": np.full((1, n), 7), "mask": np.ones((1, n), int), "scale": np.array(2.0)} for n in (1, 3)]
    feeds = Requests(rows, 1, None).feeds([0, 1, 0])
    assert feeds["mask"].tolist() == [[1, 0, 0], [1, 1, 1], [1, 0, 0]]
    assert (feeds["ids"].tolist(), feeds["scale"]) == ((feeds["mask"] * 7).tolist(), 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["job.scenario=server"], "needs a load"),
        (["job.target_qps=5"], "is for job.scenario=server"),
        (["job.scenario=single_stream", "batch_size=4"], "one row at a time"),
        (["job.scenario=server", "job.target_qps=0"], "job.target_qps cannot be"),
    ],
)
@pytest.mark.slow
def test_a_scenario_that_makes_no_sense_is_refused(net, overrides, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        run(net, *overrides)
