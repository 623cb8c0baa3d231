"""The export itself, and its check on shapes that the exporter never saw."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pipeline.build.graph import Graph
from pipeline.build.inputs import InputHints, batch_size_of, fixed_batch_of, sequence_limit, synthetic_inputs
from pipeline.build.parity import Parity, compare
from pipeline.build.queries import in_same_order
from pipeline.build.samples import FREE_SIZE, Samples
from pipeline.devices.cpu import usable_cores
from pipeline.devices.device import Device
from pipeline.engines.base import Target
from pipeline.engines.onnxruntime import OnnxRuntimeEngine
from pipeline.engines.torch.arrays import to_arrays, to_tensors
from pipeline.errors import ConversionError, PipelineError, RequestError, brief
from pipeline.models.model import Arrays, Format, Model, Part, TensorSpec
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.torch_module import TorchModule, load_module

# (batch, sequence). An example size of 0 or 1 would freeze its axis, and equal sizes would tie two axes.
EXAMPLE = (3, 11)
CHECKS = ((1, 7), (4, 29), (2, 150))
#: (height, width) for each of those, where a model takes any.
IMAGE_SIZES = ((224, 288), (203, 167), (160, 225), (320, 192))
REAL_ROWS = 16
# Its images are some twenty times as large as a classifier's.
REAL_ROWS_OF_A_DETECTOR = 3
OPSET = 20
NO_ASSERTIONS = "TRANSFORMERS_DISABLE_TORCH_CHECK"

Specs = Sequence[TensorSpec]


class _PositionalModule(torch.nn.Module):
    def __init__(self, source: TorchModule) -> None:
        super().__init__()
        self.source, self.module = source, source.module

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        names = (spec.name for spec in self.source.inputs)
        return tuple(self.source(dict(zip(names, tensors, strict=True))).values())


def export_and_verify(model: Model, specs: Specs, hints: InputHints, samples: Samples | None, path: Path) -> Parity:
    source = load_module(model)
    cases = _cases(source, specs, hints, model.part is not None)
    if len(cases) <= 1:
        # The source itself takes one shape only.
        feeds = [synthetic_inputs(specs, hints, batch_size_of(specs, hints, None), seed) for seed in (0, 1)]
        specs = tuple(replace(spec, shape=feeds[0][spec.name].shape) for spec in specs)
        try:
            cases = [(inputs, _run(source, inputs)) for inputs in feeds]
        except Exception as error:
            shapes = "; ".join(map(str, specs))
            raise RequestError(
                f"{model.name} fails on {shapes}: {brief(error)}. Check data.shapes and data.dtypes."
            ) from error
    (example, example_outputs), *checks = cases
    rows = REAL_ROWS_OF_A_DETECTOR if model.part is Part.BOXES else REAL_ROWS
    batches = samples.checks(rows, Device.cpu(), calibrated=False) if samples else []
    # A task's batch may hold more than the model's inputs.
    real = _accepted(source, [{spec.name: each[spec.name] for spec in specs if spec.name in each} for each in batches])
    checks += real
    if not example_outputs:
        raise RequestError(f"{model.name} returns no tensor. Return a tensor, or a tuple or dict of them.")
    try:
        with _without_assertions() if model.part is Part.BOXES else nullcontext():
            _export(source, specs, example, list(example_outputs), path)
        exported = replace(model, format=Format.ONNX, path=path)
        target = Target(Device.cpu(), model.precision, usable_cores())
        session = OnnxRuntimeEngine().open(exported, target)
        with Graph(session, describe_onnx(path).inputs, target, "onnxruntime") as graph:
            actual = [graph.run({spec.name: inputs[spec.name] for spec in graph.inputs}) for inputs, _ in checks]
    except Exception as error:
        cause = error if isinstance(error, PipelineError) else error.__cause__ or error
        raise ConversionError(
            f"{model.name} cannot be exported to ONNX: {brief(cause)}. Use engine=torch, which needs no export."
        ) from error
    expected = [outputs for _, outputs in checks]
    actual = list(map(in_same_order, expected, actual)) if model.part is Part.BOXES else actual
    return compare(expected, actual, samples.origin if samples and real else "synthetic")


@contextmanager
def _without_assertions() -> Iterator[None]:
    """Some detectors assert their own shapes, with an operator that ONNX lacks."""
    was_set = NO_ASSERTIONS in os.environ
    os.environ.setdefault(NO_ASSERTIONS, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[NO_ASSERTIONS]


def _cases(source: TorchModule, specs: Specs, hints: InputHints, varies_images: bool) -> list[tuple[Arrays, Arrays]]:
    """Inputs and the source's outputs, example first, for each of our shapes that the source takes."""
    fixed, candidates = fixed_batch_of(specs), []
    tokens = {spec.name for spec in specs if spec.shape == ("batch", "sequence")}
    shapes = {name: shape for name, shape in hints.shapes.items() if name not in tokens}
    for seed, (batch, sequence) in enumerate((EXAMPLE, *CHECKS)):
        length = min(sequence, sequence_limit(specs) or sequence)
        images = {spec.name: (batch, 0, *IMAGE_SIZES[seed]) for spec in specs if varies_images and _is_any_image(spec)}
        sized = replace(hints, free_size=FREE_SIZE, sequence_length=length, shapes=shapes | images)
        candidates.append(synthetic_inputs(specs, sized, fixed or batch, seed, padded=True))
    return _accepted(source, candidates)


def _is_any_image(spec: TensorSpec) -> bool:
    return (spec.shape or ())[2:] == ("height", "width")


def _accepted(source: TorchModule, candidates: list[Arrays]) -> list[tuple[Arrays, Arrays]]:
    cases = []
    for inputs in candidates:
        with suppress(Exception):
            cases.append((inputs, _run(source, inputs)))
    return cases


def _run(source: TorchModule, inputs: Arrays) -> Arrays:
    with torch.no_grad():
        return to_arrays(source(to_tensors(inputs)))


def _export(source: TorchModule, specs: Specs, example: Arrays, outputs: list[str], path: Path) -> None:
    tensors = tuple(to_tensors(example).values())
    axes = {
        spec.name: {position: axis for position, axis in enumerate(spec.shape or ()) if isinstance(axis, str)}
        for spec in specs
    }
    names: dict[str, Any] = {"input_names": list(axes), "output_names": outputs, "opset_version": OPSET}
    if isinstance(source.module, torch.jit.ScriptModule):
        # Only the older exporter reads TorchScript.
        torch.onnx.export(source.module, tensors, path, dynamo=False, dynamic_axes=axes, **names)
        return
    if source.program is not None:
        program = torch.onnx.export(source.program, verbose=False, **names)
    else:
        if hasattr(source.module, "set_attn_implementation"):
            # Fused attention exports with NaN guards and extra copies, and runs slower than the plain form.
            source.module.set_attn_implementation("eager")  # type: ignore[operator]
        shapes = (tuple(axes.values()),) if any(axes.values()) else None
        program = torch.onnx.export(
            _PositionalModule(source).eval(), tensors, dynamic_shapes=shapes, verbose=False, **names
        )
    assert program is not None
    program.save(path, external_data=True)
