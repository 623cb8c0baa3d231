"""Time a build in several fresh processes."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline.build.inputs import batch_size_of, synthetic_inputs
from pipeline.config.schema import BenchmarkConfig
from pipeline.devices.cpu import usable_cores
from pipeline.files import write_json
from pipeline.jobs.answers import keep_answers
from pipeline.jobs.base import Job
from pipeline.jobs.profile import add_profile, refuse_to_profile_text, require_profiler
from pipeline.jobs.prompts import lengths, timed_requests
from pipeline.jobs.statistics import doubts, speed_of, summarise
from pipeline.jobs.timing import Repeat, TimingPlan, measure
from pipeline.jobs.token_timing import measure_tokens
from pipeline.runs.child import ask_parent
from pipeline.runs.context import RunContext
from pipeline.runs.messages import RepeatWanted
from pipeline.runs.process import in_fresh_process
from pipeline.runs.record import SAMPLES_NAME, Section
from pipeline.tasks.generate import Generate
from pipeline.tasks.samples import TaskSamples

log = logging.getLogger(__name__)

SAMPLES_FORMAT = 1
PACED_SLICES = 8


class Benchmark(BenchmarkConfig, Job):
    def check_task(self, context: RunContext) -> None:
        refuse_to_profile_text(context, self.profile)
        if isinstance(context.task, Generate):
            lengths(context, context.task)

    def get_ready(self, context: RunContext) -> None:
        if self.profile:
            require_profiler(context.build.engine)

    def run(self, context: RunContext) -> None:
        build, config, record = context.build, context.config, context.record
        batch_size = batch_size_of(build.inputs, context.hints, context.number("batch_size"))
        batches: list[Any]
        timer: Callable[..., Repeat] = measure
        further: list[Any] = []
        if isinstance(context.task, Generate):
            batches, options = timed_requests(context, context.task, batch_size)
            timer, further = measure_tokens, [options]
        elif context.data and isinstance(samples := context.samples, TaskSamples):
            batches = samples.timed(batch_size)
            record.data.update(timed_rows=len(batches) * batch_size)
        else:
            batches = [synthetic_inputs(build.inputs, context.hints, batch_size, config.seed)]
            record.data.update(source="synthetic", shapes={name: list(x.shape) for name, x in batches[0].items()})
        streams = context.number("streams") or 1
        plan = TimingPlan(self.duration_s, self.warmup, self.min_calls, max(self.max_calls, self.min_calls), streams)
        record.engine.update(batch_size=batch_size, streams=streams)

        modules = (timer.__module__, *build.engine.imports(build.model))
        context.wait_for_quiet()

        def repeat(plan: TimingPlan) -> Repeat:
            threads = build.target.threads // streams or 1
            done = in_fresh_process(timer, build, batches, *further, plan, threads=threads, preload=modules)
            record.processes.append(Section(speed_of([done], batch_size)))
            return done

        if context.paced:
            repeats: list[Repeat] = []
            # Between slices a process stays open, and would keep its rival from a TPU.
            slices = 0 if build.engine.is_exclusive(build.target.device) else PACED_SLICES
            while ask_parent(RepeatWanted(record.processes[-1] if repeats else None)):
                repeats.append(repeat(replace(plan, slices=slices)))
        else:
            log.info("timing %d x %g s on %s", self.repeats, self.duration_s, build.target.device)
            repeats = [repeat(plan) for _ in range(self.repeats)]

        processes = [_raw_samples(done) for done in repeats]
        write_json(context.folder / SAMPLES_NAME, {"format": SAMPLES_FORMAT, "processes": processes}, indent=None)
        keep_answers(record, repeats[0].answers)
        record.engine.update(threads=repeats[0].threads, placement=repeats[0].placement, copies_timed=True)
        record.metrics.update(summarise(repeats, batch_size))
        for doubt in doubts(repeats, usable_cores()):
            log.warning(doubt)
        if self.profile:
            add_profile(context, batches)


def _raw_samples(repeat: Repeat) -> dict[str, Any]:
    samples = {key: value for key, value in vars(repeat).items() if key not in ("answers", "tokens")}
    return samples | ({"tokens": vars(repeat.tokens)} if repeat.tokens else {})
