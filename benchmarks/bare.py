"""Our reported p50 against a bare loop's, in pairs of fresh processes that take short turns on the cores."""

import statistics
import subprocess
import sys
from functools import partial

from pipeline.jobs.benchmark import PACED_SLICES
from pipeline.jobs.statistics import interval_factor
from pipeline.runs.launch import Launch
from pipeline.runs.race import Race, Runner
from pipeline.runs.supervisor import RunRequest

#: What each process times, in all.
SECONDS = 0.8
#: The end of a script that has warmed up its `call`. Each line that it reads is the length of a turn.
TIMING_LOOP = """
import statistics, sys, time
samples = []
def rest():
    while True:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return print(statistics.median(samples or [0]) * 1000, flush=True)
rest()
for line in sys.stdin:
    end = time.perf_counter() + float(line)
    while (start := time.perf_counter()) < end:
        call()
        samples.append(time.perf_counter() - start)
    rest()
"""


class BareRunner:
    """A script as a runner in a race of one round."""

    def __init__(self, script, *arguments):
        self._command = [sys.executable, "-c", script + TIMING_LOOP, *map(str, arguments)]
        self._process, self._turns, self.p50_ms = None, 0, None

    def start_round(self, _):
        """Only now, so that it opens its model on a quiet machine, as our process does."""
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        float(self._process.stdout.readline())

    def take_turn(self):
        if has_more := self._turns < PACED_SLICES:
            print(SECONDS / PACED_SLICES, file=self._process.stdin, flush=True)
            self._turns, self.p50_ms = self._turns + 1, float(self._process.stdout.readline())
        return has_more

    def finish(self):
        pass

    def abandon(self):
        if self._process:
            with self._process:
                self._process.kill()


def paired(overrides, script, pairs, output_dir):
    """`script` is the bare side's source and its arguments."""
    found = []
    for number in range(pairs):
        # The children of one fork server share their layout in memory, so each pair gets servers of its own.
        with Launch([*overrides, f"job.duration_s={SECONDS}", f"output_dir={output_dir}"]) as launch:
            ours, bare = Runner(partial(RunRequest, launch.config(), output_dir), paced=True), BareRunner(*script)
            with Race([ours, bare][:: -1 if number % 2 else 1], launch.helpers) as race:
                race.run_round()
        metrics = ours.runs[0].metrics
        assert not metrics.get("requests_failed")
        found.append((metrics.latency_p50_ms, bare.p50_ms))
    ratios = [reported / own for reported, own in found]
    ratio, factor = statistics.geometric_mean(ratios), interval_factor(ratios) or 1
    reported, own = map(statistics.median, zip(*found, strict=True))
    return (
        f"reported p50 {reported:.2f} ms, bare loop {own:.2f} ms, "
        f"ratio {ratio:.3f} (95%: {ratio / factor:.3f}-{ratio * factor:.3f}, {pairs} pairs)"
    )
