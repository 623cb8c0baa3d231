"""Fuse attention into ONNX Runtime's own operators, and keep the result only where it runs faster."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.build.build import Build
from pipeline.build.export import rewritten
from pipeline.build.gate import Gate
from pipeline.cache.store import cached_fact, key_of
from pipeline.config.schema import ParityConfig
from pipeline.engines.placement import listed
from pipeline.errors import PipelineError, brief
from pipeline.models.model import Arrays, Part
from pipeline.models.onnx_file import describe_onnx

log = logging.getLogger(__name__)

# Less than this is within the noise of so short a race.
WORTHWHILE_SPEED_UP = 1.02
ROUNDS = 7
RACE_ROWS = 16
# Trying takes seconds, which a model smaller than this never earns back.
FEWEST_WEIGHTS = 1_000_000


def fused(build: Build) -> Build:
    def write(source: Path, to: Path) -> None:
        import onnx_ir
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        model, _ = optimize_for_ort(onnx_ir.load(source, format="protobuf"))
        onnx_ir.save(model, to, external_data=f"{to.name}.data")

    return replace(rewritten(build, "fusion", write), notes={**build.notes, "fusion": {"used": True}})


def could_gain(build: Build) -> bool:
    # A detector takes seconds for each image, so that a race would take minutes.
    if build.model.part is Part.BOXES:
        return False
    return "Softmax" in describe_onnx(build.model.path).operators and build.model.weights >= FEWEST_WEIGHTS


def faster_of_fused_and_plain(build: Build, gate: Callable[[], Gate], limits: ParityConfig) -> Build:
    """The faster graph, raced once for each model and device, so that a resumed or repeated run gets the same one."""

    def race() -> dict[str, Any]:
        log.info("racing a fused graph against the plain one")
        try:
            candidate = fused(build)
            gate().measure(candidate).enforce(limits, "The fused graph")
            if (operators := gate().placement(candidate)) and (heavy := operators.heavy_on_cpu):
                return {"used": False, "reason": f"It leaves {listed(heavy)} on the CPU"}
            speed_up = _speed_up(build, candidate, gate().samples.checks(RACE_ROWS, build.target.device, False))
        except PipelineError as error:
            return {"used": False, "reason": brief(error)}
        if speed_up < WORTHWHILE_SPEED_UP and not candidate.cache_hit:
            shutil.rmtree(candidate.model.path.parent, ignore_errors=True)
        return {"used": speed_up >= WORTHWHILE_SPEED_UP, "speed_up": speed_up}

    verdict = cached_fact(key_of("fusion race", build.identity(), build.device.name), race)
    return replace(fused(build) if verdict["used"] else build, notes={**build.notes, "fusion": verdict})


def _speed_up(plain: Build, candidate: Build, batches: list[Arrays]) -> float:
    """The fused graph's speed-up, from each batch's best time. On one thread, since other work is still starting up."""
    graphs = [replace(build, target=replace(build.target, threads=1)).open() for build in (plain, candidate)]
    # The thread's own time leaves out what other programs take, which would settle a lasting verdict by chance.
    clock = time.perf_counter if plain.is_accelerated else time.thread_time
    best = [[math.inf] * len(batches) for _ in graphs]
    for _ in range(ROUNDS):
        for number, feeds in enumerate(batches):
            for times, graph in zip(best, graphs, strict=True):
                inputs, start = {spec.name: feeds[spec.name] for spec in graph.inputs}, clock()
                graph.run(inputs)
                times[number] = min(times[number], clock() - start)
    for graph in graphs:
        graph.close()
    return sum(best[0]) / sum(best[1])
