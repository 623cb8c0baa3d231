"""The report's charts, as Plotly's plain JSON."""

import html
import itertools
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from pipeline.analysis.figures import AUDIO_RATE, DECODE_RATE, FIRST_TOKEN, LATENCY, SCORES, THROUGHPUT
from pipeline.analysis.labels import PHASE, describe
from pipeline.analysis.ranking import Report, Row
from pipeline.errors import RequestError
from pipeline.files import read_json
from pipeline.records.run import SAMPLES_NAME

Chart = dict[str, Any]

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b6b6b", "#b8a900")
SYMBOLS = ("circle", "diamond", "square", "triangle-up", "x")
#: Charts with a line or a bar for each run show this many of the best.
MOST_LINES = 24
SAMPLES_PER_RUN = 500
LONGEST_NAME = 48
FROM_ZERO = {"rangemode": "tozero"}


def charts_of(report: Report) -> list[Chart]:
    if not (rows := report.rows):
        return []
    styles = _Styles(rows)
    best = sorted(sorted(rows, key=lambda row: row.rank)[:MOST_LINES], key=rows.index)
    cut = f" The best {MOST_LINES} runs." if len(rows) > MOST_LINES else ""
    decoded, plain = _having(rows, DECODE_RATE), [row for row in rows if DECODE_RATE not in row.run.metrics]
    speech, others = _having(plain, AUDIO_RATE), [row for row in plain if AUDIO_RATE not in row.run.metrics]
    return [
        *load_charts(rows),
        *(_speech(speech, styles) if speech else []),
        *(_generation(decoded, styles) if decoded else []),
        *([_front(plain, styles)] if plain else []),
        *([_quality(others, styles)] if others else []),
        _scaling(rows, styles),
        _distributions(best, styles, cut),
        _stages(best, cut),
    ]


