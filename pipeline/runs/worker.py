"""The worker: it runs the configured stages, in order, in a process of its own."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pipeline.config.steps import steps_in
from pipeline.config.targets import instantiate_stage
from pipeline.predictor.context import RunContext, context_with
from pipeline.process.child import Findings, StageStarted, tell_parent, working_clock
from pipeline.records.run import RunRecord, Section


def run_stages(config: Section, order: Mapping[str, Mapping[str, Any]], record: RunRecord, paced: bool = False) -> None:
    run_in(RunContext(config, record, paced), order)


def run_step(
    config: Section, order: Mapping[str, Mapping[str, Any]], record: RunRecord, chain: bytes, shared: Path | None
) -> None:
    from pipeline.jobs.chain.step import StepContext

    run_in(StepContext(config, record, chain, shared), order)


def run_in(context: RunContext, order: Mapping[str, Mapping[str, Any]]) -> None:
    record = context.record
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
        start = working_clock()
        try:
            stage(context)
        finally:
            record.stages[name] = Section(seconds=working_clock() - start)
            tell_parent(Findings(record.to_dict()))


def digests(config: dict[str, Any], may_guess: bool = False) -> dict[str, str | None]:
    """The digests of the model and the data that the config names now."""
    if steps_in(config):
        from pipeline.jobs.chain.digests import chain_digests

        return chain_digests(config, may_guess)
    return context_with("model", config).record.digests()
