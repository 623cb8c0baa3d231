"""From runs to a decision: like is ranked with like, and a tie is called a tie."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.analysis import figures
from pipeline.analysis.figures import AUDIO_RATE, DECODE_RATE, FIRST_TOKEN, LATENCY, MAX_LOAD, THROUGHPUT, Ratio
from pipeline.analysis.labels import PHASE, Labels, describe, label, label_unfinished
from pipeline.analysis.reuse import as_ranked, saved_work
from pipeline.analysis.text import ENCODER_S, figure, figures_for, goes_by_tokens, metric, one_line
from pipeline.config.settings import OF_A_STEP
from pipeline.records.run import RunRecord

TABLE_SCORES = {name: header for name, header in figures.SCORES.items() if name != "macro_f1"}
TABLE_FIGURES = (
    *("p50 ms", "p99 ms", "rows/s", "peak MB", "device MB", "mJ/row", "parity"),
    *TABLE_SCORES.values(),
    *("max load/s", "offered/s", "mean batch", "LoadGen"),
    *("TTFT ms", "TTFT p99", "tokens/s", "TPOT p99", "out tokens/s", "agreement", "perplexity"),
    *("audio s/s", "WER", "failed requests"),
)
TABLE_METRICS = (
    *(LATENCY, THROUGHPUT, MAX_LOAD, "latency_p99_ms", "peak_rss_mb", "peak_device_mb", "energy_per_row_mj"),
    *TABLE_SCORES,
    *("ttft_ms", "tokens_per_s", "tpot_p99_ms", "token_agreement", "perplexity", AUDIO_RATE, "wer"),
)
NAMED_TIES = 3
#: The label of a group whose runs have no speed to rank.
REUSED = {"rows": "reused"}


@dataclass
class Row:
    run: RunRecord
    labels: Labels
    rank: int = 0
    #: One of winner, tie, leads (with too few processes to tell), failures, or empty.
    verdict: str = ""
    speed_up: Ratio | None = None
    is_baseline: bool = False
    #: Whether it is on the Pareto front: no other run has both a lower latency and a higher throughput.
    on_front: bool = False
    #: The name of its front. Runs of other models, inputs or hardware have fronts of their own.
    front: str = ""

    @property
    def name(self) -> str:
        return describe(self.labels) or self.run.id

    @property
    def problem(self) -> str:
        return one_line(self.run) if self.run.error else self.run.status


@dataclass
class Group:
    """Runs that did the same work on the same hardware, best first."""

    labels: Labels
    objective: str
    rows: list[Row]

    def table(self) -> tuple[list[str], list[list[str]], list[str]]:
        """Headers, cells, and the headers of the numeric columns."""
        runs = [row.run for row in self.rows]
        columns = figures_for(runs, TABLE_FIGURES)
        # A score that only one step has is shown under its plain name.
        of_steps = (name for run in runs for name in run.metrics if OF_A_STEP.sub("", name) not in run.metrics)
        columns |= {name: metric(name) for name in of_steps}
        is_shown = self.objective in TABLE_METRICS and (self.objective != THROUGHPUT or "rows/s" in columns)
        if not is_shown and any(self.objective in run.metrics for run in runs):
            columns[self.objective] = metric(self.objective)
        settings = [key for key in self.rows[0].labels if len({row.labels[key] for row in self.rows}) > 1]
        cells = []
        for row in self.rows:
            names = [row.labels[key] for key in settings] or [row.run.id]
            speed_up = "baseline" if row.is_baseline else str(row.speed_up or "-")
            shown = (show(row.run) for show in columns.values())
            cells.append([str(row.rank or "-"), *names, *shown, speed_up, row.verdict])
        headers = ["#", *(settings or ["run"]), *columns, "speed-up (95%)", "verdict"]
        return headers, cells, ["#", *columns, "speed-up (95%)"]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [describe(self.labels), f"by {self.objective}"]))


@dataclass
class Report:
    shared: Labels = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    unfinished: list[Row] = field(default_factory=list)
    headlines: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    def warnings(self) -> list[str]:
        return [f"{row.name}: {text}" for row in (*self.rows, *self.unfinished) for text in row.run.warnings]

    def main_warnings(self) -> list[str]:
        """One warning of each kind, as told by its first words, and how many more runs have it."""
        kinds = defaultdict(list)
        for row in (*self.rows, *self.unfinished):
            for text in row.run.warnings:
                kinds[re.split("[:.]", text)[0]].append(f"{row.name}: {text}")
        return [first + (f" (And {len(rest)} more like it.)" if rest else "") for first, *rest in kinds.values()]


def rank(runs: Sequence[RunRecord], objective: str | None = None, notes: Sequence[str] = ()) -> Report:
    """Group and rank the runs. `notes` stand in place of the report's own headlines."""
    pairs = zip(runs, label_unfinished(runs), strict=True)
    report = Report(unfinished=[Row(run, labels) for run, labels in pairs if run.status != "finished"])
    if finished := [as_ranked(run) for run in runs if run.status == "finished"]:
        report.shared, own = label(finished)
        rows = [Row(run, labels) for run, labels in zip(finished, own, strict=True)]
        is_by_speed = any(figures.is_speed(objective or figures.objective_of(run)) for run in finished)
        report.groups = [_ranked(*group, objective) for group in _grouped(rows, objective, is_by_speed)]
        report.groups.sort(key=lambda group: group.labels.get(PHASE) == "search")
        for labels, members in _grouped(rows, THROUGHPUT, is_by_speed):
            _mark_front(members, describe(labels))
            # The best of many short trials was partly lucky.
            if labels.get(PHASE) != "search":
                report.headlines += _headlines(labels, members, objective)
        if is_by_speed and (count := sum(map(saved_work, finished))):
            report.headlines.append(
                f"Runs that reused earlier results, and are not ranked on speed: {count}. "
                "To time all rows, run them with job.overwrite=true in place of job.update."
            )
    report.headlines = list(notes) or report.headlines
    return report


