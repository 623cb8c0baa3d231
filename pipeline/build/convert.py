"""From a model to what an engine opens: export, optimise, quantise or cast, and verify."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pipeline.build import fusion
from pipeline.build.build import Build
from pipeline.build.export import export_to_onnx, rewritten
from pipeline.build.gate import Gate
from pipeline.build.processing.attach import with_processing
from pipeline.build.quantise.search import to_int8
from pipeline.build.samples import Samples
from pipeline.build.settings import BuildSettings
from pipeline.devices.cpu import usable_cores
from pipeline.devices.device import Device
from pipeline.engines.base import Target
from pipeline.engines.onnxruntime import OnnxRuntimeEngine
from pipeline.engines.torch import TorchEngine
from pipeline.models.model import Format

FULL_PRECISIONS = ("fp32", "fp64")


def convert(build: Build, settings: BuildSettings, samples: Callable[[], Samples], has_data: bool) -> Build:
    """Convert the source model that `build` names. Samples are made only if something has to be verified."""
    source, engine, target, limits = build.model, build.engine, build.target, settings.limits
    is_exported = source.format not in engine.formats
    if is_exported:
        exported = export_to_onnx(source, settings.hints, samples)
        exported.parity.enforce(limits, f"The ONNX export of {source.name}", source.precision not in FULL_PRECISIONS)
        model = exported.model
        build = replace(build, model=model, inputs=model.inputs, cache_hit=exported.cache_hit, parity=exported.parity)
    else:
        build = replace(build, cache_hit=True)
    plain, is_reduced = build, target.precision not in FULL_PRECISIONS

    @functools.cache
    def gate() -> Gate:
        return Gate(reference_for(plain), samples(), target.device, is_reduced, scaling=settings.scaling)

    is_onnx, is_recast = build.model.format is Format.ONNX, target.precision != source.precision
    if is_onnx and is_recast and target.precision == "int8":
        build = to_int8(build, gate(), limits, settings.earlier_int8, settings.has_saved_rows)
    elif is_onnx and is_recast and target.precision == "fp16" and engine.needs_fp16_file:
        build = rewritten(fusion.fused(build) if engine.fusion == "on" else build, "fp16", _to_fp16)
    elif is_onnx and engine.fusion == "on":
        build = fusion.fused(build)
    elif is_exported and engine.fusion == "auto" and not is_reduced and fusion.could_gain(build):
        build = fusion.faster_of_fused_and_plain(build, gate, limits)

    is_rewritten = build.model is not plain.model
    if not (is_exported or is_rewritten):
        # Nothing was made, so nothing was found in the cache.
        build = replace(build, cache_hit=False)
    is_altered = is_rewritten or is_recast or engine.compiles or target.device != Device.cpu()
    is_gated = is_altered or (is_exported and has_data)
    build = with_processing(build, settings, gate, is_gated)
    if not is_gated:
        return build
    parity, operators = gate().measure(build), gate().placement(build)
    kept = build.notes.get("int8", {}).get("float_layers")
    what = f"{source.name} on {engine.name} at {target.precision}"
    if operators:
        operators.enforce(what, target.device, engine.strict)
    parity.enforce(limits, f"{what}, even with {len(kept)} layers in float," if kept else what, is_reduced)
    notes = {**build.notes, "export_parity": plain.parity.to_record()} if plain.parity else build.notes
    if gate().compile_s:
        notes = {**notes, "compile_s": gate().compile_s}
    cache_hit = build.cache_hit if is_exported or is_rewritten else engine.compiles and not gate().ran
    return replace(build, parity=parity, notes=notes, cache_hit=cache_hit, operators=operators)


def reference_for(plain: Build) -> Build:
    """The gate's reference: the unaltered graph on the CPU. A torch engine runs the source itself, with no export."""
    is_onnx = plain.model.format is Format.ONNX
    engine = OnnxRuntimeEngine({"graph_optimization_level": "none"}) if is_onnx else TorchEngine()
    parts = {name: reference_for(part) for name, part in plain.parts.items()}
    target = Target(Device.cpu(), plain.model.precision, usable_cores())
    return replace(plain, engine=engine, target=target, parts=parts)


def _to_fp16(source: Path, to: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from pipeline.build.quantise.layers import load_graph, save_graph

    save_graph(convert_float_to_float16(load_graph(source), keep_io_types=True), to)
