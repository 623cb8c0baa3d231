"""What changed from each run of a job to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.analysis.same_job import Traits
from pipeline.analysis.speed import Part
from pipeline.analysis.text import shown
from pipeline.records.past import at
from pipeline.records.run import hardware_of, is_figure

KINDS = ("model", "library", "machine", "input", "setting")
#: A new name for the input shows as its content, and an update changes no result.
UNMARKED = ("data.path", "job.update")


@dataclass(frozen=True)
class Change:
    kind: str
    key: str
    before: str
    after: str


def changes_of(runs: Sequence[Traits]) -> list[list[Change]]:
    """Each run's changes. What a failed run never learnt is compared with the last run that did."""
    last: dict[str, dict[str, Any]] = {}
    found = []
    for traits in runs:
        own = []
        for kind, part, facts in _facts(traits):
            before = last.get(f"{kind} {part}")
            if facts and before and facts != before:
                # A later release may record more, which is no change. A setting that is absent is at its default.
                keys = before | facts if part == "asked" else (key for key in facts if key in before)
                pairs = ((key, before.get(key), facts.get(key)) for key in keys)
                own += [Change(kind, key, _text(old), _text(new)) for key, old, new in pairs if old != new]
            last[f"{kind} {part}"] = facts or before or {}
        # What `auto` came to is news only if the setting itself stayed.
        unique: dict[tuple[str, str], Change] = {}
        for change in own:
            unique.setdefault((change.kind, change.key), change)
        found.append(sorted(unique.values(), key=lambda change: KINDS.index(change.kind)))
    return found


def _facts(traits: Traits) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The kind of change, the part of the record, and its values; none where the run did not get that far."""
    run, machine = traits.run, traits.run.environment
    yield "setting", "asked", {key: value for key, value in traits.settings.items() if key not in UNMARKED}
    if machine:
        yield "library", "", {**machine.get("packages", {}), "python": machine.get("python")}
        drivers = [gpu.get("driver") for gpu in machine.get("gpus", [])]
        memory = f"{machine['memory_mb'] / 1024:.0f} GB" if is_figure(machine.get("memory_mb")) else None
        facts = {"hardware": hardware_of(machine), "memory": memory, "driver": ", ".join(map(str, drivers))}
        yield "machine", "", facts | {"os": machine.get("os")}
    yield "input", "", {key: run.data[key] for key in ("rows", "sha256", "files_sha256", "shapes") if key in run.data}
    parts: Sequence[Part] = run.steps or [vars(run)]
    for part in parts:
        step = f"steps.{part['name']}." if run.steps else ""
        model, engine = part["model"], part["engine"]
        yield "model", step, {step + key: model[key] for key in ("sha256", "revision") if key in model}
        if "name" in engine:
            # Most engines go by their package's name, and are then marked once.
            yield "library", f"{step}engine", {str(engine["name"]): engine.get("version")}
            ran = {"engine": engine["name"], "precision": engine.get("precision"), "threads": engine.get("threads")}
            ran["device"] = at(part, "device", "resolved")
            yield "setting", f"{step}ran", {step + key: value for key, value in ran.items()}


def _text(value: Any) -> str:
    return shown(value) or "unset"
