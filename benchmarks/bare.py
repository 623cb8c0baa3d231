"""Our reported p50 against a bare loop's, in alternating fresh processes."""

import statistics
from collections.abc import Callable

from pipeline.jobs.statistics import interval_factor

#: The end of a script that has warmed up its `call`. It times that for `seconds`, and prints the p50 in ms.
TIMING_LOOP = """
import statistics, time
samples, end = [], time.perf_counter() + seconds
while (start := time.perf_counter()) < end:
    call()
    samples.append(time.perf_counter() - start)
print(statistics.median(samples) * 1000)
"""


def compared(ours: Callable[[], float], bare: Callable[[], float], rounds: int) -> str:
    pairs = [{side: side() for side in ((ours, bare) if turn % 2 else (bare, ours))} for turn in range(rounds)]
    ratios = [pair[ours] / pair[bare] for pair in pairs]
    ratio, factor = statistics.geometric_mean(ratios), interval_factor(ratios) or 1
    return (
        f"reported p50 {statistics.median(p[ours] for p in pairs):.2f} ms, "
        f"bare loop {statistics.median(p[bare] for p in pairs):.2f} ms, "
        f"median difference {statistics.median(p[ours] - p[bare] for p in pairs):+.2f} ms, "
        f"ratio {ratio:.3f} (95%: {ratio / factor:.3f}-{ratio * factor:.3f}, {rounds} pairs)"
    )
