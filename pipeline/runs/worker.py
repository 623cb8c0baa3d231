"""The worker: it runs the configured stages, in order, in a process of its own."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.config.targets import instantiate_stage
from pipeline.runs.context import RunContext
from pipeline.runs.messages import Findings, StageStarted
from pipeline.runs.process import tell_parent
from pipeline.runs.record import RunRecord, Section


def run_stages(config: Section, order: Mapping[str, Mapping[str, Any]], record: RunRecord) -> None:
    context = RunContext(config, record)
    stages: dict[str, Callable[[RunContext], Any]] = {}
    # A misspelt last stage should not cost the stages before it.
    for name, settings in order.items():
        try:
            stages[name] = instantiate_stage(settings, f"stages.{name}")
        except Exception:
            tell_parent(StageStarted(name))
            raise
    for name, stage in stages.items():
        tell_parent(StageStarted(name))
        start, context.waited_s = time.perf_counter(), 0.0
        try:
            stage(context)
        finally:
            record.stages[name] = Section(seconds=time.perf_counter() - start - context.waited_s)
            tell_parent(Findings(record.to_dict()))
