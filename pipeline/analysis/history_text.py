"""A history as a table, as sentences, and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, starmap
from typing import Any

from pipeline.analysis.changes import Change
from pipeline.analysis.entries import Cells, as_table, clipped, count, entry_of, problem_of, when
from pipeline.analysis.figures import SCORES, higher_is_better
from pipeline.analysis.history import Figures, History, Point
from pipeline.analysis.shifts import FEWEST_RUNS, Shift, Verdict
from pipeline.analysis.speed import BRIEF_S, UNITS, rows_computed
from pipeline.analysis.text import figure
from pipeline.records.past import job_of

QUALITY = {**SCORES, "wer": "WER", "cer": "CER", "perplexity": "perplexity"}
NUMERIC = ("rows", "computed", "reused", "failed", "speed", "peak MB", *QUALITY.values())
COLUMNS = ("id", "started", "status", *NUMERIC, "top label", "marks")
#: How many changes of a kind, or labels that moved, a cell names.
NAMED = 2
EXPLAINED = 6
OPENINGS = {
    "moved": "moved beyond the usual spread.",
    "usual": "is within the usual spread.",
    "unjudged": "is not judged.",
}


def table_of(points: Sequence[Point]) -> tuple[list[str], list[list[str]]]:
    """A line for each run, and under a chain one for each step."""
    rows = []
    for point in points:
        run, (whole, *steps) = point.run, point.parts
        rows.append(
            {"id": clipped(run.id), "started": when(run), **_cells(whole, job_of(run) == "predict", point.changes)}
        )
        rows += [{"id": f"  {clipped(step.step, 24)}", **_cells(step, True)} for step in steps]
    if all(row["status"] == "finished" for row in rows):
        rows = [row | {"status": ""} for row in rows]
    if not any(row.get("reused", "") not in ("", "0") or row.get("computed") != row.get("rows") for row in rows):
        rows = [row | {"computed": "", "reused": ""} for row in rows]
    return as_table(rows, COLUMNS)


def _cells(part: Figures, is_predict: bool, changes: Sequence[Change] = ()) -> Cells:
    metrics, counts = part.metrics, part.label_counts
    cells = {header: f"{metrics[name]:.3f}" for name, header in QUALITY.items() if name in metrics}
    if is_predict:
        cells |= {"rows": count(metrics.get("rows")), "reused": count(metrics.get("rows_reused"))}
        cells |= {"computed": count(rows_computed(metrics))}
    if top := max(counts, key=counts.__getitem__, default=None):
        cells["top label"] = f"{clipped(top, 20)} {counts[top] / sum(counts.values()):.0%}"
    marks = {"MOVED": moved_text(part), "changed": changes_text(changes)}
    return cells | {
        "status": clipped(part.status),
        "failed": count(metrics.get("rows_failed")),
        "speed": str(part.speed) if part.speed and not part.speed.is_too_little else "-",
        "peak MB": figure(metrics.get("peak_rss_mb")),
        "marks": "; ".join(f"{word}: {text}" for word, text in marks.items() if text),
    }


def moved_text(part: Figures) -> str:
    speeds = [_speed_change(shift) for what, shift in part.moved if what == "speed"]
    labels = [
        f"{clipped(s.name, 20)} {_percent(s.usual)} -> {_percent(s.value)}" for what, s in part.moved if what == "label"
    ]
    # The second of two labels says nothing new.
    return ", ".join([*speeds, *(labels[:1] if len(part.label_counts) <= 2 else _some(labels))])


def changes_text(changes: Sequence[Change]) -> str:
    kinds = []
    for kind, group in groupby(changes, lambda change: change.kind):
        own = list(group)
        # A new count of rows, or a revision, says more than the hash that goes with it.
        named = [change for change in own if not change.key.endswith("sha256")] if kind == "input" else own
        details = ", ".join(_some([_change_text(change) for change in named]))
        kinds.append(f"{kind} ({details})" if details else kind)
    return ", ".join(kinds)


def _change_text(change: Change) -> str:
    is_hash = change.key.endswith(("sha256", "revision"))
    before, after = (clipped(text[:8] if is_hash else text, 32) for text in (change.before, change.after))
    return f"{clipped(change.key.removeprefix('steps.'), 32)} {before} -> {after}"


def _some(texts: Sequence[str]) -> list[str]:
    return [*texts[:NAMED], *([f"{len(texts) - NAMED} more"] if len(texts) > NAMED else [])]


def _speed_change(shift: Shift) -> str:
    is_faster = (shift.value > shift.usual) == higher_is_better(shift.name)
    return f"{max(shift.value / shift.usual, shift.usual / shift.value):.2f}x {'faster' if is_faster else 'slower'}"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def verdict_of(history: History) -> str:
    """One of moved, usual, unjudged, or failed for any run that did not finish."""
    if (point := history.newest) and point.run.status != "finished":
        return "failed"
    verdicts = [
        verdict for part in (point.parts if point else ()) for verdict in (part.speed_verdict, part.label_verdict)
    ]
    return "moved" if point and point.has_moved else "usual" if any(v and v.is_judged for v in verdicts) else "unjudged"


def conclusion_of(history: History) -> list[str]:
    last, point = history.points[-1], history.newest
    lines = [] if point is last else [f"Run {clipped(last.run.id)} is still running."]
    if point is None:
        return lines
    newest = f"The newest run{'' if point is last else ' to end'}, {clipped(point.run.id)},"
    if point.run.status != "finished":
        return [*lines, clipped(f"{newest} did not finish ({point.run.status}). {problem_of(point.run)}", 400)]
    earlier = sum(each.run.status == "finished" for each in history.points) - 1
    if (verdict := verdict_of(history)) == "unjudged" and earlier < FEWEST_RUNS:
        return [*lines, f"{newest} is not judged: that takes {FEWEST_RUNS} earlier runs, and it has {earlier}."]
    lines.append(f"{newest} {OPENINGS[verdict]}")
    for part in point.parts:
        step = f"Step {clipped(part.step)}: " if part.step else ""
        lines += [step + text for text in (*starmap(_sentence, part.moved[:EXPLAINED]), *_not_judged(part))]
    if point.has_moved and point.changes:
        lines.append(f"Changed since the run before: {changes_text(point.changes)}.")
    return lines


def _sentence(what: str, shift: Shift) -> str:
    if what == "speed":
        usual = f"{figure(shift.usual)} ({figure(shift.low)} to {figure(shift.high)})"
        return f"{_speed_change(shift)}: {figure(shift.value)} {UNITS.get(shift.name, shift.name)}, usually {usual}."
    usual = f"{_percent(shift.usual)} ({_percent(shift.low)} to {_percent(shift.high)})"
    return f"{clipped(shift.name)} has a share of {_percent(shift.value)}, usually {usual}."


def _not_judged(part: Figures) -> list[str]:
    reasons, needs = [], f"takes {FEWEST_RUNS} earlier runs"
    if part.metrics.get("rows_computed") == 0 and part.step is None:
        reasons.append("No verdict on speed: it computed no rows.")
    elif part.speed and part.speed.is_too_little:
        reasons.append(f"No verdict on speed: it computed for under {BRIEF_S:g} s.")
    elif part.speed_verdict and not part.speed_verdict.is_judged:
        alike = " that computed a like number of rows" if math.isfinite(part.speed.rows if part.speed else 0) else ""
        reasons.append(f"No verdict on speed: that {needs}{alike}, and it has {part.speed_verdict.earlier}.")
    if part.label_verdict and not part.label_verdict.is_judged:
        reasons.append(f"No verdict on labels: that {needs}, and it has {part.label_verdict.earlier}.")
    return reasons


def history_entry(history: History, shown: Sequence[Point]) -> dict[str, Any]:
    newest = history.newest
    head = {"job": history.title, "verdict": verdict_of(history), "newest": newest and newest.run.id}
    return head | {"conclusion": conclusion_of(history), "total": len(history.points), "runs": list(map(_entry, shown))}


def _entry(point: Point) -> dict[str, Any]:
    entry, (whole, *steps) = entry_of(point.run), point.parts
    by_name = {step.step: _figures_entry(step) for step in steps}
    entry["steps"] = [step | by_name[step["name"]] for step in entry["steps"]]
    moved = [{"what": what, "step": part.step, **asdict(shift)} for part in point.parts for what, shift in part.moved]
    return entry | _figures_entry(whole) | {"changed": list(map(asdict, point.changes)), "moved": moved}


def _figures_entry(part: Figures) -> dict[str, Any]:
    total, speed = sum(part.label_counts.values()), None
    if part.speed and not part.speed.is_too_little:
        speed = {"metric": part.speed.metric, "value": part.speed.value, **_usual(part.speed_verdict)}
    verdicts = {"speed": part.speed_verdict, "labels": part.label_verdict}
    return {
        "speed": speed,
        "label_shares": {label: own / total for label, own in part.label_counts.items()},
        "judged": [what for what, verdict in verdicts.items() if verdict and verdict.is_judged],
    }


def _usual(verdict: Verdict | None) -> dict[str, float | None]:
    shift = verdict.shifts[0] if verdict and verdict.shifts else None
    return {key: getattr(shift, key, None) for key in ("usual", "low", "high")}
