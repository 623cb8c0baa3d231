"""A past run as an entry of a list: the cells and the JSON that `runs` and `history` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import printable
from pipeline.records.past import ABANDONED, at, job_of, model_of, moment, name_of, started_at
from pipeline.records.run import RunRecord

Cells = dict[str, str]


def clipped(value: object, longest: int = 48) -> str:
    """The text on one line, with control characters spelt out, and its middle left out if it is long."""
    text = " ".join(printable(str(value)).split())
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[3 - longest // 2 :]}"


def short_model(run: RunRecord) -> str:
    """In a chain, the models without their owners, so that all fit."""
    names = model_of(run).split(" > ")
    return " > ".join(clipped(name.rpartition("/")[2], 24) for name in names) if names[1:] else clipped(names[0], 60)


def count(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}"


def when(run: RunRecord) -> str:
    return f"{started_at(run):%Y-%m-%d %H:%M}"


def seconds_of(run: RunRecord) -> float | None:
    ended = moment(run.ended)
    return (ended - started_at(run)).total_seconds() if ended else None


def problem_of(run: RunRecord) -> str:
    if run.status == ABANDONED:
        return "Its command ended before it could close the run."
    return f"in {run.error.get('stage')}: {run.error.get('message')}" if run.error else ""


def as_table(rows: Sequence[Mapping[str, str]], order: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Headers and cells, less the columns that no row fills."""
    headers = [header for header in order if any(row.get(header) for row in rows)]
    return headers, [[row.get(header, "") for header in headers] for row in rows]


def entry_of(run: RunRecord) -> dict[str, Any]:
    return {
        "id": run.id,
        "status": run.status,
        "started": run.started,
        "ended": run.ended,
        "job": job_of(run) or None,
        "name": name_of(run),
        **settings_entry(vars(run)),
        "model": model_of(run) or None,
        "input": run.data.get("path") or at(run.config, "data", "path"),
        "output": run.data.get("output") or at(run.config, "job", "output"),
        "steps": [{"name": step.name, "status": step.get("status"), **settings_entry(step)} for step in run.steps],
        "error": run.error and run.error.get("message"),
        "sweep_id": run.sweep_id,
        "run_id": run.run_id,
        "folder": None if run.folder == Path() else str(run.folder),
    }


def settings_entry(part: Mapping[str, Any]) -> dict[str, Any]:
    """What ran, in a run or in one step of it."""
    names = {name: part[name].get("name") for name in ("model", "task", "engine")}
    how = {"device": part["device"].get("resolved"), "precision": part["engine"].get("precision")}
    return {**names, **how, "metrics": part["metrics"]}
