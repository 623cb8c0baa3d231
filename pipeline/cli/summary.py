"""What a run or a sweep prints when it ends."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.analysis.comparison import Difference
from pipeline.analysis.figures import COST
from pipeline.analysis.labels import describe
from pipeline.analysis.ranking import Report
from pipeline.analysis.text import FIGURES, SETTINGS, figure, figures_for
from pipeline.cli.chain_summary import print_steps
from pipeline.cli.score_lines import print_scores
from pipeline.cli.terminal import print_table, say, short_path
from pipeline.engines.placement import listed
from pipeline.files import is_uri
from pipeline.jobs.load.bounds import in_words
from pipeline.records.run import DISAGREEMENTS_NAME, LOADGEN_FOLDER, PLOT_NAME, RunRecord, Section, SweepRecord
from pipeline.records.steps import seconds_of

#: The most rows that a table prints. A longer table is cut on the terminal, and whole in the files.
MOST_ROWS = 40
WORK = ("match", "read", "preprocess", "infer", "write")
#: From this share of time in the model, a faster host would gain a quarter at most.
DEVICE_BOUND = 0.8
ROW_KINDS = ("reused", "repeated", "failed", "truncated", "unfinished", "resumed")


def print_run(record: RunRecord) -> None:
    if record.steps:
        _print_chain(record)
    else:
        _print_one_model(record)
    if unit := record.data.get("cost_unit"):
        say(
            f"Cost: {figure(record.metrics[COST])} a million {unit}, at price_per_hour={record.config.price_per_hour:g}"
        )
    print_warnings(record.warnings)
    print_whereabouts(record)


def _print_chain(record: RunRecord) -> None:
    print_steps(record)
    say(f"Took {seconds_of(record):.1f} s, and {figure(record.metrics.peak_rss_mb)} MB at the peak")
    _print_output(record)


def _print_one_model(record: RunRecord) -> None:
    settings = {name: show(record) for name, show in SETTINGS.items()}
    figures = {name: show(record) for name, show in figures_for([record], FIGURES).items()}
    cells = {"engine": settings.pop("engine"), **figures}
    say(f"\n{describe(settings)}\n")
    print_table(list(cells), [list(cells.values())], FIGURES)
    say()
    _print_details(record)
    if record.profile:
        _print_profile(record, "")


def print_sweep(record: SweepRecord, report: Report | None) -> None:
    if report:
        print_report(report)
        print_warnings(record.warnings)
        print_report_files(record.folder)
        print_whereabouts(record)


def print_report(report: Report) -> None:
    print_groups(report, MOST_ROWS)
    for row in report.rows[:MOST_ROWS]:
        if row.run.profile:
            _print_profile(row.run, row.name)
    print_warnings(report.main_warnings())
    say(*report.headlines, sep="\n")


def print_groups(report: Report, most: int) -> None:
    say(f"\n{describe(report.shared)}")
    for group in report.groups:
        headers, cells, numeric = group.table(brief=True)
        say(f"\n{group.title}:")
        print_table(headers, cells[:most], numeric)
        if len(cells) > most:
            say(f"... and {len(cells) - most:,} more in the report.")
        if group.note:
            say(group.note)
    say()
    for row in report.unfinished[:most]:
        say(f"{row.name}: {row.problem}")
    if len(report.unfinished) > most:
        say(f"... and {len(report.unfinished) - most:,} more that did not finish.")


def print_report_files(folder: Path) -> None:
    say(f"Report: {short_path(folder / 'report.html')} (and .md, .csv, .json)")
    if (folder / DISAGREEMENTS_NAME).is_file():
        say(f"Rows on which runs disagree: {short_path(folder / DISAGREEMENTS_NAME)}")


def print_differences(found: Sequence[Difference], before: str, after: str) -> None:
    say()
    if found:
        rows = ([each.part, each.key, *(_cut(each.key, v) for v in (each.base, each.new))] for each in found)
        print_table(["differs in", "key", before, after], rows)
    else:
        say("The config, model and environment are the same.")
    say()


def _cut(key: str, value: str) -> str:
    return value[:12] if key.endswith(("sha256", "git_commit")) and value else value or "-"


def print_warnings(warnings: Iterable[str]) -> None:
    sys.stdout.flush()
    for warning in warnings:
        say(f"warning: {warning}", file=sys.stderr)


def print_whereabouts(record: RunRecord) -> None:
    say(f"Saved in {short_path(record.folder)}")
    if record.run_id:
        say(f"In MLflow as {record.run_id}, at {record.tracking.uri} (see `pipeline ui`)")


def _print_details(record: RunRecord) -> None:
    cached = {"build": " (cached)" if record.build.get("cache_hit") else ""}
    say("Stages:", ", ".join(f"{name} {s.seconds:.1f} s{cached.get(name, '')}" for name, s in record.stages.items()))
    if int8 := record.build.get("int8"):
        adjusted = f" and {int8.adjustment}" if "adjustment" in int8 else ""
        say(f"int8: {int8.recipe}{adjusted}, with {len(int8.float_layers)} layers kept in float")
    if reference := record.build.get("reference"):
        say(f"Reference library: {_reference_finding(reference)}")
    if "output" in record.data:
        metrics = record.metrics
        kinds = [work for work in WORK if f"{work}_s" in metrics]
        split = ", ".join(f"{work} {metrics[f'{work}_s']:.2f} s" for work in kinds)
        say(f"Work, summed over threads: {split}; {metrics.predict_s:.2f} s on the clock")
        if "device_busy" in metrics:
            say(_limit(metrics))
        _print_output(record)
    if "timed_row_numbers" in record.data:
        _print_timed_rows(record)
    print_scores(record)
    if "cer" in (parity := record.build.get("parity", {})) and "url" not in record.engine:
        say(f"Gate: the same text as the source on {parity.agreement:.0%} of {parity.rows} {parity.samples} clips")
    if record.scenario:
        _print_scenario(record)
    if record.workers:
        _print_workers(record)
    if "url" in record.engine:
        _print_server(record)
    else:
        _print_device(record)


def _limit(metrics: Section) -> str:
    busy = f"calls of the model filled {metrics.device_busy:.0%} of the time"
    if metrics.device_busy >= DEVICE_BOUND:
        return f"Limit: the device; {busy}"
    most = max((work for work in WORK if work != "infer"), key=lambda work: metrics[f"{work}_s"])
    return f"Limit: the host, where most time went to {most}; {busy}"


def _print_server(record: RunRecord) -> None:
    engine, build = record.engine, record.build
    facts = [f"which calls its model {engine.served_model}"] if "served_model" in engine else []
    facts += ["on this machine, so it shares the cores with the client"] if engine.on_this_machine else []
    say(f"Server: {', '.join([engine.url, *facts])}. Its device and precision are unknown.")
    if retried := record.metrics.get("requests_retried"):
        say(f"Requests that were sent again: {retried:,}")
    if build.answers_checked:
        say(f"Gate: the server's answers match {record.model.name} on {build.parity.rows} {build.parity.samples} rows")
    else:
        say(f"The answers were not checked: {build.reason}.")


def _print_output(record: RunRecord) -> None:
    metrics, output = record.metrics, record.data.output
    counts = {kind: count for kind in ROW_KINDS if (count := metrics.get(f"rows_{kind}"))}
    if counts.keys() & {"reused", "repeated"}:
        counts = {"computed": metrics.rows_computed} | counts
    notes = "".join(f", {count:,} {kind}" for kind, count in counts.items())
    parts = f" in {metrics.parts:,} part{'s' * (metrics.parts > 1)}" if "parts" in metrics else ""
    say(f"Wrote {output if is_uri(output) else short_path(Path(output))}: {metrics.rows:,} rows{parts}{notes}")
    if counts.get("reused") and not metrics.rows_computed:
        say("Nothing was computed: every row already had its result.")


def _print_timed_rows(record: RunRecord) -> None:
    data = record.data
    which = f"{data.timed_rows} of {data.rows:,} rows" if "path" in data else f"{data.timed_rows} built-in rows"
    cut = f", at most the first {data.timed_rows_cut_to_s:.0f} s of each" if "timed_rows_cut_to_s" in data else ""
    say(f"Timed on {which}{cut}")


def _reference_finding(reference: Section) -> str:
    if not reference.checked:
        return f"not compared ({reference.reason})"
    return f"same answers on {reference.rows} test rows (err {reference.max_error:.0e})"


def _print_scenario(record: RunRecord) -> None:
    if rate := record.metrics.get("max_load_per_s"):
        say(
            f"Holds {figure(rate)} queries a second with {in_words(record.config.job)}; flat out "
            f"it does {figure(record.metrics.capacity_per_s)}. Plot: {short_path(record.folder / PLOT_NAME)}"
        )
    say(f"LoadGen's logs, which are no official MLPerf result: {short_path(record.folder / LOADGEN_FOLDER)}")


def _print_workers(record: RunRecord) -> None:
    metrics = record.metrics
    say(f"Ray: joined in {metrics.cluster_start_s:.1f} s, first result {metrics.first_result_s:.1f} s later")
    for host in list(dict.fromkeys(worker.host for worker in record.workers))[:MOST_ROWS]:
        own = [worker for worker in record.workers if worker.host == host]
        rates = sorted(worker.throughput_per_s for worker in own)
        span = "-".join(dict.fromkeys(map(figure, (rates[0], rates[-1]))))
        workers = "1 worker," if len(own) == 1 else f"{len(own)} workers, each"
        say(f"  {host}: {sum(worker.rows for worker in own):,} rows by {workers} at {span} rows/s")


def _print_device(record: RunRecord) -> None:
    device, engine = record.device, record.engine
    facts = [f"one of {device['count']} that share the streams"] if "count" in device else []
    facts += ["in software"] if device.get("software") else []
    facts += [f"driver {device.driver}"] if "driver" in device else []
    facts += [f"TF32 {'on' if engine.tf32 else 'off'}"] if "tf32" in engine else []
    if not device.get("resolved", "cpu").startswith("cpu"):
        facts += ["copies to and from it are timed"] if engine.get("copies_timed") else []
    if device.get("reason", "requested") != "requested":
        facts.append(f"chosen by {device.requested} (`pipeline devices` says why)")
    if facts:
        say(f"Device: {', '.join([device.name, *facts])}")
    if operators := engine.get("operators"):
        for where, kinds in ((device.resolved, operators.device), ("the CPU", operators.cpu)):
            say(f"Operators on {where}: {sum(kinds.values())}{f' ({listed(kinds)})' if kinds else ''}")


def _print_profile(record: RunRecord, label: str) -> None:
    say(f"\nTop operators{f' of {label}' if label else ''}:")
    operators = record.profile.operators
    rows = ([row.operator, f"{row.share:.1%}", figure(row.ms_per_call), f"{row.count:g}"] for row in operators)
    print_table(["operator", "share", "ms a call", "count"], rows, numeric=["share", "ms a call", "count"])
    say(f"Trace, for Perfetto: {short_path(record.folder / record.profile.trace)}\n")
