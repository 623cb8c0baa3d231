"""`pipeline runs`."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence

from pipeline.analysis.entries import (
    Cells,
    as_table,
    clipped,
    count,
    entry_of,
    problem_of,
    seconds_of,
    short_model,
    when,
)
from pipeline.analysis.speed import speed_text
from pipeline.analysis.text import figure
from pipeline.cli.past import PAST_FORMAT, Request, past_parser, print_columns
from pipeline.cli.terminal import say, short_path
from pipeline.config.schema import RunConfig
from pipeline.files import user_path
from pipeline.records.run import RunRecord

COLUMNS = ("id", "started", "status", "job", "name", "model", "task", "ran on", "rows", "speed", "seconds", "notes")
NUMERIC = ("rows", "speed", "seconds")
SHOWN_RUNS = 20


def main(arguments: list[str]) -> int:
    places = "folders of runs (default: outputs)"
    request = Request.parse(past_parser("runs", "List past runs, newest first.", places, SHOWN_RUNS), arguments)
    every, where = request.read([user_path(name) for name in request.names])
    matching = request.filters.apply(every)[::-1]
    shown = matching[: request.limit]
    if request.flags.json:
        say(json.dumps({"format": PAST_FORMAT, "total": len(matching), "runs": list(map(entry_of, shown))}))
    elif not shown:
        say(
            f"None of the {len(every):,} runs in {where} passes the filters."
            if every
            else f"There are no runs in {where}."
        )
    else:
        swept = _swept_keys(every)
        print_columns(*as_table([_cells(run, swept[run.sweep_id]) for run in shown], COLUMNS), NUMERIC)
        if len(shown) < len(matching):
            say(f"The newest {len(shown):,} of {len(matching):,} runs. For all of them, add --limit 0.")
        if place := _place_of_ids(shown, request):
            say(f"With these ids, give compare and reproduce {place}.")
    return 0


def _cells(run: RunRecord, swept: set[str]) -> Cells:
    entry, seconds = entry_of(run), seconds_of(run)
    variant = [text for text in run.overrides if text.partition("=")[0] in swept]
    notes = [" ".join([f"sweep {run.sweep_id}", *variant])] if run.sweep_id else []
    notes += [
        f"{run.metrics[f'rows_{what}']:,.0f} {what}" for what in ("reused", "failed") if run.metrics.get(f"rows_{what}")
    ]
    notes += [problem_of(run)]
    cells = {name: clipped(entry[name] or "") for name in ("id", "status", "job", "name")}
    return cells | {
        "started": when(run),
        "model": clipped(short_model(run), 80),
        "task": clipped(" > ".join(step.name for step in run.steps) or entry["task"] or ""),
        "ran on": clipped(" ".join(str(entry[name]) for name in ("engine", "device", "precision") if entry[name])),
        "rows": count(run.metrics.get("rows")) if entry["job"] == "predict" else "",
        "speed": speed_text(run),
        "seconds": "" if seconds is None else figure(seconds),
        "notes": "; ".join(clipped(note, 120) for note in notes if note),
    }


def _swept_keys(runs: Sequence[RunRecord]) -> defaultdict[str | None, set[str]]:
    """For each sweep, the keys whose overrides tell its jobs apart."""
    given, keys = defaultdict(list), defaultdict[str | None, set[str]](set)
    for run in runs:
        if run.sweep_id:
            given[run.sweep_id].append(set(run.overrides))
    for sweep, overrides in given.items():
        keys[sweep] = {text.partition("=")[0] for text in set.union(*overrides) - set.intersection(*overrides)}
    return keys


def _place_of_ids(runs: Sequence[RunRecord], request: Request) -> str | None:
    """What other commands need to find these runs by id, unless it is what this command was given."""
    if not request.names or request.flags.server:
        return None
    roots = {run.folder.parents[1] if run.sweep_id else run.folder.parent for run in runs}
    if roots == {user_path(RunConfig.output_dir)}:
        return None
    return " or ".join(shlex.quote(f"output_dir={short_path(root)}") for root in sorted(roots)[:3])