class _Styles:
    """A name and marker for each series: runs that differ only in batch size, or else share engine and precision."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._keys: Collection[str] = [key for key in rows[0].labels if key not in ("batch_size", PHASE)]
        if len({self.series(row) for row in rows}) > 2 * len(COLOURS):
            self._keys = ("engine", "precision")
        self._numbers = {name: n for n, name in enumerate(dict.fromkeys(map(self.series, rows)))}

    def series(self, row: Row) -> str:
        return _short({key: value for key, value in row.labels.items() if key in self._keys}) or "runs"

    def marker(self, row: Row) -> dict[str, Any]:
        turn, colour = divmod(self._numbers[self.series(row)], len(COLOURS))
        return {"color": COLOURS[colour], "symbol": SYMBOLS[turn % len(SYMBOLS)], "size": 10}

    def points(self, points: Sequence[tuple[Row, float, float]]) -> list[Chart]:
        by_series = defaultdict(list)
        for point in points:
            by_series[self.series(point[0])].append(point)
        return [self.trace(members, "markers") for members in by_series.values()]

    def trace(self, points: Sequence[tuple[Row, float, float]], mode: str) -> Chart:
        rows, x, y = zip(*points, strict=True)
        style = {"name": label_text(self.series(rows[0])), "marker": self.marker(rows[0]), "mode": mode}
        hover = {"hovertext": [hover_text(row.name) for row in rows], "hoverinfo": "text+x+y"}
        return {"type": "scatter", "x": x, "y": y, **style, **hover}


def _front(rows: Sequence[Row], styles: _Styles) -> Chart:
    points = [(row, row.run.metrics[LATENCY], row.run.metrics[THROUGHPUT]) for row in _having(rows, LATENCY)]
    data = styles.points(points)
    fronts = defaultdict(list)
    for row, x, y in points:
        if row.on_front:
            fronts[row.front].append((x, y))
    for number, front in enumerate(fronts.values()):
        x, y = zip(*sorted(front), strict=True)
        line = {"line": {"color": "#1d2733", "dash": "dot", "width": 1, "shape": "hv"}, "hoverinfo": "skip"}
        rings = {"marker": {"symbol": "circle-open", "size": 18, "color": "#1d2733"}, "mode": "lines+markers"}
        data.append({"x": x, "y": y, "name": "Pareto front", "showlegend": number == 0, **line, **rings})
    reading = "Up and to the left is better. No run beats a ringed one on both."
    note = reading if data else "Only benchmarks have latency."
    return chart("Latency against throughput", note, data, axis("p50 latency, ms", log=True), RATE_AXIS)


def _quality(rows: Sequence[Row], styles: _Styles) -> Chart:
    timed = _having(rows, THROUGHPUT)
    parities = [row.run.build.get("parity", {}) for row in timed]
    if score := next((name for name in SCORES if _having(timed, name)), None):
        timed, title, note = _having(timed, score), SCORES[score], "Against the labels in the data."
        values = [row.run.metrics[score] for row in timed]
    else:
        key = "agreement" if any("agreement" in parity for parity in parities) else "cosine"
        # A chain has no gate of its own, though its steps may be converted.
        gated = zip(timed, parities, strict=True)
        pairs = [(row, parity) for row, parity in gated if key in parity or not (parity or row.run.steps)]
        timed, values = [row for row, _ in pairs], [parity.get(key, 1.0) for _, parity in pairs]
        what = " or ".join(sorted({parity.get("agrees_on", "top-1") for _, parity in pairs if parity}))
        title = {"agreement": f"agreement with the source: {what}", "cosine": "mean cosine with the source"}[key]
        note = "As the gate measured it. A model that ran unconverted is its own source, at 1."
    points = [(row, row.run.metrics[THROUGHPUT], round(v, 5)) for row, v in zip(timed, values, strict=True)]
    vertical = axis(title) | ({"range": [0.99, 1.001]} if min(values, default=0) > 0.9999 else {})
    return chart("Speed against quality", note, styles.points(points), RATE_AXIS, vertical)


def _speech(rows: Sequence[Row], styles: _Styles) -> list[Chart]:
    def against_rate(title: str, note: str, errors: Sequence[tuple[Row, float]], name: str) -> list[Chart]:
        points = [(row, row.run.metrics[AUDIO_RATE], round(error, 5)) for row, error in errors]
        # With room below, a point at no errors is not cut in half by the axis.
        top = 1.15 * max([0.01, *(error for _, error in errors)])
        vertical = axis(name) | {"tickformat": ".1%", "hoverformat": ".2%", "range": [-0.04 * top, top]}
        note = f"Down and to the right is better. {note}"
        return [chart(title, note, styles.points(points), AUDIO_AXIS, vertical)] if points else []

    if labelled := [(row, row.run.metrics.wer) for row in _having(rows, "wer")]:
        return against_rate("Speed against word errors", "Against the labels in the data.", labelled, "word error rate")
    gated = [(row, row.run.build.get("parity", {})) for row in rows if row.run.task.get("name") == "transcribe"]
    errors = [(row, parity.get("cer", 0.0)) for row, parity in gated if "cer" in parity or not parity]
    note = "As the gate measured it. A model that ran unconverted is its own source, at 0. Set data.label for WER."
    return against_rate("Speed against quality", note, errors, "character error rate against the source")


def _generation(rows: Sequence[Row], styles: _Styles) -> list[Chart]:
    def against_rate(title: str, metric: str, vertical: Chart) -> Chart:
        points = [(row, row.run.metrics[DECODE_RATE], round(row.run.metrics[metric], 3)) for row in rows]
        rate = axis("decoded tokens a second") | FROM_ZERO
        return chart(title, "Down and to the right is better.", styles.points(points), rate, vertical)

    return [
        against_rate("Decoding against the first token", FIRST_TOKEN, axis("ms to the first token") | FROM_ZERO),
        against_rate("Speed against quality", "perplexity", axis("perplexity")),
    ]


def load_charts(rows: Sequence[Row]) -> list[Chart]:
    """Charts every test of the server scenario, a search's too. Runs that differ only in their rate share a line."""
    lines: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        name = _short({key: value for key, value in row.labels.items() if key != "job.target_qps"})
        lines[name or "p99"] += [test for test in row.run.scenario.get("tests", ()) if "offered_per_s" in test]
    data: list[Chart] = []
    drawn = [(name, tests) for name, tests in lines.items() if tests][:MOST_LINES]
    for (name, tests), colour in zip(drawn, itertools.cycle(COLOURS)):
        rates = sorted({test.offered_per_s for test in tests})
        for key, dash in (("latency_p99_ms", "solid"), ("latency_p50_ms", "dot")):
            medians = [statistics.median(test[key] for test in tests if test.offered_per_s == rate) for rate in rates]
            style = {"mode": "lines", "line": {"color": colour, "dash": dash, "width": 1.5}, "hoverinfo": "x+y"}
            data.append({"x": rates, "y": medians, "name": label_text(name), "showlegend": dash == "solid", **style})
        marks = {"color": colour, "size": 8, "symbol": ["circle" if t.valid and t.keeps_up else "x" for t in tests]}
        x, y = ([test[key] for test in tests] for key in ("offered_per_s", "latency_p99_ms"))
        data.append({"x": x, "y": y, "mode": "markers", "marker": marks, "showlegend": False, "hoverinfo": "x+y"})
    if not data:
        return []
    across = [0, 1.05 * max(max(trace["x"]) for trace in data)]
    for bound in sorted({row.run.config.job.get("latency_bound_ms") for row in rows} - {None}):
        line = {"mode": "lines", "line": {"color": "#1d2733", "dash": "dash", "width": 1}, "hoverinfo": "skip"}
        data.append({"x": across, "y": [bound, bound], "name": f"bound, {bound:g} ms", **line})
    note = "Solid is p99 and dotted p50, queueing included. A mark is one test; a cross failed."
    horizontal = axis("queries offered a second") | FROM_ZERO
    return [chart("Latency against offered load", note, data, horizontal, axis("latency, ms", log=True))]


