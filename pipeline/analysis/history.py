"""One job over time: each run's figures, what changed before it, and whether it moved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from pipeline.analysis.changes import Change, changes_of
from pipeline.analysis.entries import clipped, short_model
from pipeline.analysis.same_job import Jobs, Traits
from pipeline.analysis.shifts import Shift, Verdict, judge_shares, judge_speeds
from pipeline.analysis.speed import Part, Speed, benchmark_metrics, benchmark_speed, predict_speeds
from pipeline.records.past import at, job_of, name_of
from pipeline.records.run import RunRecord

#: A report draws the jobs that ran last.
REPORTED_JOBS = 4


@dataclass
class Figures:
    """Those of a whole run, or of one step of a chain."""

    step: str | None
    status: str
    metrics: Mapping[str, float]
    label_counts: Mapping[str, float]
    speed: Speed | None = None
    #: None where there is no such figure to judge.
    speed_verdict: Verdict | None = None
    label_verdict: Verdict | None = None

    @property
    def moved(self) -> list[tuple[str, Shift]]:
        verdicts = {"speed": self.speed_verdict, "label": self.label_verdict}
        return [(what, shift) for what, verdict in verdicts.items() if verdict for shift in verdict.moved]


@dataclass
class Point:
    run: RunRecord
    changes: list[Change]
    #: The whole run's first, then each step's.
    parts: list[Figures] = field(default_factory=list)

    @property
    def has_moved(self) -> bool:
        return any(part.moved for part in self.parts)


@dataclass
class History:
    title: str
    #: Oldest first.
    points: list[Point]

    @property
    def newest(self) -> Point | None:
        """The run that the verdict is on. One that is still going has no figures yet."""
        return next((point for point in reversed(self.points) if point.run.status != "running"), None)


def history_of(run: RunRecord, runs: Sequence[RunRecord]) -> History:
    """The history of this run's job, among `runs`, which are oldest first."""
    jobs = Jobs(runs)
    return _history(jobs, jobs.like(run))


def histories_in(runs: Sequence[RunRecord]) -> list[History]:
    """For a report: the jobs that have finished more than once. One sweep is a comparison, and has no history."""
    if len({run.sweep_id or run.id for run in runs}) < 2:
        return []
    jobs = Jobs(runs)
    repeated = (own for own in jobs if sum(each.run.status == "finished" for each in own) > 1)
    return [_history(jobs, own) for own in islice(repeated, REPORTED_JOBS)]


def _history(jobs: Jobs, traits: Sequence[Traits]) -> History:
    runs = [each.run for each in traits]
    points = [Point(run, changes) for run, changes in zip(runs, changes_of(traits), strict=True)]
    for step in (None, *dict.fromkeys(step.name for run in reversed(runs) for step in run.steps)):
        found = [(point, part) for point in points if (part := _part(point.run, step))]
        figures = [Figures(step, str(part.get("status")), part["metrics"], part["label_counts"]) for _, part in found]
        for (point, _), own in zip(found, figures, strict=True):
            point.parts.append(own)
        done = [
            (point.run, part, own)
            for (point, part), own in zip(found, figures, strict=True)
            if own.status == "finished"
        ]
        if done:
            _judge(*zip(*done, strict=True))
    return History(_title(runs, jobs.variant_of(traits[-1])), points)


def _part(run: RunRecord, step: str | None) -> Part | None:
    return vars(run) if step is None else next((each for each in run.steps if each.name == step), None)


def _judge(runs: Sequence[RunRecord], parts: Sequence[Part], figures: Sequence[Figures]) -> None:
    if job_of(runs[-1]) == "predict":
        speeds, *further = [predict_speeds(parts)]
    else:
        speeds, *further = [[benchmark_speed(run, metric) for run in runs] for metric in benchmark_metrics(runs)]
    verdicts = judge_speeds(speeds), judge_shares([own.label_counts for own in figures])
    for own, speed, on_speed, on_labels in zip(figures, speeds, *verdicts, strict=True):
        own.speed, own.speed_verdict, own.label_verdict = speed, on_speed, on_labels
    for others in further:
        for own, verdict in zip(figures, judge_speeds(others), strict=True):
            if verdict and own.speed_verdict and not own.speed_verdict.moved:
                own.speed_verdict.shifts.extend(verdict.moved)


def _title(runs: Sequence[RunRecord], variant: str) -> str:
    run = next((run for run in reversed(runs) if run.status == "finished"), runs[-1])
    source, output = at(run.config, "data", "path"), at(run.config, "job", "output")
    words = [f"{clipped(name)}:" if (name := name_of(run)) else "", job_of(run), f"with {short_model(run)}"]
    words += [f"on {clipped(source, 60)}" if source else "", f"to {clipped(output, 60)}" if output else ""]
    return clipped(" ".join([*words, f"({clipped(variant, 100)})" if variant else ""]), 500)