def _grouped(rows: list[Row], objective: str | None, is_by_speed: bool) -> list[tuple[Labels, list[Row]]]:
    """Groups like with like: by model, input and a latency's batch size, unless nothing is then left to compare."""
    columns = list(rows[0].labels)
    keys = [key for key in columns if key in (PHASE, "hardware", "job", "job.scenario")]
    work = [key for key in columns if _is_of_the_work(OF_A_STEP.sub("", key))]
    if any((objective or figures.objective_of(row.run)).startswith(("latency", "ttft", "tpot")) for row in rows):
        # A server's batch size is a way to meet the load, and not the work itself.
        is_served = all(row.run.scenario.get("name") == "server" for row in rows)
        loads = ("job.target_qps", "job.latency_bound_ms") if is_served else ("batch_size",)
        work += [key for key in columns if key in loads]

    def split(keys: list[str]) -> dict[tuple[object, ...], list[Row]]:
        groups = defaultdict(list)
        for row in rows:
            generates = "perplexity" in row.run.metrics or row.run.task.get("name") == "generate"
            kind = ("output" in row.run.data, generates, MAX_LOAD in row.run.metrics)
            speech = AUDIO_RATE in row.run.metrics and row.run.task.get("name")
            chain = tuple(step.name for step in row.run.steps)
            groups[
                *kind, speech, chain, is_by_speed and saved_work(row.run), *(row.labels[key] for key in keys)
            ].append(row)
        return groups

    for key in work:
        if len(split([*keys, key])) < len(rows):
            keys.append(key)

    def labels_of(row: Row) -> Labels:
        return {key: row.labels[key] for key in keys} | (REUSED if is_by_speed and saved_work(row.run) else {})

    return [(labels_of(members[0]), members) for members in split(keys).values()]


def _is_of_the_work(key: str) -> bool:
    return (key == "model" or key.startswith(("model.", "data.", "task.", "where."))) and not key.startswith(ENCODER_S)


