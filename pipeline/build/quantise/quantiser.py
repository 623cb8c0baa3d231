"""Write a graph in eight bits. What that takes to know of the rows is measured once for all of a search's attempts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnxruntime import quantization

from pipeline.build.gate import Gate
from pipeline.build.quantise.activations import Probe
from pipeline.build.quantise.bias import corrected_biases, set_biases
from pipeline.build.quantise.layers import insert_before, load_graph, rounded_weight, save_graph, weighted_layers
from pipeline.build.quantise.per_token import scale_per_token
from pipeline.build.quantise.recipe import Int8Recipe
from pipeline.build.quantise.smoothing import smooth, smoothing_scales
from pipeline.errors import RequestError
from pipeline.models.model import Arrays

#: A channel's peak takes more rows to show than its mean does.
PEAK_ROWS, MEAN_ROWS = 72, 16


@dataclass
class Quantiser:
    gate: Gate
    recipe: Int8Recipe
    #: A folder that lasts as long as the search.
    scratch: Path

    def write(self, source: Path, to: Path, kept: Collection[str], is_adjusted: bool) -> None:
        """The layers named in `kept` stay in float."""
        model = load_graph(source)
        if not self.recipe.is_calibrated:
            if is_adjusted:
                smooth(model, self.scales, kept)
            quantise(model, to, self.recipe, kept)
            return
        static = {
            "calibration_data_reader": _CalibrationRows(self._calibration),
            "calibration_cache_path": (ranges := self.scratch / "ranges.json"),
            "activation_type": quantization.QuantType.QUInt8,
        }
        if is_adjusted:
            if not ranges.exists():
                # The ranges are those of the graph as it came, whichever build is the first to need them.
                self.write(source, self.scratch / "plain.onnx", (), is_adjusted=False)
            set_biases(model, self.biases, kept)
            # On 256 levels, the scores of two classes would often tie.
            static["extra_options"] = {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]}
        quantise(model, to, self.recipe, kept, **static)
        if is_adjusted and kept:
            _fence_off(to, kept)

    def probe(self, rows: int) -> Probe:
        """The calibration rows, or with no data those of the gate."""
        gate = self.gate
        batches = gate.samples.calibration()[:rows] or gate.samples.checks(rows, gate.device, False)
        return Probe(gate.reference, gate.samples, batches)

    @cached_property
    def scales(self) -> dict[str, np.ndarray]:
        return smoothing_scales(load_graph(self.gate.reference.model.path), self.probe(PEAK_ROWS))

    @cached_property
    def biases(self) -> dict[str, np.ndarray]:
        model = load_graph(self.gate.reference.model.path)
        return corrected_biases(model, self.recipe.levels, self.probe(MEAN_ROWS))

    @cached_property
    def _calibration(self) -> list[Arrays]:
        if not (rows := self.gate.samples.calibration()):
            raise RequestError(
                "int8 for a convolutional net needs real rows to calibrate on, and others to check on. "
                "Set data.path to some of your data; 100 rows are enough."
            )
        return [{spec.name: feeds[spec.name] for spec in self.gate.reference.inputs} for feeds in rows]


def quantise(model: onnx.ModelProto, to: Path, recipe: Int8Recipe, kept: Collection[str], **static: Any) -> None:
    """`static` has the further arguments of ONNX Runtime's `quantize_static`. `model` is used up."""
    if recipe.kind == "weights":
        layers = [layer for layer in weighted_layers(model, with_convolutions=False) if layer.name not in kept]
        added = {layer.name: [rounded_weight(model, layer, recipe.levels)] for layer in layers}
        for layer in layers:
            layer.input[1] = added[layer.name][0].output[0]
        insert_before(model, added)
        save_graph(model, to)
        return
    save_graph(model, named := to.with_name("float.onnx"))
    shared = {
        "per_channel": True,
        "reduce_range": recipe.reduced_range,
        "weight_type": quantization.QuantType.QInt8,
        # The dynamic quantiser first turns each Gemm into a MatMul of this name.
        "nodes_to_exclude": [*kept, *(f"{name}_MatMul" for name in kept)],
        "use_external_data_format": True,
        **({"nodes_to_quantize": _backbone(model)} if recipe.kind == "backbone" else {}),
    }
    if recipe.is_calibrated:
        quantization.quantize_static(named, to, **static, **shared)
    else:
        quantization.quantize_dynamic(named, to, op_types_to_quantize=["MatMul"], **shared)
    if recipe.kind == "per_token":
        scale_per_token(to)
    for file in to.parent.glob("float*"):
        file.unlink()


def _fence_off(path: Path, kept: Collection[str]) -> None:
    """ONNX Runtime rounds a float layer between two int8 ones all the same, unless it reads from another operator."""
    model, added = onnx.load(path, format="protobuf", load_external_data=False), {}
    for layer in (layer for layer in model.graph.node if layer.name in kept):
        # An Identity would be optimised away.
        added[layer.name] = [helper.make_node("Sum", [layer.input[0]], [f"{layer.name}/input"])]
        layer.input[0] = f"{layer.name}/input"
    insert_before(model, added)
    onnx.save(model, path, format="protobuf")


def _backbone(model: onnx.ModelProto) -> list[str]:
    """The convolutions, and the operators that join them."""
    names, maps = [], set[str]()
    for node in model.graph.node:
        if node.op_type == "Conv" or (node.op_type in ("Relu", "Add", "MaxPool") and maps.issuperset(node.input)):
            names.append(node.name)
            maps.update(node.output)
    return names


class _CalibrationRows(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Sequence[Arrays]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Arrays | None:
        return next(self._batches, None)
