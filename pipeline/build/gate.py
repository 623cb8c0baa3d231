"""Compare a build with its reference, on the rows and at the batch size that the run will have."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from pipeline.build.build import Build
from pipeline.build.graph import CallSession, Graph
from pipeline.build.parity import Parity
from pipeline.build.samples import Samples
from pipeline.cache.store import cached_fact, key_of
from pipeline.devices.cpu import cpu_flags
from pipeline.devices.device import Device
from pipeline.engines.placement import Placement
from pipeline.errors import RunError
from pipeline.models.model import Arrays
from pipeline.models.processing import PixelScaling
from pipeline.process.parent import in_fresh_process

GATE_VERSION = 3
# Rounding errors show on any row. A rate of agreement needs many.
ROWS_AT_FULL_PRECISION = 16
ROWS_AT_LOWER_PRECISION = 200


@dataclass
class Gate:
    reference: Build
    samples: Samples
    device: Device
    #: Whether the build runs below fp32.
    is_reduced: bool
    calibrated: bool = False
    #: Whether any model had to be run, as opposed to a verdict being read from the cache.
    ran: bool = False
    compile_s: float | None = None
    #: If pixels are to cross as bytes, noise is rounded to what bytes stand for.
    scaling: PixelScaling | None = None
    _shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def identity(self) -> str:
        rows = [self.samples.identity(), self.calibrated, cpu_flags(), *["rounded"] * self._rounds_noise]
        return key_of(GATE_VERSION, self.reference.identity(), *rows)

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """The source's outputs, in their order, with the shapes that they had in one call."""
        assert self._cases
        return self._shapes

    @property
    def _rounds_noise(self) -> bool:
        return bool(self.scaling) and self.samples.origin == "synthetic"

    def measure(self, build: Build) -> Parity:
        return Parity(**self._verdict(build)["parity"])

    def placement(self, build: Build) -> Placement | None:
        found = self._verdict(build)["operators"]
        return Placement(**found) if found else None

    def _verdict(self, build: Build) -> dict[str, Any]:
        where = [build.device.name, build.device.facts.driver]
        processing = build.opened_model.processing
        key = key_of(
            "verdict", self.identity(), build.identity(), *where, *(processing.identity() if processing else ())
        )
        return cached_fact(key, lambda: self._compare(build))

    def _compare(self, build: Build) -> dict[str, Any]:
        self.ran, cases = True, self._cases
        trial = (build, [feeds for feeds, _ in cases], self.samples.answer)
        if build.engine.is_exclusive(build.target.device):
            # Opened here, a TPU would stay locked against the job.
            actual, operators, self.compile_s = in_fresh_process(_run_build, *trial, threads=build.target.threads)
        else:
            actual, operators, self.compile_s = _run_build(*trial)
        parity = self.samples.compare([expected for _, expected in cases], actual)
        return {"parity": parity.to_record(), "operators": operators and asdict(operators)}

    @cached_property
    def _cases(self) -> list[tuple[Arrays, Arrays]]:
        rows = ROWS_AT_LOWER_PRECISION if self.is_reduced else ROWS_AT_FULL_PRECISION
        cases, refusal = [], None

        def watched(feeds: Arrays) -> Arrays:
            outputs = source.run(feeds)
            self._shapes = {name: getattr(output, "shape", ()) for name, output in outputs.items()}
            return outputs

        with self.reference.open() as source:
            graph = Graph(CallSession(watched), source.inputs, self.reference.target, source.engine)
            graph.parts = source.parts
            for feeds in self.samples.checks(rows, self.device, self.calibrated):
                feeds = self.scaling.rounded(feeds) if self.scaling and self._rounds_noise else feeds
                try:
                    cases.append((feeds, self.samples.answer(graph, feeds)))
                except RunError as error:
                    # A row that the source itself refuses is the job's to report.
                    refusal = error
            if self.is_reduced and cases:
                further = self.samples.further_checks([answer for _, answer in cases], self.device)
                cases += [(feeds, self.samples.answer(graph, feeds)) for feeds in further]
        if refusal and not cases:
            raise refusal
        return cases


def _run_build(
    build: Build, batches: list[Arrays], answer: Callable[[Graph, Arrays], Arrays]
) -> tuple[list[Arrays], Placement | None, float | None]:
    with build.open() as graph:
        answers = [answer(graph.checking(), feeds) for feeds in batches]
        # Each graph of a model that has several has been placed already, on its own inputs.
        is_placed = build.is_accelerated and not build.parts
        return answers, graph.locate_operators(batches[0]) if is_placed else None, graph.compile_s
