import numpy as np
import pytest

from pipeline.jobs.statistics import doubts, interval_factor, summarise
from pipeline.jobs.timing import Repeat, TimingPlan, time_calls


def repeat(milliseconds, other_cores=0.0):
    latencies = [int(value * 1e6) for value in milliseconds]
    return Repeat(latencies, sum(latencies), 9_000_000, 1, 50.0, other_cores, 1, {})


def test_figures_from_known_samples():
    metrics = summarise([repeat(range(1, 102))], batch_size=4)
    assert [metrics[f"latency_{name}_ms"] for name in ("p50", "p90", "p99", "mean")] == [51, 91, 100, 51]
    assert (metrics["throughput_per_s"], metrics["first_call_ms"]) == (pytest.approx(4000 / 51), 9)
    assert "latency_p50_low_ms" not in metrics


def test_the_interval_covers_the_truth_95_times_in_100():
    trials = np.random.default_rng(0).lognormal(0, 0.05, (2000, 5))
    covered = [abs(np.log(medians).mean()) <= np.log(interval_factor(medians)) for medians in trials]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


def test_more_samples_do_not_hide_a_difference_between_processes():
    few, many = (summarise([repeat([ms] * calls) for ms in (10, 11, 12)], 1) for calls in (10, 10_000))
    assert few["latency_p50_high_ms"] == many["latency_p50_high_ms"] > 12


@pytest.mark.parametrize(
    ("repeats", "expected"),
    [
        ([repeat([1] * 300)] * 2, []),
        ([repeat([1] * 300, other_cores=0.9)] * 2, ["busy"]),
        ([repeat([1] * 300), repeat([1.3] * 300)], ["job.repeats"]),
        ([repeat(np.linspace(2, 1, 300))] * 2, ["job.warmup"]),
        ([repeat([1] * 30)] * 2, ["Too few samples for p95, p99"]),
    ],
)
def test_each_doubt_has_its_warning(repeats, expected):
    assert all(text in doubt for text, doubt in zip(expected, doubts(repeats, cores=2), strict=True))


def test_the_loop_keeps_to_its_call_limits():
    seen = []
    calls = [lambda: seen.append("a"), lambda: seen.append("b")]
    assert len(time_calls(calls, TimingPlan(duration_s=0, warmup=0, min_calls=3, max_calls=9))) == 3
    assert seen == ["a", "b", "a"]
    assert len(time_calls(calls, TimingPlan(duration_s=600, warmup=0, min_calls=3, max_calls=9))) == 9
