"""What a run or a sweep prints when it ends."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.cli.terminal import figure, print_table, short_path
from pipeline.runs.record import RunRecord

Column = Callable[[RunRecord], str]


def _metric(name: str) -> Column:
    return lambda record: figure(record.metrics.get(name))


def _interval(record: RunRecord) -> str:
    low, high = (record.metrics.get(f"latency_p50_{end}_ms") for end in ("low", "high"))
    return f"{figure(low)}-{figure(high)}" if low else "-"


def _parity(record: RunRecord) -> str:
    """The figure that the gate judged."""
    if not (parity := record.build.get("parity")):
        return "-"
    if record.engine.precision in ("fp32", "fp64"):
        return f"err {parity.max_error:.0e}"
    return f"top-1 {parity.agreement:.1%}" if "agreement" in parity else f"cos {parity.cosine:.5f}"


def _shapes(record: RunRecord) -> str:
    shapes = ("x".join(map(str, shape)) for shape in record.data.get("shapes", {}).values())
    return ", ".join(dict.fromkeys(shapes))


SETTINGS: dict[str, Column] = {
    "model": lambda record: str(record.model.get("name", "")),
    "task": lambda record: str(record.task.get("name", "")) if "path" in record.data else "",
    "engine": lambda record: str(record.engine.get("name", "")),
    "device": lambda record: str(record.device.get("resolved", "")),
    "precision": lambda record: str(record.engine.get("precision", "")),
    "threads": lambda record: str(record.engine.get("threads", "")),
    "streams": lambda record: str(record.engine.get("streams", "")),
    "batch_size": lambda record: str(record.engine.get("batch_size", "")),
    "input": _shapes,
}
FIGURES: dict[str, Column] = {
    "p50 ms": _metric("latency_p50_ms"),
    "95% interval": _interval,
    "p99 ms": _metric("latency_p99_ms"),
    "first ms": _metric("first_call_ms"),
    "rows/s": _metric("throughput_per_s"),
    "peak MB": _metric("peak_rss_mb"),
    "accuracy": _metric("accuracy"),
    "macro F1": _metric("macro_f1"),
    "compile s": _metric("compile_s"),
    "parity": _parity,
}


def print_summary(records: Sequence[RunRecord]) -> None:
    """Settings that all runs share go above the table; the table keeps what varies."""
    finished = [record for record in records if record.status == "finished"]
    swept = _swept_keys(records)
    if finished:
        varying = {name: show for name, show in SETTINGS.items() if len(set(map(show, finished))) > 1}
        labels = {"engine": SETTINGS["engine"]} | varying
        labels |= {key: _override(key) for key in swept if key not in varying}
        shared = {name: show(finished[0]) for name, show in SETTINGS.items() if name not in {*varying, *labels}}
        print("\n" + "  ".join(f"{name}={value}" for name, value in shared.items() if value) + "\n")
        columns = labels | {name: show for name, show in FIGURES.items() if set(map(show, finished)) != {"-"}}
        print_table(list(columns), ([show(record) for show in columns.values()] for record in finished), FIGURES)
    print()
    if len(records) == 1 and finished:
        _print_details(finished[0])
    for record in records:
        label = " ".join(f"{key}={_override(key)(record)}" for key in swept)
        if record.profile:
            _print_profile(record, label)
        if record.error:
            print(f"{record.status} in {record.error.stage}: {label}: {record.error.message}")
        for warning in record.warnings:
            print(f"warning: {label}{': ' if label else ''}{warning}", file=sys.stderr)
    if records:
        print(f"Saved in {short_path(records[0].folder.parent if records[0].sweep_id else records[0].folder)}")
    if tracked := [record for record in records if record.run_id]:
        print(f"In MLflow: {len(tracked)} of {len(records)} runs, at {tracked[0].tracking.uri} (see `pipeline ui`)")


def _print_details(record: RunRecord) -> None:
    cached = {"build": " (cached)" if record.build.get("cache_hit") else ""}
    print("Stages:", ", ".join(f"{name} {s.seconds:.1f} s{cached.get(name, '')}" for name, s in record.stages.items()))
    if int8 := record.build.get("int8"):
        print(f"int8: {int8.recipe}, with {len(int8.float_layers)} layers kept in float")
    if "output" in record.data:
        metrics = record.metrics
        split = ", ".join(f"{work} {metrics[f'{work}_s']:.2f} s" for work in ("read", "preprocess", "infer", "write"))
        print(f"Work, summed over threads: {split}; {metrics.predict_s:.2f} s on the clock")
        counts = {kind: metrics.get(f"rows_{kind}") for kind in ("failed", "truncated", "resumed")}
        notes = "".join(f", {count:,} {kind}" for kind, count in counts.items() if count)
        print(f"Wrote {short_path(Path(record.data.output))}: {metrics.rows:,} rows{notes}")
    if record.device.get("reason", "requested") != "requested":
        print(f"Device: {record.device.name}, chosen by {record.device.requested} (`pipeline devices` says why)")


def _print_profile(record: RunRecord, label: str) -> None:
    print(f"\nTop operators{f' of {label}' if label else ''}:")
    rows = (
        [row.operator, f"{row.share:.1%}", figure(row.ms_per_call), f"{row.count:g}"]
        for row in record.profile.operators
    )
    print_table(["operator", "share", "ms a call", "count"], rows, numeric=["share", "ms a call", "count"])
    print(f"Trace, for Perfetto: {short_path(record.folder / record.profile.trace)}\n")


def _override(key: str) -> Column:
    return lambda record: _overrides(record).get(key, "")


def _overrides(record: RunRecord) -> dict[str, str]:
    return {key.lstrip("+~"): value for key, _, value in (text.partition("=") for text in record.overrides)}


def _swept_keys(records: Sequence[RunRecord]) -> list[str]:
    keys = dict.fromkeys(key for record in records for key in _overrides(record))
    return [key for key in keys if len({_overrides(record).get(key) for record in records}) > 1]
