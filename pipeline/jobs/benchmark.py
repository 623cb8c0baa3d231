"""Time a build in several fresh processes."""

import logging
from dataclasses import asdict

from pipeline.build.inputs import batch_size_of, synthetic_inputs
from pipeline.config.schema import BenchmarkConfig
from pipeline.devices.cpu import usable_cores
from pipeline.files import write_json
from pipeline.jobs.base import Job
from pipeline.jobs.profile import add_profile, require_profiler
from pipeline.jobs.statistics import doubts, summarise
from pipeline.jobs.timing import TimingPlan, measure
from pipeline.runs.context import RunContext
from pipeline.runs.process import in_fresh_process
from pipeline.tasks.samples import TaskSamples

log = logging.getLogger(__name__)

SAMPLES_FORMAT = 1


class Benchmark(BenchmarkConfig, Job):
    def get_ready(self, context: RunContext) -> None:
        if self.profile:
            require_profiler(context.build.engine)

    def run(self, context: RunContext) -> None:
        build, config, record = context.build, context.config, context.record
        batch_size = batch_size_of(build.inputs, context.hints, context.number("batch_size"))
        if context.data and isinstance(samples := context.samples, TaskSamples):
            batches = samples.timed(batch_size)
            record.data.update(timed_rows=len(batches) * batch_size)
        else:
            batches = [synthetic_inputs(build.inputs, context.hints, batch_size, config.seed)]
            record.data.update(source="synthetic", shapes={name: list(x.shape) for name, x in batches[0].items()})
        streams = context.number("streams") or 1
        plan = TimingPlan(self.duration_s, self.warmup, self.min_calls, max(self.max_calls, self.min_calls), streams)
        record.engine.update(batch_size=batch_size, streams=streams)

        log.info("timing %d x %g s on %s", self.repeats, self.duration_s, build.target.device)
        context.wait_for_quiet()
        repeats = [
            in_fresh_process(measure, build, batches, plan, threads=build.target.threads // streams or 1)
            for _ in range(self.repeats)
        ]

        raw = {"format": SAMPLES_FORMAT, "processes": [asdict(repeat) for repeat in repeats]}
        write_json(context.folder / "samples.json", raw, indent=None)
        record.engine.update(threads=repeats[0].threads, placement=repeats[0].placement, copies_timed=True)
        record.metrics.update(summarise(repeats, batch_size))
        for doubt in doubts(repeats, usable_cores()):
            log.warning(doubt)
        if self.profile:
            add_profile(context, batches)
