"""Time a build in several fresh processes."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.build.inputs import batch_size_of, synthetic_inputs
from pipeline.config.schema import BenchmarkConfig
from pipeline.devices.cpu import usable_cores
from pipeline.errors import RequestError
from pipeline.files import write_json
from pipeline.jobs.answers import keep_answers
from pipeline.jobs.base import Job
from pipeline.jobs.load.scenario import Scenario, check_scenario, is_search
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
# For a process to open its graph and warm up.
START_UP_S = 60


class Benchmark(BenchmarkConfig, Job):
    @cached_property
    def exact_batches(self) -> bool:  # type: ignore[override]
        return self.scenario == "loop"

    def check(self, context: RunContext) -> None:
        check_scenario(self, context)
        if self.profile and self.scenario != "loop":
            raise RequestError("job.profile shows the operators of one call. Use it with job.scenario=loop.")

    def check_task(self, context: RunContext) -> None:
        refuse_to_profile_text(context, self.profile)
        if isinstance(context.task, Generate):
            lengths(context, context.task)

    def get_ready(self, context: RunContext) -> None:
        if self.profile:
            require_profiler(context.build.engine)

    def run(self, context: RunContext) -> None:
        streams = context.number("streams") or 1
        plan = TimingPlan(self.duration_s, self.warmup, self.min_calls, max(self.max_calls, self.min_calls), streams)
        context.record.engine.update(streams=streams)
        if self.scenario == "loop":
            self._run_loop(context, plan)
        else:
            self._run_scenario(context, plan)

    def _run_loop(self, context: RunContext, plan: TimingPlan) -> None:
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
        record.engine.update(batch_size=batch_size)
        modules, threads = (timer.__module__, *build.engine.imports(build.model)), build.target.threads // plan.streams
        # Between slices a process stays open, and would keep its rival from a TPU.
        if context.paced and not build.engine.is_exclusive(build.target.device):
            plan = replace(plan, slices=PACED_SLICES)

        def repeat() -> Repeat:
            context.wait_for_quiet(2 * self.duration_s + START_UP_S)
            return in_fresh_process(timer, build, batches, *further, plan, threads=threads or 1, preload=modules)

        if not context.paced:
            log.info("timing %d x %g s on %s", self.repeats, self.duration_s, build.target.device)
        self._conclude(context, self._repeated(context, repeat, batch_size), batch_size)
        if self.profile:
            add_profile(context, batches)

    def _run_scenario(self, context: RunContext, plan: TimingPlan) -> None:
        scenario, record = Scenario(self, context, plan), context.record
        record.engine.update(batch_size=scenario.batch_size)
        log.info("LoadGen's %s scenario on %s", self.scenario, context.build.target.device)
        if is_search(self):
            repeats = scenario.search()
            record.processes += [Section(speed_of([done], 1)) for done in repeats]
        else:
            repeats = self._repeated(context, scenario.repeat, scenario.rows_per_sample)
        self._conclude(context, repeats, scenario.rows_per_sample)
        scenario.conclude(len(repeats))

    def _repeated(self, context: RunContext, repeat: Callable[[], Repeat], rows: int) -> list[Repeat]:
        repeats, figures = list[Repeat](), context.record.processes

        def wants_another() -> bool:
            if context.paced:
                return bool(ask_parent(RepeatWanted(figures[-1] if repeats else None)))
            return len(repeats) < self.repeats

        context.wait_for_quiet()
        while wants_another():
            repeats.append(repeat())
            figures.append(Section(speed_of(repeats[-1:], rows)))
        return repeats

    def _conclude(self, context: RunContext, repeats: list[Repeat], rows: int) -> None:
        record, processes = context.record, [_raw_samples(done) for done in repeats]
        write_json(context.folder / SAMPLES_NAME, {"format": SAMPLES_FORMAT, "processes": processes}, indent=None)
        keep_answers(record, repeats[0].answers)
        record.engine.update(threads=repeats[0].threads, placement=repeats[0].placement, copies_timed=True)
        record.metrics.update(summarise(repeats, rows))
        for doubt in doubts(repeats, usable_cores(), queued=self.scenario == "server"):
            log.warning(doubt)


def _raw_samples(repeat: Repeat) -> dict[str, Any]:
    samples = {key: value for key, value in vars(repeat).items() if key not in ("answers", "tokens")}
    return samples | ({"tokens": vars(repeat.tokens)} if repeat.tokens else {})
