"""One benchmark repeat of generation. A call is a whole request, and the clock is also read at each token."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import cast

from pipeline.build.text_build import TextBuild
from pipeline.build.text_graph import TextGraph
from pipeline.engines.decoder import Request
from pipeline.errors import RunError
from pipeline.generation.options import Options
from pipeline.jobs.answers import Answers
from pipeline.jobs.meter import DeviceMeter
from pipeline.jobs.timing import Call, Repeat, TimingPlan, TokenTimes, time_repeat

Prompts = Sequence[Sequence[int]]


def request_for(prompts: Prompts, options: Options) -> Request:
    return Request(prompts, options.max_new_tokens, options.chooser(range(len(prompts))), past_the_end=True)


def token_answers(steps: Sequence[Mapping[int, int]]) -> Answers:
    return {"tokens": [[" ".join(str(step[row]) for step in steps if row in step)] for row in steps[0]]}


def time_request(graph: TextGraph, prompts: Prompts, options: Options, into: list[list[int]]) -> None:
    """Adds the clock's readings: at the start, and as each step's tokens arrive."""
    clock, request = time.perf_counter_ns, request_for(prompts, options)
    readings = [clock()]
    for _ in graph.steps(request):
        readings.append(clock())
    into.append(readings)


def measure_tokens(build: TextBuild, batches: Sequence[Prompts], options: Options, plan: TimingPlan) -> Repeat:
    clock, meter, count = time.perf_counter_ns, DeviceMeter(build.target.device), options.max_new_tokens
    with ExitStack() as stack:
        start = clock()
        graphs = [cast(TextGraph, stack.enter_context(graph)) for graph in build.open_streams(plan.streams)]
        opened = clock()
        first = list(graphs[0].checked_steps(request_for(batches[0], options)))
        first_call_ns = clock() - opened
        # That call was the first stream's warm-up, or part of it.
        for graph in [*graphs[1:], *graphs * (math.ceil(plan.warmup / count) - 1)]:
            time_request(graph, batches[0], options, [])

        readings: list[list[int]] = []
        order = [*batches[1:], batches[0]]
        streams: list[list[Call]] = [[partial(time_request, g, b, options, readings) for b in order] for g in graphs]
        answers = token_answers(first)
        done = time_repeat(graphs, streams, replace(plan, warmup=0), meter, opened - start, first_call_ns, answers)
    if any(len(step) != len(batches[0]) for step in first) or any(len(each) != count + 1 for each in readings):
        raise RunError(f"{build.engine.name} did not make {count} tokens for all rows in step. Use batch_size=1.")
    first_ns = [each[1] - each[0] for each in readings]
    between_ns = [later - earlier for each in readings for earlier, later in pairwise(each[1:])]
    return replace(done, tokens=TokenTimes(len(batches[0][0]), plan.streams, first_ns, between_ns))
