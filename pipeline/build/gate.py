"""Compare a build with its reference, on the rows and at the batch size that the run will have."""

from dataclasses import dataclass
from functools import cached_property

from pipeline.build.build import Build
from pipeline.build.parity import Parity, compare
from pipeline.build.samples import Samples
from pipeline.cache.store import cached_fact, key_of
from pipeline.devices.cpu import cpu_flags
from pipeline.devices.device import Device
from pipeline.errors import RunError
from pipeline.models.model import Arrays

GATE_VERSION = 1
# Rounding errors show on any row. A rate of agreement needs many.
ROWS_AT_FULL_PRECISION = 16
ROWS_AT_LOWER_PRECISION = 200


@dataclass
class Gate:
    reference: Build
    samples: Samples
    device: Device
    lowered: bool
    calibrated: bool = False
    #: Whether any model had to be run, as opposed to a verdict being read from the cache.
    ran: bool = False
    compile_s: float | None = None

    def identity(self) -> str:
        return key_of(GATE_VERSION, self.reference.identity(), self.samples.identity(), self.calibrated, cpu_flags())

    def measure(self, build: Build) -> Parity:
        key = key_of("parity", self.identity(), build.identity(), build.device.name)
        return Parity(**cached_fact(key, lambda: self._compare(build).to_record()))

    def _compare(self, build: Build) -> Parity:
        self.ran, cases = True, self._cases
        with build.open() as graph:
            actual = [self.samples.answer(feeds, graph.run(feeds)) for feeds, _ in cases]
            self.compile_s = graph.compile_s
        return compare([expected for _, expected in cases], actual, self.samples.origin, self.samples.classifies)

    @cached_property
    def _cases(self) -> list[tuple[Arrays, Arrays]]:
        rows = ROWS_AT_LOWER_PRECISION if self.lowered else ROWS_AT_FULL_PRECISION
        cases, refusal = [], None
        with self.reference.open() as graph:
            for feeds in self.samples.checks(rows, self.device, self.calibrated):
                try:
                    cases.append((feeds, self.samples.answer(feeds, graph.run(feeds))))
                except RunError as error:
                    # A row that the source itself refuses is the job's to report.
                    refusal = error
        if refusal and not cases:
            raise refusal
        return cases
