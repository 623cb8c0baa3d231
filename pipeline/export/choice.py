"""Which run a folder or an id stands for, and whether it has a build to export."""

import logging
from collections.abc import Sequence

from pipeline.analysis.ranking import rank
from pipeline.errors import RequestError
from pipeline.records.run import RunRecord, SweepRecord
from pipeline.records.steps import step_summaries
from pipeline.runs.stored import winner_in

log = logging.getLogger(__name__)

NAMED_JOBS = 8


def choose_run(reference: str, runs: Sequence[RunRecord]) -> RunRecord:
    run = runs[0] if len(runs) == 1 else _winner(reference, runs)
    if run.status != "finished":
        cause = f" ({run.error.message.splitlines()[0].rstrip('.')})" if run.error and run.error.message else ""
        raise RequestError(f"Run {run.id} has the status {run.status}{cause}. Export one that finished.")
    for step, part in (step_summaries(run) or {"": run}).items():
        if part.engine.get("name") == "endpoint":
            who = f"The step '{step}' of run {run.id}" if step else f"Run {run.id}"
            raise RequestError(f"{who} called an endpoint, which has no build to export. Export a local engine's run.")
    return run


def _winner(reference: str, runs: Sequence[RunRecord]) -> RunRecord:
    if len(homes := {run.folder.parent for run in runs}) == 1 and ((home := homes.pop()) / SweepRecord.FILE).is_file():
        winner = winner_in(home)
        if found := next((run for run in runs if run.id == winner), None):
            log.info("The winner of %s is run %s.", reference, found.id)
            return found
        if SweepRecord.load(home).kind == "tune":
            raise RequestError(f"The tuning {reference} has no winner. Tune again, or name one of its trials.")
    # The fastest job of a sweep may be another model, or a less accurate build, so the choice is the user's.
    rows = rank(runs).rows
    jobs = [f"{row.run.id}  {row.name}{f' ({row.verdict})' if row.verdict else ''}" for row in rows[:NAMED_JOBS]]
    more = [f"and {len(rows) - NAMED_JOBS} more: see `pipeline runs {reference}`"] * (len(rows) > NAMED_JOBS)
    ending = "Name one:" if rows else "None of them finished."
    raise RequestError("\n  ".join([f"{reference} holds {len(runs)} runs. {ending}", *jobs, *more]))
