"""Configs that take turns on the cores, so that whatever slows the machine slows them all."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from pipeline.config.schema import BenchmarkConfig
from pipeline.process.child import RepeatWanted, SliceWanted
from pipeline.records.run import RunRecord
from pipeline.runs.chain import supervisor_for
from pipeline.runs.helpers import Helpers
from pipeline.runs.supervisor import RunRequest, Steps

#: Makes the request for one more run of a config, given RunRequest's options.
Entry = Callable[..., RunRequest]


def can_be_paced(config: dict[str, Any]) -> bool:
    return bool(config["job"]["_target_"] == BenchmarkConfig._target_)


class Runner:
    """One config in a race. A benchmark is one run that gains a process each round; other jobs run whole each round."""

    def __init__(self, entry: Entry, paced: bool) -> None:
        self._entry, self._paced = entry, paced
        self._steps: Steps | None = None
        self._asks: RepeatWanted | SliceWanted | None = None
        self.runs: list[RunRecord] = []
        #: The figures of each round.
        self.figures: list[dict[str, float]] = []

    def start_round(self, helpers: Helpers) -> None:
        if self._steps is None:
            supervisor = supervisor_for(self._entry(paced=self._paced), helpers)
            self.runs.append(supervisor.record)
            self._steps = supervisor.steps()
            self._answer(None)
        if self._steps:
            self._answer(True)
        else:
            self.figures.append(self.runs[-1].metrics)

    def take_turn(self) -> bool:
        """Run one slice, or return False if its round is over."""
        if has_more := isinstance(self._asks, SliceWanted):
            self._answer(None)
        return has_more

    def finish(self) -> None:
        if self._steps and self.figures:
            self._answer(False)

    def abandon(self) -> None:
        if self._steps:
            self._steps.close()

    def _answer(self, answer: bool | None) -> None:
        steps, self._steps, self._asks = self._steps, None, None
        assert steps is not None
        try:
            self._asks, self._steps = steps.send(answer), steps
        except StopIteration:
            return
        if isinstance(self._asks, RepeatWanted) and self._asks.figures:
            self.figures.append(self._asks.figures)


class Race(AbstractContextManager["Race"]):
    def __init__(self, runners: Sequence[Runner], helpers: Helpers) -> None:
        self.runners, self._helpers, self.rounds = runners, helpers, 0

    def run_round(self) -> None:
        """Time one fresh process of each runner. The order is reversed after every slice and every round."""
        order = list(self.runners)[:: -1 if self.rounds % 2 else 1]
        for runner in order:
            runner.start_round(self._helpers)
        while sum(runner.take_turn() for runner in order):
            order.reverse()
        self.rounds += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with ExitStack() as stack:
            for runner in self.runners:
                stack.callback(runner.abandon)
            for runner in self.runners if kind is None else ():
                runner.finish()
