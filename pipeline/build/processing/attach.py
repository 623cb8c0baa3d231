"""Add a task's pixel scaling and postprocessing to its build, where the engine runs them right."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.build.build import Build
from pipeline.build.export import rewritten
from pipeline.build.gate import Gate
from pipeline.build.settings import BuildSettings
from pipeline.cache.store import cached_fact, key_of
from pipeline.errors import DiskFullError, PipelineError, brief
from pipeline.models.formula import READ, Formula, Symbol
from pipeline.models.model import Format
from pipeline.models.processing import ANSWER, Processing

log = logging.getLogger(__name__)

# Raise this when a change of ours alters what an engine makes of a formula.
PROCESSING_VERSION = 1


def with_processing(build: Build, settings: BuildSettings, gate: Callable[[], Gate], is_gated: bool) -> Build:
    """The build with its processing in it, or else as it was, with the reason in its notes. The answers are the same.

    `is_gated` says that the gate will judge the result on the run's rows. If not, it does so here, once for any rows.
    """
    if not ((settings.postprocess or settings.scaling) and build.can_process):
        return build
    try:
        processing = _processing_for(build, settings, gate)
        if not (processing.scaling or processing.formula):
            return build
        processed = _with(build, processing)
        if is_gated:
            gate().measure(processed)
        else:
            key = key_of("processing", PROCESSING_VERSION, build.identity(), processing.identity(), settings.parity)
            cached_fact(key, lambda: gate().measure(processed).enforce(settings.limits, "It", gate().is_reduced))
    except DiskFullError:
        raise
    except PipelineError as error:
        # If the model itself is at fault, that shows again without the processing.

        log.debug("The processing stays on the host.", exc_info=True)
        return replace(build, notes={**build.notes, "processing": {"on_device": [], "reason": brief(error)}})
    parts = ["pixel scaling"] * bool(processing.scaling) + ["postprocessing"] * bool(processing.formula)
    return replace(processed, notes={**build.notes, "processing": {"on_device": parts}})


def _processing_for(build: Build, settings: BuildSettings, gate: Callable[[], Gate]) -> Processing:
    key = key_of("output shapes", build.identity(), build.model.part)
    # As pairs, which keep their order.
    shapes = dict(cached_fact(key, lambda: list(gate().output_shapes().items())))
    scaling, postprocess = settings.scaling, settings.postprocess
    if scaling and all((spec.name, spec.dtype) != (scaling.input, "float32") for spec in build.inputs):
        scaling = None
    processing = Processing(key_of(build.model), tuple(shapes), scaling)
    if not postprocess:
        return processing
    inputs = {spec.name: Symbol(READ, argument=spec.name) for spec in build.inputs}
    outputs = {name: Symbol(READ, argument=name, shape=tuple(shape)) for name, shape in shapes.items()}
    results = {ANSWER + name: result for name, result in postprocess(inputs, outputs).items()}
    return replace(processing, formula=Formula.of(results), key=postprocess.key)


def _with(build: Build, processing: Processing) -> Build:
    model = build.model
    if model.format is Format.ONNX:
        how = ["processing", PROCESSING_VERSION, processing.identity()]
        model = rewritten(build, how, partial(_write, processing)).model
    return replace(build, processed=replace(model, inputs=build.model.inputs, processing=processing))


def _write(processing: Processing, source: Path, to: Path) -> None:
    from pipeline.build.processing.onnx_nodes import write_with

    write_with(processing, source, to)
