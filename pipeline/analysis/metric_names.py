"""The names of the metrics that runs report. An objective or a check is held to them before any work starts."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pipeline.analysis.figures import AUDIO_RATE, COST, DECODE_RATE, FIRST_TOKEN, LATENCY, MAX_LOAD, QUALITY, THROUGHPUT
from pipeline.bundled import is_bundled
from pipeline.config.schema import BenchmarkConfig, PredictConfig
from pipeline.config.settings import leaves
from pipeline.config.steps import steps_in, steps_of
from pipeline.errors import RequestError, nearest

OF_LABELS = (*QUALITY, "rows_scored", "groups_scored")
OF_A_SEARCH = (MAX_LOAD, "capacity_per_s")
OF_A_SCENARIO = (*OF_A_SEARCH, "mean_batch_size", "offered_per_s")
OF_A_BENCHMARK = (
    *(f"latency_{figure}_ms" for figure in ("p50", "p90", "p95", "p99", "mean", "p50_low", "p50_high")),
    *(FIRST_TOKEN, "ttft_p99_ms", "tpot_p50_ms", "tpot_p99_ms", DECODE_RATE, "prefill_tokens_per_s"),
    *(f"{AUDIO_RATE}_low", f"{AUDIO_RATE}_high", "first_call_ms", "calls", "timed_s"),
    *("requests", "requests_failed", "requests_failed_in_warm_up", *OF_A_SCENARIO),
)
OF_PREDICT = (
    *(f"{work}_s" for work in ("predict", "compute", "match", "read", "preprocess", "infer", "write")),
    *(f"rows_{kind}" for kind in ("computed", "resumed", "reused", "repeated", "truncated", "unfinished")),
    *("output_tokens", "phonemes_missing", "requests_retried", "device_busy"),
    *("parts", "nodes", "workers", "cluster_start_s", "first_result_s", "worker_min_per_s", "worker_max_per_s"),
)
OF_ANY_JOB = (
    *(THROUGHPUT, AUDIO_RATE, "output_tokens_per_s", COST, "peak_rss_mb", "peak_device_mb", "energy_per_row_mj"),
    *("open_ms", "compile_s", "rows", "rows_failed", "audio_s", "perplexity", "token_agreement"),
)
KNOWN = (*OF_ANY_JOB, *OF_A_BENCHMARK, *OF_PREDICT, *OF_LABELS)
#: Those that a message lists.
USUAL = (LATENCY, "latency_p99_ms", THROUGHPUT, DECODE_RATE, AUDIO_RATE, MAX_LOAD, "peak_rss_mb", COST, *QUALITY)
#: What people type for a metric whose name is too far from it to be guessed.
ALIASES = {"latency": LATENCY, "speed": THROUGHPUT, "memory": "peak_rss_mb", "cost": COST, "price": COST}
ALIASES |= {"p50": LATENCY, "p99": "latency_p99_ms", "f1": "macro_f1", "ndcg": "ndcg_at_10", "mrr": "mrr_at_10"}
OF_A_STEP = re.compile(r"(?:steps\.(?P<step>[^.]+)\.)?(?P<metric>.*)", re.DOTALL)


def require_metric(name: str, what: str, measured: Collection[str] = ()) -> None:
    """Refuse a name that no bundled job reports, unless it is among the `measured`. `what` is the key or the flag."""
    step, metric = _split(name)
    if metric in KNOWN or name in measured:
        return
    guess = nearest(metric, [*measured, *KNOWN, *ALIASES])
    prefix = f"steps.{step}." if step and guess not in measured else ""
    hint = f" Did you mean '{prefix}{ALIASES.get(guess, guess)}'?" if guess else ""
    raise RequestError(f"{what} names '{name}', which is no metric.{hint} The usual ones are: {', '.join(USUAL)}.")


def has_own_metrics(config: Mapping[str, Any]) -> bool:
    """Whether a job, a task or a stage is the user's own, and so may report any metric."""
    parts = {key: config.get(key) for key in ("job", "task", "stages", "steps")}
    return any(
        isinstance(value, str) and not is_bundled(value)
        for key, value in leaves(parts)
        if key.endswith("._target_") or re.fullmatch(r"(steps\.[^.]+\.)?stages\.[^.]+", key)
    )


def why_not_measured(name: str, config: Mapping[str, Any]) -> str | None:
    """The cause and the fix, if a run of this checked config cannot report the metric, whatever its model is."""
    (step, metric), job = _split(name), config["job"]
    steps = {each.name: each.config for each in steps_of(config)} if steps_in(config) else {}
    if has_own_metrics(config):
        return None
    if step and step not in steps:
        return f"there is no step '{step}'. " + (f"The steps are: {', '.join(steps)}." if steps else "Drop the prefix.")
    if step and metric not in QUALITY:
        return f"of a step, only a score is ranked. Use {metric}."
    if metric in OF_LABELS:
        parts = [steps[step]] if step else [*steps.values()] or [dict(config)]
        if not any(part["data"]["label"] for part in parts):
            return f"it needs the right answers. Name their column in {f'steps.{step}.' if step else ''}data.label."
        return "job.score=false turns the scoring off. Remove that." if job.get("score") is False else None
    if metric == COST and config.get("price_per_hour") is None:
        return "it needs a price. Set price_per_hour."
    if metric in OF_A_BENCHMARK and job["_target_"] == PredictConfig._target_:
        return f"only a benchmark measures it. Use job=benchmark, or {THROUGHPUT}."
    if job["_target_"] != BenchmarkConfig._target_:
        return None
    if metric in OF_PREDICT:
        return "only job=predict measures it. Add that."
    if metric in OF_A_SEARCH and (job["scenario"] != "server" or job["target_qps"] is not None):
        return "it comes from a search. Set job.scenario=server and job.latency_bound_ms, with no job.target_qps."
    return (
        "it is measured under load. Set job.scenario."
        if metric in OF_A_SCENARIO and job["scenario"] == "loop"
        else None
    )


def _split(name: str) -> tuple[str | None, str]:
    match = OF_A_STEP.fullmatch(name)
    assert match
    return match["step"], match["metric"]
