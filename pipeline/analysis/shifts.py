"""Whether a figure has moved beyond the spread of the runs before it. docs/history.md gives the method's rates."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import NormalDist, median
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis.speed import BRIEF_S, Speed
from pipeline.records.past import OTHER_LABELS

FEWEST_RUNS, MOST_RUNS = 3, 20
#: After this many runs in a row have moved the same way, they are what is usual.
LASTING = 3
#: How far back to look for runs of a like size.
LOOK_BACK = 100
#: The smallest ratio of speeds that counts, and the same for a job that took under a second.
SPEED_FLOOR, BRIEF_SPEED_FLOOR = 1.15, 1.5
#: The smallest change of a share that counts: on the arcsine scale, which is 5 points at 50%, and as a share.
ANGLE_FLOOR, SHARE_FLOOR = 0.1, 0.01
#: The chance that sampling alone moves any of a run's labels.
SAMPLING_ALARMS = 0.002

Point = TypeVar("Point")
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Shift:
    """A figure beside what is usual for it."""

    #: A speed metric, or a label.
    name: str
    value: float
    usual: float
    low: float
    high: float

    @property
    def has_moved(self) -> bool:
        return not self.low <= self.value <= self.high


@dataclass(frozen=True)
class Verdict:
    #: How many earlier runs it rests on. With fewer than `FEWEST_RUNS`, nothing was judged.
    earlier: int
    #: A speed always has its one. Of labels only those that moved are here, the furthest first.
    shifts: list[Shift] = field(default_factory=list)

    @property
    def is_judged(self) -> bool:
        return self.earlier >= FEWEST_RUNS

    @property
    def moved(self) -> list[Shift]:
        return [shift for shift in self.shifts if shift.has_moved]


def judge_speeds(speeds: Sequence[Speed | None]) -> list[Verdict | None]:
    """A verdict on each run, oldest first, against the runs before it."""
    return _in_turn(speeds, _judge_speed)


def judge_shares(counts: Sequence[Mapping[str, float]]) -> list[Verdict | None]:
    columns = {label: place for place, label in enumerate(dict.fromkeys(label for own in counts for label in own))}
    points = [np.zeros(len(columns)) if own else None for own in counts]
    for own, point in zip(counts, points, strict=True):
        if point is not None:
            point[[columns[label] for label in own]] = list(own.values())
    return _in_turn(points, functools.partial(_judge_shares, list(columns), columns.get(OTHER_LABELS)))


def _in_turn(points: Sequence[Point | None], judge: Callable[[Point, list[Point]], Verdict]) -> list[Verdict | None]:
    usual: list[Point] = []
    # Runs that moved are held back, so that a shift does not widen the spread that it is judged by.
    streak: list[Point] = []
    ways: set[tuple[str, bool]] = set()
    verdicts: list[Verdict | None] = []
    for point in points:
        verdicts.append(verdict := None if point is None else judge(point, usual))
        if point is None or verdict is None:
            continue
        own = {(shift.name, shift.value > shift.usual) for shift in verdict.moved}
        if verdict.is_judged and not own & ways:
            usual, streak, ways = usual + streak, [], own
        ways &= own if verdict.is_judged else ways
        (streak if own else usual).append(point)
        if len(streak) == LASTING:
            usual, streak, ways = streak, [], set()
        del usual[:-LOOK_BACK]
    return verdicts


def _centre_and_spread(values: Floats) -> tuple[Floats, Floats]:
    """Each column's median, and the root mean square distance from it, less the furthest quarter of the rows."""
    runs, ordered = len(values), np.sort(values, axis=0)
    centre = (ordered[(runs - 1) // 2] + ordered[runs // 2]) / 2
    kept = runs - max(1, runs // 4)
    return centre, np.sqrt(np.sort((values - centre) ** 2, axis=0)[:kept].sum(axis=0) / (kept - 1))


def _spreads_allowed(runs: int) -> float:
    """Fitted by simulation. The trimmed spread is about 0.6 standard deviations, and less sure the fewer the runs."""
    return 5 + 6 / (runs - 2)


def _judge_speed(speed: Speed, before: list[Speed]) -> Verdict:
    alike = (each.value for each in reversed(before) if each.metric == speed.metric and speed.compares_with(each))
    values = list(islice(alike, MOST_RUNS))
    if speed.is_too_little or len(values) < FEWEST_RUNS:
        return Verdict(0 if speed.is_too_little else len(values))
    centre, spread = map(float, _centre_and_spread(np.log(values)))
    floor = BRIEF_SPEED_FLOOR if speed.seconds < BRIEF_S else SPEED_FLOOR
    usual, ratio = math.exp(centre), max(floor, math.exp(min(_spreads_allowed(len(values)) * spread, 20)))
    return Verdict(len(values), [Shift(speed.metric, speed.value, usual, usual / ratio, usual * ratio)])


def _judge_shares(labels: list[str], other: int | None, counts: Floats, before: list[Floats]) -> Verdict:
    if (runs := min(len(before), MOST_RUNS)) < FEWEST_RUNS:
        return Verdict(runs)
    table = np.array([*before[-runs:], counts])
    totals, is_known = table.sum(axis=1, keepdims=True), table.sum(axis=0) > 0
    if other is not None:
        # Where rare labels were counted together, one that is missing may have been as common as the rarest named.
        rarest = np.where(table > 0, table, np.inf).min(axis=1, keepdims=True)
        table = np.where((table == 0) & (table[:, [other]] > 0), rarest, table)
        is_known[other] = False
    if not (known := np.flatnonzero(is_known)).size:
        return Verdict(runs)
    # Anscombe's transform, after which sampling has a variance of 1 / total, whatever the share.
    angles = 2 * np.arcsin(np.sqrt((table[:, known] + 3 / 8) / (totals + 3 / 4)))
    centre, spread = _centre_and_spread(angles[:-1])
    earlier_sampling = float(np.mean(1 / totals[:-1]))
    sampling = math.sqrt(1 / totals[-1, 0] + math.pi / 2 * earlier_sampling / runs)
    # A label whose few earlier shares happen to agree takes the spread of all labels, weighted by their shares.
    variance = np.maximum(spread**2, np.average(spread**2, weights=_share(centre)))
    beyond_sampling = np.sqrt(np.maximum(variance - earlier_sampling, 0))
    # The second of two labels moves with the first.
    deviations = _deviations(len(known) if len(known) > 2 else 1)
    limit = deviations * np.hypot(sampling, _spreads_allowed(runs) / _deviations(1) * beyond_sampling)
    limit = np.maximum(limit, ANGLE_FLOOR)
    shifts = []
    for n in np.flatnonzero(abs(angles[-1] - centre) > limit):
        *earlier, share = (table[:, known[n]] / totals[:, 0]).tolist()
        # Back from Anscombe's scale, at this run's total.
        ends = _share(np.clip(centre[n] + np.array([-1, 1]) * limit[n], 0, math.pi))
        low, high = np.clip((ends * (totals[-1, 0] + 3 / 4) - 3 / 8) / totals[-1, 0], 0, 1).tolist()
        if abs(share - median(earlier)) > SHARE_FLOOR:
            shifts.append(Shift(labels[known[n]], share, median(earlier), low, high))
    return Verdict(runs, sorted(shifts, key=lambda shift: (-round(abs(shift.value - shift.usual), 6), -shift.value)))


def _share(angles: Floats) -> Floats:
    return np.sin(angles / 2) ** 2


@functools.cache
def _deviations(labels: int) -> float:
    """Bonferroni's bound, so that many labels raise no more false alarms than two."""
    return NormalDist().inv_cdf(1 - SAMPLING_ALARMS / labels / 2)
