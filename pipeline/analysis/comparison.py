"""Is NEW slower than BASE? Cases are matched, and each gets a ratio, a verdict and what differs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pipeline.analysis.figures import (
    AUDIO_RATE,
    ERROR_RATES,
    SCORES,
    Ratio,
    lost_requests,
    process_costs,
    ratio_of,
    speed_metric,
)
from pipeline.analysis.labels import Labels, describe
from pipeline.analysis.reuse import computing_speeds, saved_work
from pipeline.analysis.text import SETTINGS, one_line, shown, times_tokens
from pipeline.config.settings import leaves, settings_of
from pipeline.errors import RequestError
from pipeline.records.run import RunRecord, hardware_of
from pipeline.records.steps import step_summaries

COMPARISON_FORMAT = 1
DEFAULT_THRESHOLD = 0.05
WORST_FIRST = ("slower", "inconclusive", "faster", "same")
NOT_CHOSEN = ("model", "task", "scenario", "executor")

Reader = Callable[[RunRecord], Mapping[str, Any]]


def _by_step(read: Reader) -> Reader:
    def read_steps(run: RunRecord) -> Mapping[str, Any]:
        steps = step_summaries(run)
        return {f"steps.{name}.{key}": value for name in steps for key, value in read(steps[name]).items()} or read(run)

    return read_steps


PARTS: dict[str, Reader] = {
    "config": lambda run: settings_of(run.config),
    "model": _by_step(lambda run: {key: run.model.get(key) for key in ("name", "sha256", "revision")}),
    "data": lambda run: {key: run.data.get(key) for key in ("sha256", "files_sha256", "rows")},
    # What `auto` came to.
    "effective": _by_step(
        lambda run: {k: show(run) for k, show in SETTINGS.items() if k not in NOT_CHOSEN and show(run)}
    ),
    "environment": lambda run: {key: value for key, value in leaves(run.environment) if key != "working_dir"},
}


def verdict_on(ratio: Ratio, threshold: float) -> str:
    """slower, faster or same, if the whole interval lies on one side of the threshold; else inconclusive."""
    if ratio.interval is None:
        return "inconclusive"
    (low, high), limit = ratio.interval, 1 + threshold
    if low > limit:
        return "slower"
    if high < 1 / limit:
        return "faster"
    return "same" if 1 / limit <= low and high <= limit else "inconclusive"


@dataclass(frozen=True)
class Difference:
    part: str
    key: str
    base: str
    new: str


@dataclass
class Case:
    labels: Labels
    #: Each side's finished runs, all of one config.
    base: list[RunRecord]
    new: list[RunRecord]
    #: The ratio from paired processes, where the two sides ran in pairs.
    paired: Ratio | None = None

    @property
    def metric(self) -> str:
        runs = [*self.base, *self.new]
        speeds = any(map(saved_work, runs)) and computing_speeds(runs)
        return speeds[0].metric if speeds else speed_metric(runs)

    @property
    def why_not_timed(self) -> str | None:
        runs = [*self.base, *self.new]
        if (partial := next(filter(saved_work, runs), None)) and not computing_speeds(runs):
            return f"Run {partial.id} reused earlier results, so the two did not do the same work."
        return None

    @property
    def costs(self) -> tuple[list[float], list[float]]:
        if reason := self.why_not_timed:
            raise RequestError(f"{reason} Add --live, which computes every row on both sides.")
        if any(map(saved_work, runs := [*self.base, *self.new])):
            costs = [1 / speed.value for speed in computing_speeds(runs) or ()]
            return costs[: len(self.base)], costs[len(self.base) :]
        base, new = (process_costs(side, self.metric) for side in (self.base, self.new))
        if not (base and new):
            raise RequestError(f"Run {(self.new if base else self.base)[0].id} has no timings. Name one that has.")
        return base, new

    @property
    def ratio(self) -> Ratio:
        """NEW's time over BASE's."""
        return self.paired or ratio_of(*reversed(self.costs))

    @property
    def changed_scores(self) -> list[Difference]:
        """The scores against labels that both sides have, and that differ."""
        base, new = (_by_step(lambda run: run.metrics)(side[-1]) for side in (self.base, self.new))
        shared = [name for name in base if name in new and name.rpartition(".")[2] in (*SCORES, *ERROR_RATES)]
        where = f" for {describe(self.labels)}" if self.labels else ""
        found = (Difference("scores", name + where, f"{base[name]:.5g}", f"{new[name]:.5g}") for name in shared)
        return [each for each in found if each.base != each.new]


@dataclass
class Comparison:
    cases: list[Case]
    threshold: float = DEFAULT_THRESHOLD
    missing: list[Labels] = field(default_factory=list)
    added: list[Labels] = field(default_factory=list)
    #: Cases that broke in NEW, with their errors.
    failed: list[str] = field(default_factory=list)

    def verdict(self, case: Case) -> str:
        verdict = verdict_on(case.ratio, self.threshold)
        # Failed requests flatter their side, so only a verdict against that side holds.
        base, new = (any(map(lost_requests, side)) for side in (case.base, case.new))
        return "inconclusive" if (new and verdict != "slower") or (base and verdict != "faster") else verdict

    @property
    def problems(self) -> list[str]:
        """What broke in NEW: whole runs, and requests of runs that finished."""
        lossy = ((case, run) for case in self.cases for run in case.new if lost_requests(run))
        return [*self.failed, *(f"{describe(case.labels) or run.id}: {one_line(run)}" for case, run in lossy)]

    @property
    def worst(self) -> Case:
        return min(self.cases, key=lambda case: (WORST_FIRST.index(self.verdict(case)), -case.ratio.value))

    @property
    def differences(self) -> list[Difference]:
        found = differences([(case.base[-1], case.new[-1]) for case in self.cases])
        return [*found, *(each for case in self.cases for each in case.changed_scores)]

    @property
    def conclusion(self) -> str:
        worst, verdicts = self.worst, [self.verdict(case) for case in self.cases]
        line = f"{self.verdict(worst)}: NEW takes {worst.ratio} the time of BASE"
        if len(self.cases) > 1:
            counts = ", ".join(f"{verdicts.count(name)} {name}" for name in WORST_FIRST if name in verdicts)
            line += f" for {describe(worst.labels)}; in all, {counts}"
        return f"{line}. The threshold is {self.threshold * 100:g}%."

    def require_one_machine(self) -> None:
        runs = (run for case in self.cases for run in (*case.base, *case.new))
        if len(machines := dict.fromkeys(hardware_of(run.environment) for run in runs)) > 1:
            raise RequestError(
                f"These runs had different hardware ({'; '.join(machines)}), so their timings say little about "
                "the change. Run both here with --live, or add --allow-different-hardware."
            )

    def to_dict(self) -> dict[str, Any]:
        def figures(case: Case) -> dict[str, Any]:
            return {"ratio": case.ratio.value, "interval": case.ratio.interval, "verdict": self.verdict(case)}

        cases = [
            {"settings": case.labels, **figures(case), "metric": case.metric}
            | {"base": [run.id for run in case.base], "new": [run.id for run in case.new]}
            | {"processes": [len(side) for side in case.costs]}
            for case in self.cases
        ]
        lists = {"missing": self.missing, "added": self.added, "failed": self.problems}
        head = {"format": COMPARISON_FORMAT, **figures(self.worst), "threshold": self.threshold}
        return {**head, "cases": cases, **lists, "differences": list(map(asdict, self.differences))}


def match_cases(base: Sequence[RunRecord], new: Sequence[RunRecord], threshold: float) -> Comparison:
    """Pair runs into cases, named by the settings that vary inside a side. What differs between sides is the change."""
    settings = [[settings_of(run.config) for run in side] for side in (base, new)]
    every = dict.fromkeys(key for side in settings for each in side for key in each)
    keys = [key for key in every if any(len({shown(each.get(key)) for each in side}) > 1 for side in settings)]
    # Against a side that spells a value out, `auto` counts as what it came to.
    spelt_out = [key for key in keys if not all(any(each.get(key) == "auto" for each in side) for side in settings)]
    before, after = (_by_case(side, keys, spelt_out) for side in (base, new))
    comparison = Comparison([], threshold)
    for values in before | after:
        labels = dict(zip(keys, values, strict=True))
        old, latest = _comparable(before[values]), _comparable(after[values])
        if old and latest and times_tokens(old[-1]) != times_tokens(latest[-1]):
            raise RequestError(
                f"Of the runs {old[-1].id} and {latest[-1].id}, one generates text and the other does not, so their "
                "timings do not compare. Give both the same task: tensors or generate."
            )
        if old and latest and not _have_one_pace(old[-1], latest[-1]):
            raise RequestError(
                f"The runs {old[-1].id} and {latest[-1].id} have the tasks {old[-1].task.get('name')} and "
                f"{latest[-1].task.get('name')}, so their timings do not compare. Name two runs of one task."
            )
        if old and latest:
            comparison.cases.append(Case(labels, old, latest))
        elif broken := [run for run in after[values] if not latest and run.status != "skipped"]:
            comparison.failed.append(f"{describe(labels) or broken[-1].id}: {one_line(broken[-1])}")
        elif old or latest:
            (comparison.missing if old else comparison.added).append(labels)
    return comparison


def _have_one_pace(old: RunRecord, new: RunRecord) -> bool:
    """Speech is timed by its audio, of which an update may have computed none."""
    if (saved_work(old) or saved_work(new)) and old.task.name == new.task.name:
        return True
    return len({AUDIO_RATE in run.metrics and run.task.name for run in (old, new)}) == 1


def _by_case(
    runs: Sequence[RunRecord], keys: list[str], spelt_out: list[str]
) -> dict[tuple[str, ...], list[RunRecord]]:
    cases = defaultdict(list)
    for run in runs:
        asked = settings_of(run.config)
        asked |= {key: SETTINGS[key](run) for key in spelt_out if key in SETTINGS and asked.get(key) == "auto"}
        cases[tuple(shown(asked.get(key)) for key in keys)].append(run)
    return cases


def _comparable(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """The finished repeats of a case that can be pooled: those whose model and data are the last one's."""
    finished = [run for run in runs if run.status == "finished"]
    alike = [run for run in finished if run.digests() == finished[-1].digests()]
    return [run for run in alike if not saved_work(run)] or alike[-1:]


def differences(pairs: Sequence[tuple[RunRecord, RunRecord]]) -> list[Difference]:
    found = []
    for base, new in pairs:
        for part, read in PARTS.items():
            before, after = read(base), read(new)
            for key in {**before, **after}:
                if before.get(key) != after.get(key):
                    found.append(Difference(part, key, *_contrast(key, before.get(key), after.get(key))))
    asked = {(each.key, each.base, each.new) for each in found if each.part == "config"}
    return [d for d in dict.fromkeys(found) if d.part != "effective" or (d.key, d.base, d.new) not in asked]


def _contrast(key: str, base: Any, new: Any) -> tuple[str, str]:
    if key == "cpu_flags" and base and new:
        return " ".join(sorted({*base} - {*new})), " ".join(sorted({*new} - {*base}))
    return shown(base), shown(new)
