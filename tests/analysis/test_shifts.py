"""The rates that docs/history.md states, by seeded simulation, and the rules around them."""

import numpy as np
import pytest

from pipeline.analysis.shifts import judge_shares, judge_speeds
from pipeline.analysis.speed import Speed

TRIALS = 300
EVEN = [0.5, 0.5]
FIFTY = (ranks := 1 / np.arange(1, 51)) / ranks.sum()


def moved(verdicts):
    return [number for number, verdict in enumerate(verdicts) if verdict and verdict.moved]


def speeds(*values):
    return judge_speeds([Speed("throughput_per_s", value) for value in values])


def speed_alarms(earlier, noise, factor, trials=TRIALS):
    draws = np.random.default_rng(0).lognormal(0, noise, (trials, earlier + 1)) * [*[1] * earlier, factor]
    return np.mean([bool(speeds(*values)[-1].moved) for values in draws])


def share_alarms(earlier, rows, usual, newest, concentration=None, trials=TRIALS):
    random = np.random.default_rng(0)

    def counts(shares):
        shares = random.dirichlet(np.multiply(shares, concentration)) if concentration else shares
        return {str(label): count for label, count in enumerate(random.multinomial(rows, shares).tolist()) if count}

    return np.mean([bool(judge_shares([*map(counts, [*[usual] * earlier, newest])])[-1].moved) for _ in range(trials)])


@pytest.mark.parametrize(("noise", "false_alarms", "power"), [(0.05, 0.01, 0.98), (0.1, 0.04, 0.78)])
def test_half_the_speed_is_found_after_five_runs(noise, false_alarms, power):
    assert speed_alarms(5, noise, 1) <= false_alarms
    assert speed_alarms(5, noise, 0.5) >= power


def test_a_share_that_goes_from_half_to_seven_tenths_is_found():
    assert share_alarms(5, 500, EVEN, [0.7, 0.3]) >= 0.97


@pytest.mark.parametrize(
    ("rows", "shares", "concentration", "most"),
    [(500, EVEN, None, 0.01), (20, EVEN, None, 0.01), (500, FIFTY, None, 0.01), (50_000, EVEN, 300, 0.04)],
)
def test_neither_few_rows_nor_many_labels_nor_daily_variety_raise_alarms(rows, shares, concentration, most):
    assert share_alarms(5, rows, shares, shares, concentration) <= most


def test_three_earlier_runs_give_a_verdict():
    assert [verdict.is_judged for verdict in speeds(100, 100, 10, 100)] == [False, False, False, True]
    assert moved(speeds(100, 102, 99, 50)) == [3]


def test_identical_runs_leave_room_for_a_wobble():
    assert moved(speeds(*[100] * 8, 99, 90, 112, 80, 125)) == [11, 12]
    assert moved(judge_shares([{"a": 10**6, "b": 10**6}] * 5 + [{"a": 1_040_000, "b": 960_000}])) == []


def test_an_earlier_outlier_neither_hides_a_shift_nor_makes_one():
    assert moved(speeds(100, 10, 101, 99, 100, 100, 60)) == [6]
    assert moved(speeds(100, 101, 99, 100, 10, 100, 60)) == [4, 6]


def test_a_lasting_shift_becomes_usual():
    assert moved(speeds(*[100] * 30, *[50] * 10, 100)) == [30, 31, 32, 40]
    assert moved(judge_shares([{"a": 250, "b": 250}] * 6 + [{"a": 400, "b": 100}] * 6)) == [6, 7, 8]


def test_runs_that_move_in_both_directions_are_no_new_usual():
    assert moved(speeds(*[100] * 20, 50, 200, 50, 100)) == [20, 21, 22]


def test_labels_that_appear_and_vanish():
    usual = {"a": 500, "b": 300, "c": 200}
    (*_, verdict) = judge_shares([usual] * 4 + [{"a": 500, "b": 300, "d": 200}])
    assert [(shift.name, shift.usual, shift.value) for shift in verdict.moved] == [("d", 0, 0.2), ("c", 0.2, 0)]


def test_a_rare_label_is_not_judged_by_the_size_of_the_input():
    assert moved(judge_shares([{"a": 10}] * 20 + [{"a": 100_000, "b": 1}])) == []


def test_a_label_counted_among_the_others_has_not_vanished():
    common = {"a": 50_000, "(other)": 40_000}
    assert moved(judge_shares([common | {"b": 2000}] * 4 + [common | {"c": 2000}])) == []
