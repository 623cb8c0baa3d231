"""Questions about a config that need the model loaded, but no run. Asked through `Helpers.call`."""

from typing import Any

from pipeline.config.targets import instantiate_stage, stage_order
from pipeline.jobs.base import Job
from pipeline.runs.context import RunContext
from pipeline.runs.record import RunRecord, sections


class NoJob(Job):
    def run(self, context: RunContext) -> None:
        raise AssertionError("a survey stops before the execute stage")


def context_with(part: str, config: dict[str, Any]) -> RunContext:
    """Run the stages until the context has its `model`, or its `build`."""
    context = RunContext(sections(config), RunRecord())
    job = NoJob()
    job.exact_batches = context.job.exact_batches
    context.job = job
    for name, settings in stage_order(config["stages"]).items():
        if part not in vars(context):
            instantiate_stage(settings, f"stages.{name}")(context)
    return context


def digests(config: dict[str, Any]) -> dict[str, str | None]:
    return context_with("model", config).record.digests()