def _scaling(rows: Sequence[Row], styles: _Styles) -> Chart:
    lines, is_speech = defaultdict(list), all(AUDIO_RATE in row.run.metrics for row in rows)
    rate, vertical = (AUDIO_RATE, AUDIO_AXIS) if is_speech else (THROUGHPUT, RATE_AXIS)
    for row in _having(rows, rate):
        if size := row.run.engine.get("batch_size"):
            others = describe({key: value for key, value in row.labels.items() if key != "batch_size"})
            lines[others].append((row, size, row.run.metrics[rate]))
    drawn = [sorted(line, key=lambda point: point[1]) for line in lines.values() if len({p[1] for p in line}) > 1]
    data = [styles.trace(line, "lines+markers") for line in drawn[:MOST_LINES]]
    sizes = sorted({size for trace in data for size in trace["x"]})
    note = "Each line holds the other settings fixed." if data else "Sweep batch_size to see this."
    horizontal = axis("batch size", log=True) | ({"tickvals": sizes} if len(sizes) <= 12 else {})
    return chart("Scaling with batch size", note, data, horizontal, vertical)


def _distributions(rows: Sequence[Row], styles: _Styles, cut: str) -> Chart:
    sampled, data = [(row, samples) for row in rows if (samples := _latencies_ms(row))], []
    style = {"type": "box", "orientation": "h", "line": {"width": 1.2}, "hoverinfo": "x", "showlegend": False}
    for position, (row, samples) in enumerate(sampled):
        marker = {"color": styles.marker(row)["color"], "size": 3}
        data.append({"x": samples, "y0": position, "name": label_text(_short(row.labels)), "marker": marker, **style})
    note = f"Single calls, over all processes.{cut}" if data else "Only benchmarks have latency samples."
    names = _names_axis([row for row, _ in sampled])
    return chart("Latency distributions", note, data, axis("ms a call", log=True), names, len(data))


def _stages(rows: Sequence[Row], cut: str) -> Chart:
    stages, data = dict.fromkeys(name for row in rows for name in row.run.stages), []
    style = {"type": "bar", "orientation": "h", "y": list(range(len(rows))), "hoverinfo": "x+name"}
    for name, colour in zip(stages, itertools.cycle(("#9aa7b5", "#e69f00", "#0072b2", "#009e73", "#cc79a7"))):
        seconds = [row.run.stages.get(name, {}).get("seconds") for row in rows]
        data.append({"x": seconds, "name": label_text(name), "marker": {"color": colour}, **style})
    note = f"A build is slow once, and cached after that.{cut}"
    return chart("Stage times", note, data, axis("seconds"), _names_axis(rows), len(rows))


def _latencies_ms(row: Row) -> list[float]:
    """A sample of the run's latencies, evenly spaced in rank, which keeps the shape and both extremes."""
    try:
        processes = read_json(row.run.folder / SAMPLES_NAME)["processes"]
    except RequestError:
        return []
    ordered = sorted(ns for process in processes for ns in process["latencies_ns"])
    return [ns / 1e6 for ns in (*ordered[: -1 : len(ordered) // SAMPLES_PER_RUN + 1], *ordered[-1:])]


def _having(rows: Sequence[Row], metric: str) -> list[Row]:
    return [row for row in rows if metric in row.run.metrics]


def chart(title: str, note: str, data: list[Chart], x: Chart, y: Chart, lines: int = 0) -> Chart:
    layout = {
        "xaxis": x,
        "yaxis": y,
        "height": max(380, 110 + 24 * lines),
        "margin": {"l": 60, "r": 10, "t": 26, "b": 46},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1d2733"},
        "barmode": "stack",
        "hovermode": "closest",
        "legend": {"traceorder": "normal"},
    }
    return {"title": title, "note": note, "data": data, "layout": layout}


def axis(title: str, log: bool = False) -> Chart:
    scale = {"type": "log", "minorloglabels": "complete"} if log else {}
    return {"title": {"text": title}, "gridcolor": "#e3e8ee", "zeroline": False, "automargin": True, **scale}


RATE_AXIS = axis("rows a second") | FROM_ZERO
AUDIO_AXIS = axis("seconds of audio a second") | FROM_ZERO


def _names_axis(rows: Sequence[Row]) -> Chart:
    names = [label_text(_short(row.labels) or row.run.id) for row in rows]
    ticks = {"tickvals": list(range(len(rows))), "ticktext": names, "range": [len(rows) - 0.4, -0.6]}
    return {**ticks, "automargin": True, "showgrid": False, "zeroline": False, "ticklabelstandoff": 6}


def _short(labels: dict[str, str]) -> str:
    obvious = ("model", "engine", "device", "precision", PHASE)
    given = {key: value for key, value in labels.items() if value}
    return ", ".join(text if key in obvious else f"{_bare(key)} {text}" for key, text in given.items())


def _bare(key: str) -> str:
    return key.removesuffix("_size").removeprefix("task.")


def label_text(text: str) -> str:
    """The text, shortened and escaped, since Plotly reads tags and entities in its labels."""
    half = LONGEST_NAME // 2
    return html.escape(text if len(text) <= LONGEST_NAME else f"{text[:half]}…{text[-half:]}", quote=False)


def hover_text(text: str) -> str:
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(text, LONGEST_NAME))
