"""Where the time goes: a pass of its own under the engine's profiler, after the timed work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pipeline.build.build import Build
from pipeline.engines.base import Engine
from pipeline.errors import UnsupportedError
from pipeline.models.model import Arrays
from pipeline.predictor.context import RunContext
from pipeline.process.parent import in_fresh_process
from pipeline.records.run import sections

TRACE_NAME = "trace.json"
PROFILED_CALLS = 10
TOP_OPERATORS = 10


def require_profiler(engine: Engine) -> None:
    if type(engine).profile is Engine.profile:
        raise UnsupportedError(f"{engine.name} has no profiler. Remove job.profile.")


def check_profile(context: RunContext, profile: bool) -> None:
    if profile and context.task.times_whole_rows:
        raise UnsupportedError(f"The task {context.task.name} has no profiler. Remove job.profile.")
    if profile and not (task := context.task).kind.has_profiler:
        raise UnsupportedError(f"The task {task.name} has no profiler. Remove job.profile, or set task=tensors.")


def add_profile(context: RunContext, batches: Sequence[Arrays]) -> None:
    """Profile one stream, with as many threads as each of the run's had."""
    build = context.build
    threads = build.target.threads // context.record.engine.streams or 1
    build = replace(build, target=replace(build.target, threads=threads))
    # A name that starts with a colon is the task's own, and no input of the graph.
    tensors = [{name: x for name, x in feeds.items() if not name.startswith(":")} for feeds in batches]
    calls = list(islice(cycle(map(build.as_fed, tensors)), PROFILED_CALLS))
    operators = in_fresh_process(_profile, build, calls, context.folder / TRACE_NAME, threads=threads)
    context.record.profile.update(trace=TRACE_NAME, operators=sections(operators))


def _profile(build: Build, calls: Sequence[Arrays], trace: Path) -> list[dict[str, Any]]:
    milliseconds: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for entry in build.engine.profile(build.opened_model, build.target, calls, trace):
        milliseconds[entry.operator] = milliseconds.get(entry.operator, 0) + entry.milliseconds
        counts[entry.operator] += entry.count
    total, runs = sum(milliseconds.values()) or 1, len(calls)
    return [
        {"operator": name, "share": spent / total, "ms_per_call": spent / runs, "count": counts[name] / runs}
        for name, spent in sorted(milliseconds.items(), key=lambda pair: -pair[1])[:TOP_OPERATORS]
    ]