def _ranked(labels: Labels, rows: list[Row], wanted: str | None) -> Group:
    runs = [row.run for row in rows]
    objective = _objective(runs, wanted)
    if REUSED.items() <= labels.items() and figures.is_speed(objective):
        return Group(labels, objective, rows)
    speed = figures.speed_metric(runs, objective)
    baseline = figures.process_costs(runs[:1], speed)
    rows[0].is_baseline = not saved_work(runs[0])
    for row in rows[1:]:
        if (
            baseline
            and not any(map(figures.lost_requests, (runs[0], row.run)))
            and (costs := figures.process_costs([row.run], speed))
        ):
            row.speed_up = figures.ratio_of(baseline, costs)
    ordered = _best_first(rows, objective)
    for position, row in enumerate(ordered, start=1):
        row.rank, row.verdict = position, "failures" if figures.lost_requests(row.run) else ""
    if len(rows) > 1 and _may_win(ordered[0], objective):
        leaders, verdict = _leaders(ordered, objective)
        for row in leaders:
            row.rank, row.verdict = 1, verdict
    return Group(labels, objective, sorted(ordered, key=lambda row: row.rank))


def _objective(runs: Sequence[RunRecord], wanted: str | None) -> str:
    objective = wanted or figures.in_place_of_latency(runs, figures.objective_of(runs[0]))
    return objective if any(objective in run.metrics for run in runs) else figures.speed_metric(runs)


def _best_first(rows: Sequence[Row], objective: str) -> list[Row]:
    sign = -1 if figures.higher_is_better(objective) else 1
    return sorted(rows, key=lambda row: (not _may_win(row, objective), sign * row.run.metrics.get(objective, 0)))


def _may_win(row: Row, objective: str) -> bool:
    return objective in row.run.metrics and not figures.lost_requests(row.run)


def _leaders(ordered: Sequence[Row], objective: str) -> tuple[list[Row], str]:
    """The first run, and each one that it has not been shown to beat."""
    first, *others = (row for row in ordered if _may_win(row, objective))
    if not figures.is_speed(objective):
        equal = [row for row in others if row.run.metrics[objective] == first.run.metrics[objective]]
        return [first, *equal], "tie" if equal else "winner"
    best = figures.process_costs([first.run], objective)
    ratios = [figures.ratio_of(figures.process_costs([row.run], objective), best) for row in others]
    tied = [row for row, ratio in zip(others, ratios, strict=True) if ratio.interval and ratio.interval[0] <= 1]
    return [first, *tied], "tie" if tied else "winner" if not ratios or ratios[0].interval else "leads"


def _mark_front(rows: Sequence[Row], name: str) -> None:
    timed = [row for row in rows if _may_win(row, LATENCY) and _may_win(row, THROUGHPUT)]
    highest = 0.0
    for row in sorted(timed, key=lambda row: (row.run.metrics[LATENCY], -row.run.metrics[THROUGHPUT])):
        row.on_front, row.front = row.run.metrics[THROUGHPUT] > highest, name
        highest = max(highest, row.run.metrics[THROUGHPUT])


def _headlines(labels: Labels, rows: list[Row], wanted: str | None) -> list[str]:
    objective = _objective([row.run for row in rows], wanted)
    # Where the batch differs, the quickest call and the most rows a second are different questions.
    loads = {(row.run.engine.get("batch_size"), row.run.engine.get("streams")) for row in rows}
    rate = AUDIO_RATE if AUDIO_RATE in rows[0].run.metrics else THROUGHPUT
    lines, further = [], [LATENCY, rate] if len(loads) > 1 and not rows[0].run.scenario else []
    for name in dict.fromkeys([objective, *([DECODE_RATE, FIRST_TOKEN] if goes_by_tokens(rows[0].run) else further)]):
        if len(rows) < 2 or not any(_may_win(row, name) for row in rows):
            continue
        leaders, verdict = _leaders(_best_first(rows, name), name)
        names = [describe({k: v for k, v in row.labels.items() if k not in labels}) or row.run.id for row in leaders]
        more = f"; and {len(names) - NAMED_TIES} more" if len(names) > NAMED_TIES else ""
        ending = {
            "winner": f"the winner is {names[0]}",
            "tie": f"a tie between {'; '.join(names[:NAMED_TIES])}{more}",
            "leads": f"{names[0]} leads, but one process a run cannot tell a win from a tie",
        }[verdict]
        where = f" for {describe(labels)}" if labels else ""
        lines.append(f"Best {name}{where} ({figure(leaders[0].run.metrics[name])}): {ending}.")
    return lines
