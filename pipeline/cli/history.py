"""`pipeline history`."""

import json
from collections.abc import Sequence
from pathlib import Path

from pipeline.analysis.history import History, Point, history_of
from pipeline.analysis.history_text import NUMERIC, conclusion_of, history_entry, table_of, verdict_of
from pipeline.cli.past import PAST_FORMAT, Request, past_parser, print_columns
from pipeline.cli.terminal import say, short_path
from pipeline.errors import RequestError
from pipeline.files import replacing, user_path
from pipeline.records.past import ID
from pipeline.records.run import RunRecord, SweepRecord

EXIT_CODES = {"usual": 0, "unjudged": 0, "failed": 1, "moved": 3}
SHOWN_RUNS = 30
DESCRIPTION = (
    "Follow one job over time: that of the newest run that passes the filters, or of the run that you name. Exits with "
    "3 if the job's newest run moved beyond its usual spread, and with 1 if it did not finish."
)


def main(arguments: list[str]) -> int:
    parser = past_parser("history", DESCRIPTION, "a run's id or folder; folders of runs (default: outputs)", SHOWN_RUNS)
    parser.add_argument("--html", metavar="FILE", help="also write a page with charts")
    request = Request.parse(parser, arguments)
    run, runs = _pick(request)
    history = history_of(run, runs)
    passing = [point for point in history.points if request.filters.shows(point.run)]
    shown = passing[-(request.limit or 0) :]
    page = (
        _write_page(history, passing[-(request.flags.limit or 0) :], request.flags.html) if request.flags.html else None
    )
    if request.flags.json:
        say(json.dumps({"format": PAST_FORMAT, **history_entry(history, shown)}))
    else:
        say(f"History of {history.title}")
        print_columns(*table_of(shown), NUMERIC)
        if len(shown) < len(passing):
            say(f"The newest {len(shown):,} of {len(passing):,} runs. For all of them, add --limit 0.")
        if others := len(runs) - len(history.points):
            say(
                f"Runs of other jobs: {others:,}. To follow one, give its id from `pipeline runs`, or --model or --job."
            )
        say("", *conclusion_of(history), *([f"Charts: {short_path(page)}"] if page else []), sep="\n")
    return EXIT_CODES[verdict_of(history)]


def _pick(request: Request) -> tuple[RunRecord, list[RunRecord]]:
    """The run whose job is followed, and all the runs to look among."""
    ids = [name for name in request.names if ID.fullmatch(name) and not user_path(name).exists()]
    folders = [user_path(name) for name in request.names if name not in ids]
    own = _own_folder(folders[0]) if len(folders) == 1 else None
    if len(ids) + bool(own) > 1:
        raise RequestError("A history follows one job. Name one of its runs.")
    runs, where = request.read([_home(own)] if own else folders)
    if own:
        named = [run for run in runs if own in (run.folder, run.folder.parent)]
    else:
        named = [run for run in runs if not ids or ids[0] in (run.id, run.run_id, run.sweep_id)]
    if not named:
        missing = f"No run has the id {ids[0]}" if ids else "There is no run to follow"
        raise RequestError(
            f"{missing} in {own or where}. Say where the runs are with output_dir=PATH or tracking.uri=URI."
        )
    if not (passing := request.filters.apply(named)):
        raise RequestError(f"None of the {len(named):,} runs in {where} passes the filters. See `pipeline runs`.")
    return passing[-1], runs


def _own_folder(place: Path) -> Path | None:
    """The folder, if it is one run's or one sweep's, and so names a job and is not the place of all its runs."""
    names = (RunRecord.FILE, SweepRecord.FILE)
    folder = place.parent if place.name in names else place
    return folder.resolve() if any((folder / name).is_file() for name in names) else None


def _home(folder: Path) -> Path:
    return folder.parents[1] if (folder.parent / SweepRecord.FILE).is_file() else folder.parent


def _write_page(history: History, shown: Sequence[Point], name: str) -> Path:
    from pipeline.analysis.export import as_html
    from pipeline.analysis.history_charts import drawing_of
    from pipeline.analysis.ranking import Report

    text = as_html(Report(), histories=[drawing_of(history, shown)])
    try:
        with replacing(page := user_path(name)) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise RequestError(
            f"Cannot write {name}: {error.strerror}. Give --html a file in a folder that exists."
        ) from error
    return page
