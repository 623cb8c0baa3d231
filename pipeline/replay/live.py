"""A comparison that measures both sides afresh, in turns, until it can decide."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.analysis.comparison import Case, Comparison, verdict_on
from pipeline.analysis.figures import Ratio, as_cost, paired_ratio, speed_metric
from pipeline.analysis.labels import SIDE, describe
from pipeline.files import user_path
from pipeline.records.run import RunRecord
from pipeline.replay.restore import Restored, own_config, restore
from pipeline.replay.unchanged import require_same_models
from pipeline.runs.launch import Launch
from pipeline.runs.race import Race, Runner, can_be_paced
from pipeline.runs.supervisor import RunRequest
from pipeline.sweeps.sweep import Sweep

log = logging.getLogger(__name__)

#: The pairs that run whatever the budget says, since fewer give no interval.
FEWEST_PAIRS = 2
PAIRS_TO_DECIDE = 5
MOST_PAIRS = 200
# Looking after every pair gives chance many tries, so stopping early takes more than the 95% that is reported.
CONFIDENCE_TO_STOP = 0.99


def compare_live(stored: Comparison, launch: Launch, budget_s: float, trust: bool) -> tuple[Comparison, Sweep]:
    deadline = time.monotonic() + budget_s
    originals = [(case.base[-1], case.new[-1]) for case in stored.cases]
    restored = [[restore(run, launch, trust) for run in pair] for pair in originals]
    config = own_config(launch) | {"tracking": restored[0][1].config["tracking"]}
    sweep = Sweep.new("compare", user_path(config["output_dir"]), launch.overrides, config)
    live = replace(stored, cases=[])
    with sweep.held(launch.helpers.tracker):
        sweep.begin(launch.helpers.tracker)
        for number, (case, pair, sides) in enumerate(zip(stored.cases, originals, restored, strict=True)):
            share_s = (deadline - time.monotonic()) / (len(originals) - number)
            log.info("[%d/%d] %s", number + 1, len(originals), describe(case.labels) or "BASE and NEW, in turns")
            runners = [_runner(sweep, *side, config) for side in zip(("base", "new"), pair, sides, strict=True)]
            with Race(runners, launch.helpers) as race:
                ratio = _until_decided(race, speed_metric(pair), stored.threshold, time.monotonic() + share_s)
            live.cases.append(Case(case.labels, runners[0].runs, runners[1].runs, ratio))
        sweep.record.conclusion = [live.conclusion]
    return live, sweep


def _runner(sweep: Sweep, side: str, old: RunRecord, restored: Restored, ours: dict[str, Any]) -> Runner:
    tracking = {**ours["tracking"], "tags": {**ours["tracking"]["tags"], SIDE: side}}
    config = {**restored.config, "tracking": tracking}
    repeating: dict[str, Any] = {"reproduces": {"id": old.id}, "on_finished": partial(require_same_models, old)}

    def entry(**options: Any) -> RunRequest:
        return restored.placed(sweep.request(config, old.overrides, **options, **repeating))

    return Runner(entry, can_be_paced(config))


def _until_decided(race: Race, metric: str, threshold: float, deadline: float) -> Ratio:
    def costs(runner: Runner) -> Sequence[float]:
        return [as_cost(figures[metric], metric) for figures in runner.figures]

    while True:
        start = time.monotonic()
        race.run_round()
        base, new = map(costs, race.runners)
        log.info("  pair %d: %.3fx", race.rounds, new[-1] / base[-1])
        verdict = verdict_on(paired_ratio(new, base, CONFIDENCE_TO_STOP), threshold)
        is_decided = race.rounds >= PAIRS_TO_DECIDE and verdict != "inconclusive"
        has_time = 2 * time.monotonic() - start < deadline and race.rounds < MOST_PAIRS
        if is_decided or (race.rounds >= FEWEST_PAIRS and not has_time):
            return paired_ratio(new, base)
