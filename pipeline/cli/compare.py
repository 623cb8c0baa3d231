"""`pipeline compare`."""

import argparse
import json
import math
import statistics
from collections.abc import Sequence

from pipeline.analysis.comparison import DEFAULT_THRESHOLD, Case, Comparison, match_cases
from pipeline.analysis.figures import as_cost
from pipeline.analysis.labels import describe
from pipeline.analysis.text import figure
from pipeline.cli.arguments import add_trust, launched, parser_for
from pipeline.cli.summary import print_differences, print_warnings, print_whereabouts
from pipeline.cli.terminal import print_table, say
from pipeline.errors import RequestError, RunError
from pipeline.records.run import RunRecord
from pipeline.replay.live import compare_live
from pipeline.replay.restore import own_config
from pipeline.runs.stored import runs_named

REGRESSION = 3
RUN = "a run or a sweep: its folder, its id or its MLflow id"


def main(arguments: list[str]) -> int:
    flags, sweep = _parser().parse_intermixed_args(arguments), None
    with launched(flags) as launch:
        config, helpers = own_config(launch), launch.helpers
        with runs_named(flags.base, config, helpers) as base, runs_named(flags.new, config, helpers) as new:
            comparison = match_cases(base, new, flags.threshold)
        _require_cases(comparison, base)
        stored = comparison.differences
        if flags.live:
            comparison, sweep = compare_live(comparison, launch, flags.budget, flags.trust)
        elif not flags.allow_different_hardware:
            comparison.require_one_machine()
    if flags.json:
        say(json.dumps(comparison.to_dict(), indent=2))
    else:
        _print(comparison, flags.live)
    if sweep:
        lost = ", ".join(each.key for each in stored if each.key.startswith(("packages.", "python")))
        note = f"The stored runs differ in {lost}, but --live ran both sides on what is installed now."
        print_warnings([*([note] if lost else []), *sweep.record.warnings])
        if not flags.json:
            print_whereabouts(sweep.record)
    return REGRESSION if comparison.verdict(comparison.worst) == "slower" else 1 if comparison.problems else 0


def _parser() -> argparse.ArgumentParser:
    overrides = "where ids are found (output_dir=, tracking.uri=); with --live, settings for both sides"
    parser = parser_for("compare", "Is NEW slower than BASE? Exits with 3 if it is.", overrides, base=RUN, new=RUN)
    add, smallest = parser.add_argument, "the smallest change that matters; 5%% unless given"
    add("--threshold", type=_share, default=DEFAULT_THRESHOLD, metavar="SHARE", help=smallest)
    add("--live", action="store_true", help="run both sides again, in turns, until the verdict is clear")
    add("--budget", "--budget-s", type=_number, default=120.0, metavar="SECONDS", help="for --live (default: 120)")
    add("--allow-different-hardware", action="store_true", help="judge runs from different machines")
    add("--json", action="store_true", help="print ratio, interval, verdict and the rest as JSON")
    add_trust(parser)
    return parser


def _share(text: str) -> float:
    """Parse a share. 5%, 5 and 0.05 are all the same."""
    value = _number(text.removesuffix("%"), "5% or 0.05")
    return value / 100 if text.endswith("%") or value >= 1 else value


def _number(text: str, example: str = "120") -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0. Write it as {example}.")


def _require_cases(comparison: Comparison, base: Sequence[RunRecord]) -> None:
    if comparison.cases:
        return
    if not any(run.status == "finished" for run in base):
        raise RequestError("BASE has no finished run, so there is nothing to compare with. Name one that finished.")
    if comparison.failed:
        raise RunError("\n  ".join(["NEW did not finish.", *comparison.failed]))
    sides = {"BASE": comparison.missing, "NEW": comparison.added}
    has = [f"{side} has: {'; '.join(map(describe, cases[:5])) or 'no finished run'}" for side, cases in sides.items()]
    raise RequestError("\n  ".join(["No case is on both sides. Name two runs, or sweeps over the same keys.", *has]))


def _print(comparison: Comparison, live: bool) -> None:
    keys = list(comparison.cases[0].labels)
    numeric = ["BASE", "NEW", "processes", "time, NEW/BASE (95%)"]
    say()
    rows = ([*case.labels.values(), *_figures(case), comparison.verdict(case)] for case in comparison.cases)
    print_table([*keys, "metric", *numeric, "verdict"], rows, numeric)
    print_differences(comparison.differences, "BASE", "NEW")
    for title, cases in (("Missing from NEW", comparison.missing), ("Added in NEW", comparison.added)):
        for labels in cases:
            say(f"{title}: {describe(labels)}")
    for problem in comparison.problems:
        say(f"Failed in NEW: {problem}")
    say(comparison.conclusion)
    if comparison.verdict(comparison.worst) == "inconclusive":
        say("To decide, " + ("raise --budget or --threshold." if live else "add --live, or raise job.repeats."))


def _figures(case: Case) -> list[str]:
    values = (figure(as_cost(statistics.geometric_mean(costs), case.metric)) for costs in case.costs)
    return [case.metric, *values, " + ".join(str(len(costs)) for costs in case.costs), str(case.ratio)]
