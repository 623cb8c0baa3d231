"""How fast a past run was, in terms that hold from one night to the next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.analysis.figures import AUDIO_RATE, DECODE_RATE, LATENCY, MAX_LOAD, THROUGHPUT, speed_metric
from pipeline.analysis.text import figure
from pipeline.records.past import job_of
from pipeline.records.run import RunRecord

#: Rates over the time that went into computing, without what an update spends on matching and copying.
COMPUTED_RATE, COMPUTED_AUDIO_RATE = "rows_computed_per_s", "audio_s_computed_per_s"
UNITS = {THROUGHPUT: "rows/s", COMPUTED_RATE: "rows/s", AUDIO_RATE: "audio s/s", COMPUTED_AUDIO_RATE: "audio s/s"}
UNITS |= {LATENCY: "ms p50", DECODE_RATE: "tokens/s", MAX_LOAD: "max load/s"}
#: Below this, a time is mostly the cost of starting.
BRIEF_S = 1.0
#: Runs with at least this much work have reached their pace, and compare whatever their sizes.
STEADY_ROWS, STEADY_S = 100, 5.0
#: Smaller runs compare only where neither computed more than this many times the other's rows.
LIKE_SIZE = 2

#: A run's `vars`, or one step of a chain.
Part = Mapping[str, Any]


@dataclass(frozen=True)
class Speed:
    metric: str
    value: float
    #: The rows computed, and the time they took. A benchmark, which times only steady work, has infinity.
    rows: float = math.inf
    seconds: float = math.inf
    #: Whether other rows were reused or resumed.
    is_partial: bool = False

    def __str__(self) -> str:
        return f"{figure(self.value)} {UNITS.get(self.metric, self.metric)}"

    @property
    def is_too_little(self) -> bool:
        return self.is_partial and self.seconds < BRIEF_S

    def compares_with(self, other: "Speed") -> bool:
        rows, most = sorted((self.rows, other.rows))
        at_faster_pace = min(self.seconds / self.rows, other.seconds / other.rows) * rows
        return most <= LIKE_SIZE * rows or (rows >= STEADY_ROWS and at_faster_pace >= STEADY_S)


def reuses_rows(part: Part) -> bool:
    return bool(part["metrics"].get("rows_reused")) or any(map(reuses_rows, part.get("steps", ())))


def rows_computed(metrics: Mapping[str, float]) -> float | None:
    if "rows_computed" in metrics or "rows" not in metrics:
        return metrics.get("rows_computed")
    return metrics["rows"] - metrics.get("rows_resumed", 0) - metrics.get("rows_reused", 0)


def predict_speeds(parts: Sequence[Part]) -> list[Speed | None]:
    """The speed of each run of one job, or of one step: the job's usual figure, unless any of them reused rows."""
    is_updated = any(map(reuses_rows, parts))
    return [_predict_speed(part, is_updated) for part in parts]


def _predict_speed(part: Part, is_updated: bool) -> Speed | None:
    metrics, rows = part["metrics"], rows_computed(part["metrics"])
    is_speech, is_chain = AUDIO_RATE in metrics and not part.get("steps"), bool(part.get("steps"))
    metric = AUDIO_RATE if is_speech else THROUGHPUT
    value, seconds = metrics.get(metric, 0), metrics.get("compute_s", 0)
    if not rows or rows < 0:
        return None
    if is_updated and not is_chain and seconds > 0:
        value = (value * metrics.get("predict_s", 0) if is_speech else rows) / seconds
        metric = COMPUTED_AUDIO_RATE if is_speech else COMPUTED_RATE
    elif reuses_rows(part) or any(step["metrics"].get("rows_resumed") for step in part.get("steps", ())):
        # A chain's steps each reuse or resume their own share, so only they have a speed.
        return None
    else:
        seconds = metrics.get("predict_s", math.inf)
    is_partial = reuses_rows(part) or bool(metrics.get("rows_resumed"))
    return Speed(metric, value, rows, seconds, is_partial) if value > 0 else None


def benchmark_metrics(runs: Sequence[RunRecord]) -> list[str]:
    """The figure that such a benchmark goes by; then the throughput, which slow outliers move and a median hides."""
    timed = [run for run in runs if run.status == "finished"][-1:]
    main = DECODE_RATE if timed and DECODE_RATE in timed[0].metrics and not timed[0].scenario else speed_metric(timed)
    return [main, THROUGHPUT] if main == LATENCY else [main]


def benchmark_speed(run: RunRecord, metric: str) -> Speed | None:
    return Speed(metric, run.metrics[metric]) if run.metrics.get(metric, 0) > 0 else None


def speed_text(run: RunRecord) -> str:
    """One run's speed with its unit; nothing where an update had too little to do."""
    is_predict = job_of(run) == "predict"
    speed = predict_speeds([vars(run)])[0] if is_predict else benchmark_speed(run, benchmark_metrics([run])[0])
    return str(speed) if speed and not speed.is_too_little else ""
