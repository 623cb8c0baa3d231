"""One benchmark repeat. It runs in a process of its own, which does nothing else."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, pairwise
from typing import Any

from pipeline.build.build import Build
from pipeline.build.graph import Graph, total_compile_s
from pipeline.jobs.usage import DeviceMeter, OtherWork, peak_rss_mb, until_idle
from pipeline.models.model import Arrays
from pipeline.process.child import SliceWanted, ask_parent, end_start_up
from pipeline.records.answers import Answers
from pipeline.tasks.endpoint_failures import Failures, FallibleWorkload
from pipeline.tasks.workload import Workload

Call = Callable[[], Any]


@dataclass(frozen=True)
class TimingPlan:
    duration_s: float
    warmup: int
    min_calls: int
    max_calls: int
    streams: int = 1
    #: How many slices the time is spent in, each when the parent says; 0 times it all at once.
    slices: int = 0


@dataclass(frozen=True)
class TokenTimes:
    prompt_tokens: int
    streams: int
    #: For each request, the time until its first token.
    first_ns: list[int]
    #: The time from each token to the next.
    between_ns: list[int]
    #: Whether each row is a request of its own, as under load, where a batch has no one size.
    by_row: bool = False


@dataclass(frozen=True)
class Repeat:
    latencies_ns: list[int]
    wall_ns: int
    first_call_ns: int
    open_ns: int
    peak_rss_mb: float
    #: Cores' worth of CPU that other processes took during the timed window; None if it was too short to tell.
    other_cores: float | None
    threads: int
    placement: dict[str, int]
    compile_s: float | None = None
    #: A small sample of the first call's outputs.
    answers: Answers = field(default_factory=dict)
    peak_device_mb: float | None = None
    #: The card's energy over the timed window.
    energy_mj: float | None = None
    tokens: TokenTimes | None = None
    #: For speech, the seconds of audio heard or made in the timed calls.
    audio_s: float | None = None
    #: How many whole passes over the batches those calls were, where the workload asks for such.
    passes: int | None = None
    #: For a server. Requests that failed are in none of the figures above.
    failures: Failures | None = None


def time_calls(calls: Sequence[Call], plan: TimingPlan) -> list[int]:
    """Nanoseconds for each call, taking `calls` in turn. Only the call lies between the two clock reads."""
    clock = time.perf_counter_ns
    latencies: list[int] = []
    deadline = clock() + int(plan.duration_s * 1e9)
    for done, call in zip(range(1, plan.max_calls + 1), cycle(calls)):
        start = clock()
        call()
        end = clock()
        latencies.append(end - start)
        if end >= deadline and done >= plan.min_calls:
            break
    return latencies


def measure(build: Build, workload: Workload, plan: TimingPlan) -> Repeat:
    with opened(build, plan.streams, workload, workload.batches[0]) as process:
        streams = [[workload.bind(graph, feeds) for feeds in workload.batches] for graph in process.graphs]
        if build.prepares_each_shape:
            shapes = [tuple(array.shape for array in feeds.values()) for feeds in workload.batches]
            for calls in streams:
                # Whole rows become tensors inside the call, so their shapes cannot be told from here.
                for call in calls if workload.in_whole_passes else dict(zip(shapes, calls, strict=True)).values():
                    call()
        warmup, fewest = workload.warm_up_calls(plan.warmup, plan.streams), workload.fewest_calls(plan.min_calls)
        with _warmed_up(streams, warmup, process.meter) as stopwatch:
            (_time_passes if workload.in_whole_passes else _time_slices)(stopwatch, replace(plan, min_calls=fewest))
        repeat = process.repeat(stopwatch.latencies_ns, stopwatch.wall_ns, stopwatch.other_work.cores())
    count = len(repeat.latencies_ns)
    passes = count // (len(workload.batches) * plan.streams) if workload.in_whole_passes else None
    answers = workload.timed_answers() or repeat.answers
    repeat = replace(repeat, audio_s=workload.audio_s(count), passes=passes, answers=answers)
    if isinstance(workload, FallibleWorkload):
        repeat = replace(repeat, failures=workload.failures(count), latencies_ns=workload.latencies_ns(count))
    if not (clocks := workload.token_clocks(count)):
        return repeat
    first_ns = [each[1] - each[0] for each in clocks]
    between_ns = [later - earlier for each in clocks for earlier, later in pairwise(each[1:])]
    return replace(repeat, tokens=TokenTimes(workload.facts["prompt_tokens"], plan.streams, first_ns, between_ns))


@dataclass(frozen=True)
class TimedProcess:
    """The open graphs, and what opening them and the first call showed."""

    graphs: list[Graph]
    meter: DeviceMeter
    open_ns: int
    first_call_ns: int
    answers: Answers

    def repeat(self, latencies_ns: list[int], wall_ns: int, other_cores: float | None) -> Repeat:
        """The timings, with what the process took. Call it while the graphs are still open."""
        graphs, meter = self.graphs, self.meter
        timed = (latencies_ns, wall_ns, self.first_call_ns, self.open_ns, peak_rss_mb(), other_cores)
        placed = (sum(graph.threads for graph in graphs), graphs[0].placement, total_compile_s(graphs))
        return Repeat(*timed, *placed, self.answers, meter.peak_mb(graphs), meter.energy_mj())


@contextmanager
def opened(build: Build, streams: int, workload: Workload, first: Arrays) -> Iterator[TimedProcess]:
    clock, meter = time.perf_counter_ns, DeviceMeter(*build.devices)
    with ExitStack() as stack:
        start = clock()
        graphs = [stack.enter_context(graph) for graph in build.open_on_devices(streams)]
        ready = clock()
        outputs = workload.checked_call(graphs[0], first)
        process = TimedProcess(graphs, meter, ready - start, clock() - ready, workload.answers(outputs))
        del outputs
        yield process


def _warm_up(calls: Sequence[Call], count: int) -> None:
    for call in islice(cycle(calls), count):
        call()


@dataclass
class _Stopwatch:
    """Times the streams side by side, in as many windows as it is asked to."""

    streams: list[list[Call]]
    on_each: Callable[..., Iterator[Any]]
    meter: DeviceMeter
    other_work: OtherWork = field(default_factory=OtherWork)
    latencies_ns: list[int] = field(default_factory=list)
    wall_ns: int = 0

    @contextmanager
    def turn(self, is_paced: bool) -> Iterator[None]:
        if is_paced:
            until_idle()
            ask_parent(SliceWanted())
        with self.meter, self.other_work:
            yield

    def time(self, plan: TimingPlan) -> None:
        began = time.perf_counter_ns()
        timed = list(self.on_each(time_calls, self.streams, cycle([plan])))
        self.wall_ns += time.perf_counter_ns() - began
        for calls, taken in zip(self.streams, timed, strict=True):
            self.latencies_ns += taken
            # The next window goes on with the next rows.
            calls[:] = calls[len(taken) % len(calls) :] + calls[: len(taken) % len(calls)]


@contextmanager
def _warmed_up(streams: list[list[Call]], calls: int, meter: DeviceMeter) -> Iterator[_Stopwatch]:
    with ThreadPoolExecutor(len(streams)) as pool:
        stopwatch = _Stopwatch(streams, map if len(streams) == 1 else pool.map, meter)
        list(stopwatch.on_each(_warm_up, streams, cycle([calls])))
        end_start_up()
        yield stopwatch


def _time_slices(stopwatch: _Stopwatch, plan: TimingPlan) -> None:
    count = plan.slices or 1
    fewest, most = math.ceil(plan.min_calls / count), math.ceil(plan.max_calls / count)
    for _ in range(count):
        with stopwatch.turn(bool(plan.slices)):
            stopwatch.time(replace(plan, duration_s=plan.duration_s / count, min_calls=fewest, max_calls=most))


def _time_passes(stopwatch: _Stopwatch, plan: TimingPlan) -> None:
    """Every stream makes the same whole passes, so that each row weighs the same on a slow engine as on a fast one."""
    length, done = len(stopwatch.streams[0]), 0
    step = 1 if plan.slices else length

    def goes_on() -> bool:
        is_short = stopwatch.wall_ns < plan.duration_s * 1e9 or done < plan.min_calls
        return done % length > 0 or (is_short and done + length <= plan.max_calls)

    while goes_on():
        with stopwatch.turn(bool(plan.slices)):
            end_ns = stopwatch.wall_ns + plan.duration_s * 1e9 / plan.slices if plan.slices else math.inf
            while goes_on() and stopwatch.wall_ns <= end_ns:
                stopwatch.time(replace(plan, min_calls=step, max_calls=step))
                done += step
