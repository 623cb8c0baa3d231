"""A winner has been shown to beat every other run, whatever the objective."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.analysis.ranking import rank
from pipeline.cli.main import main
from pipeline.records.run import ROW_SCORES_NAME
from tests.makers import stored_run
from tests.ranked import first_right, job_of, right_on, scored


def verdicts(runs, objective):
    return [(row.run.id, row.verdict) for row in rank(runs, objective).rows]


def test_78_against_77_of_150_is_a_tie_and_a_run_that_was_beaten_is_not_in_it():
    a, b, c = (right_on(job_of(name), first_right(count)) for name, count in zip("abc", (77, 78, 60), strict=True))
    assert verdicts([a, b, c], "accuracy") == [(b.id, "tie"), (a.id, "tie"), (c.id, "")]
    assert verdicts([b, c], "accuracy") == [(b.id, "winner"), (c.id, "")]


def test_the_test_is_paired_so_intervals_that_overlap_can_have_a_winner():
    a, b = right_on(job_of("a"), first_right(77)), right_on(job_of("b"), first_right(85))
    assert b.intervals["accuracy"][0] < a.metrics.accuracy
    assert verdicts([a, b], "accuracy")[0] == (b.id, "winner")


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 0.07), (0.05, 0.85, 1)])
@pytest.mark.slow
def test_how_often_a_winner_is_found(gain, least, most, monkeypatch):
    """Each of 500 rows has a chance of a tenth that only one of the models is right."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    random, runs, found = np.random.default_rng(0), [job_of("a"), job_of("b")], 0
    for trial in range(200):
        # Both right, only a, only b, neither.
        kinds = random.choice(4, 500, p=[0.75, 0.05 - gain / 2, 0.05 + gain / 2, 0.15])
        for number, is_right in enumerate([kinds <= 1, kinds % 2 == 0]):
            (folder := Path(f"{trial}-{number}")).mkdir()
            runs[number] = scored(replace(runs[number], folder=folder), np.ones(500), is_right)
        best = rank(runs, "accuracy").rows[0]
        found += best.verdict == "winner" and (not gain or best.run is runs[1])
    assert least <= found / 200 <= most


@pytest.mark.parametrize("fault", ["no file", "damaged", "other labels"])
def test_runs_that_cannot_be_paired_have_a_leader_and_a_reason(fault):
    good, poor = right_on(job_of("a"), first_right(150)), right_on(job_of("b"), first_right(10))
    (poor.folder / ROW_SCORES_NAME).unlink()
    if fault == "damaged":
        (poor.folder / ROW_SCORES_NAME).write_bytes(b"PAR1")
    if fault == "other labels":
        scored(poor, np.zeros(150), np.ones(150))
    report = rank([poor, good], "accuracy")
    assert [row.verdict for row in report.rows] == ["leads", ""]
    assert "model=a leads, but there is no paired test" in report.headlines[0]
    assert ("different labels" if fault == "other labels" else f"{poor.id} has no readable") in report.headlines[0]


def test_a_run_wins_nothing_by_being_the_only_one_measured():
    report = rank([right_on(job_of("a"), first_right(9)), job_of("b")], "accuracy")
    assert report.headlines[0].endswith("model=a leads, but not every run measured it.")


def sampled(name, metric, key, values):
    run = stored_run(name, [1] * len(values), engine=name, **{metric: max(values)})
    processes = [{key: value, "latencies_ns": [1]} for value in values]
    (run.folder / "samples.json").write_text(json.dumps({"format": 1, "processes": processes}))
    return run


@pytest.mark.parametrize(
    ("metric", "key", "first", "second", "verdict"),
    [
        ("peak_rss_mb", "peak_rss_mb", [100, 101, 102], [110, 111, 112], "winner"),
        ("peak_rss_mb", "peak_rss_mb", [100, 104, 108], [102, 106, 110], "tie"),
        ("peak_rss_mb", "peak_rss_mb", [100, 102, 104, 106, 108], [106, 108, 110, 112, 114], "tie"),
        ("peak_rss_mb", "peak_rss_mb", [100, 100, 100], [100.1, 100.1, 100.1], "tie"),
        ("peak_rss_mb", "peak_rss_mb", [100], [109], "tie"),
        ("peak_rss_mb", "peak_rss_mb", [100], [111], "winner"),
        ("peak_rss_mb", "peak_rss_mb", [100], [90, 120], "tie"),
        ("open_ms", "open_ns", [20, 21, 22], [40, 41, 42], "winner"),
        ("open_ms", "open_ns", [20, 22], [23, 26], "tie"),
        ("open_ms", "open_ns", [20], [40], "leads"),
        ("energy_per_row_mj", "energy_mj", [5, 6, 7], [5.5, 6.5, 7.5], "tie"),
        ("perplexity", "none", [20, 20], [21, 21], "leads"),
    ],
)
def test_other_figures_need_a_gap_beyond_their_spread(metric, key, first, second, verdict):
    b, a = sampled("b", metric, key, second), sampled("a", metric, key, first)
    assert verdicts([b, a], metric) == [(a.id, verdict), (b.id, "tie" if verdict == "tie" else "")]


def priced(name, ms, price):
    run = stored_run(name, [ms * share for share in (0.99, 1, 1.01)], engine=name)
    for figures in (run.metrics, *run.processes):
        figures["cost_per_million"] = price / 3600 / figures["throughput_per_s"] * 1e6
    return run


def test_cost_ranks_like_a_speed_at_each_runs_own_price():
    slow, fast, near = priced("slow", 10, 0.1), priced("fast", 1, 4), priced("near", 5, 0.201)
    assert verdicts([slow, fast, near], "cost_per_million") == [(slow.id, "tie"), (near.id, "tie"), (fast.id, "")]
    best, other = rank([slow, fast], "cost_per_million").rows
    assert (best.verdict, other.speed_up.value) == ("winner", pytest.approx(10))


def test_a_run_that_reused_rows_has_no_cost_to_rank():
    runs = [job_of("a", cost_per_million=5), job_of("b", update=True, reused=999, cost_per_million=0.1)]
    assert [(row.rank, row.verdict) for row in rank(runs, "cost_per_million").rows] == [(1, ""), (0, "")]


def test_an_objective_that_a_table_lacks_is_named():
    runs = [right_on(job_of("a"), first_right(9)), job_of("b", data="others"), job_of("c", data="others")]
    lines = [line for line in rank(runs, "accuracy").headlines if line.startswith("No run")]
    assert lines == [
        "No run for data.sha256=others measured the objective accuracy, so the ranking is by throughput_per_s."
    ]


@pytest.mark.parametrize(("name", "hint"), [("througput", "'throughput_per_s'"), ("accuracy", "Choose"), ("", "''")])
def test_the_command_refuses_an_objective_that_no_run_has(name, hint, capsys):
    job_of("a")
    assert main(["report", "runs", f"--objective={name}"]) == 2
    assert hint in capsys.readouterr().err
