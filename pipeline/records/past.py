"""Many runs' records at once, for listing: each is checked, since one damaged record should not hide the rest."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import Timeout

from pipeline.config.steps import steps_in
from pipeline.errors import RequestError
from pipeline.records.run import RunRecord, Section, folder_lock, is_figure

#: Ours, or MLflow's.
ID = re.compile(r"[0-9a-f]{12}|[0-9a-f]{32}")
#: Shown for a record that says running, and whose command is gone. It is never stored.
ABANDONED = "abandoned"
STATUSES = ("finished", "failed", "killed", "skipped", "running", ABANDONED)
#: In `label_counts`: all labels but the commonest, together.
OTHER_LABELS = "(other)"
STEP_PARTS = ("model", "task", "engine", "device", "metrics", "label_counts")
MAPPINGS = (*STEP_PARTS, "data", "scenario", "config", "environment")
INNER_MAPPINGS = {"config": ("job", "model", "task", "data", "parity", "tracking"), "environment": ("packages",)}


def read_runs(folders: Iterable[Path]) -> tuple[list[RunRecord], list[str]]:
    """The runs in these folders, and why each of the others cannot be read."""
    runs, problems = [], []
    for folder in folders:
        try:
            runs.append(_read(folder))
        except RequestError as error:
            problems.append(str(error))
    return runs, problems


def _read(folder: Path) -> RunRecord:
    run = RunRecord.load(folder)
    if run.status == "running":
        try:
            with folder_lock(folder).acquire(blocking=False):
                # It may have ended since it was read.
                run = RunRecord.load(folder)
                run.status = ABANDONED if run.status == "running" else run.status
        except (Timeout, OSError):
            pass
    return checked(run, str(folder / RunRecord.FILE))


def checked(run: RunRecord, place: str) -> RunRecord:
    """The run, with the types that its readers count on. A metric that is no number is dropped."""
    if part := _damaged_part(run):
        raise RequestError(f"{place} is damaged: its '{part}' is not what a run writes. Restore the file.")
    for step in run.steps:
        step.update({name: Section() for name in STEP_PARTS if not step.get(name)})
    for own in (vars(run), *run.steps):
        own["metrics"] = Section({name: value for name, value in own["metrics"].items() if is_figure(value)})
        counts = own["label_counts"].items()
        own["label_counts"] = Section({label: count for label, count in counts if is_figure(count) and count > 0})
    return run


def _damaged_part(run: RunRecord) -> str | None:
    for name in MAPPINGS:
        if not isinstance(part := getattr(run, name), dict):
            return name
        if not all(isinstance(part.get(inner, {}), dict) for inner in INNER_MAPPINGS.get(name, ())):
            return name
    is_sound = {
        "id": isinstance(run.id, str),
        "sweep_id": isinstance(run.sweep_id, str | None),
        "status": isinstance(run.status, str),
        "error": isinstance(run.error, dict | None),
        "started": moment(run.started) is not None,
        "overrides": isinstance(run.overrides, list) and all(isinstance(text, str) for text in run.overrides),
        "config": all(isinstance(at(part, "_target_"), str | None) for part in run.config.values()),
        "environment": _are_named(run.environment.get("gpus", [])),
        "steps": _are_named(run.steps)
        and all(isinstance(step.get(name) or {}, dict) for step in run.steps for name in STEP_PARTS),
    }
    return next((name for name, sound in is_sound.items() if not sound), None)


def _are_named(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(at(each, "name"), str) for each in value)


def moment(text: Any) -> datetime | None:
    """A record's time, in this machine's zone."""
    try:
        found = datetime.fromisoformat(text)
        return (found if found.tzinfo else found.replace(tzinfo=UTC)).astimezone()
    except (TypeError, ValueError, OverflowError):
        return None


def started_at(run: RunRecord) -> datetime:
    """For a run that has been `checked`."""
    found = moment(run.started)
    assert found
    return found


def at(tree: Any, *keys: str) -> Any:
    """The value under these keys; None where a record lacks it."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def job_of(run: RunRecord) -> str:
    """predict, benchmark, or the class of a user's own job."""
    return str(at(run.config, "job", "_target_") or "").rpartition(".")[2].lower()


def name_of(run: RunRecord) -> str | None:
    name = at(run.config, "tracking", "run_name")
    return None if name in (None, "") else str(name)


def models_asked(run: RunRecord) -> dict[str, str]:
    """Where the config says the model is, by step; "" is a run with no steps. A run that failed early has only this."""
    steps = steps_in(run.config)
    configs: Mapping[str, Any] = steps if isinstance(steps, dict) and steps else {"": run.config}
    return {name: place_of(at(config, "model")) for name, config in configs.items()}


def place_of(model: Any) -> str:
    if not isinstance(model, dict):
        return str(model or "")
    return "/".join(str(model[key]) for key in ("repo", "file", "path", "name", "uri", "factory") if model.get(key))


def model_of(run: RunRecord) -> str:
    """The name that the model turned out to have, or else what was asked for; in a chain, each step's."""
    asked = models_asked(run)
    found = {"": run.model} if "" in asked else {step.name: step.model for step in run.steps}
    # MLflow's params lose the order of the steps.
    return " > ".join(str(at(found, step, "name") or asked.get(step, "")) for step in found | asked)
