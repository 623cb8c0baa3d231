"""A run's settings and figures as the cells of a table."""

import json
from collections.abc import Callable
from typing import Any

from pipeline.runs.record import RunRecord

Column = Callable[[RunRecord], str]


def figure(value: float | None) -> str:
    """Three significant digits, and never an exponent for a large value."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def shown(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def one_line(record: RunRecord) -> str:
    if record.error:
        return f"{record.status} in {record.error.stage}: {record.error.message}"
    figures = {name: FIGURES[name](record) for name in ("p50 ms", "rows/s", "peak MB")}
    return ", ".join(f"{value} {name}" for name, value in figures.items() if value != "-") or record.status


def metric(name: str) -> Column:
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


#: What really ran, which for `auto` is not what the config says.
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
    "p50 ms": metric("latency_p50_ms"),
    "95% interval": _interval,
    "p99 ms": metric("latency_p99_ms"),
    "first ms": metric("first_call_ms"),
    "rows/s": metric("throughput_per_s"),
    "peak MB": metric("peak_rss_mb"),
    "device MB": metric("peak_device_mb"),
    "mJ/row": metric("energy_per_row_mj"),
    "accuracy": metric("accuracy"),
    "macro F1": metric("macro_f1"),
    "compile s": metric("compile_s"),
    "parity": _parity,
}
