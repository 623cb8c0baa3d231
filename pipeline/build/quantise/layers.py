"""The layers of an ONNX graph that int8 applies to, and the graph with them in eight bits."""

import copy
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from pipeline.build.quantise.per_token import scale_per_token
from pipeline.build.quantise.search import Int8Recipe
from pipeline.models.model import Arrays

# The first operator set with per-channel scales.
OLDEST_OPSET = 13
CHANNEL_AXES = {"Conv": 0, "MatMul": 1, "Gemm": 1}


def load_graph(path: Path) -> onnx.ModelProto:
    """Load the model with a unique name on every node, since layers are chosen by name."""
    model = onnx.load(path, format="protobuf")
    if any(opset.domain == "" and opset.version < OLDEST_OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    # The quantiser transposes some weights, and then trips over their recorded shapes.
    del model.graph.value_info[:]
    weights = {tensor.name for tensor in model.graph.initializer}
    for stale in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(stale)
    model.ir_version = max(model.ir_version, 7)
    seen = {""}
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}_{number}" if node.name in seen else node.name
        seen.add(node.name)
    return model


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    weights = path.with_name(f"{path.name}.data")
    onnx.save(model, path, save_as_external_data=True, location=weights.name)
    # onnx lets only its owner read the weights, which would break a shared cache.
    if weights.exists():
        shutil.copymode(path, weights)


def weighted_layers(model: onnx.ModelProto, with_convolutions: bool) -> list[onnx.NodeProto]:
    ranks = {t.name: len(t.dims) for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    return [
        node
        for node in model.graph.node
        if (node.op_type in ("MatMul", "Gemm") and ranks.get(node.input[1]) == 2)
        or (node.op_type == "Conv" and with_convolutions and node.input[1] in ranks)
    ]


def rounded_weight(model: onnx.ModelProto, layer: onnx.NodeProto, levels: int) -> onnx.NodeProto:
    """Add the layer's weight in eight bits, with a scale for each channel. The returned node restores floats."""
    weight = numpy_helper.to_array(next(t for t in model.graph.initializer if t.name == layer.input[1]))
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    axis = 0 if is_transposed else CHANNEL_AXES[layer.op_type]
    others = tuple(other for other in range(weight.ndim) if other != axis)
    scale = np.maximum(np.abs(weight).max(axis=others, keepdims=True), 1e-12) / levels
    parts = {
        f"{layer.name}/weight": (np.round(weight / scale) + 128).astype(np.uint8),
        f"{layer.name}/scale": scale.reshape(-1).astype(np.float32),
        f"{layer.name}/zero": np.full(scale.size, 128, np.uint8),
    }
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in parts.items())
    return helper.make_node("DequantizeLinear", list(parts), [f"{layer.name}/rounded"], axis=axis)


def insert_before(model: onnx.ModelProto, added: dict[str, list[onnx.NodeProto]]) -> None:
    """Put nodes in front of the layers they feed, and drop the weights that nothing reads any more."""
    graph = model.graph
    nodes = [copy.deepcopy(new) for node in graph.node for new in (*added.get(node.name, ()), node)]
    del graph.node[:]
    graph.node.extend(nodes)
    if not any(attribute.HasField("g") for node in nodes for attribute in node.attribute):
        used = {name for node in nodes for name in node.input} | {output.name for output in graph.output}
        for position in reversed(range(len(graph.initializer))):
            if graph.initializer[position].name not in used:
                del graph.initializer[position]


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


def quantise(source: Path, to: Path, recipe: Int8Recipe, kept: Collection[str], calibration: Sequence[Arrays]) -> None:
    """Write the int8 copy. The layers named in `kept` stay in float."""
    model = load_graph(source)
    if recipe.kind == "weights":
        layers = [layer for layer in weighted_layers(model, with_convolutions=False) if layer.name not in kept]
        added = {layer.name: [rounded_weight(model, layer, recipe.levels)] for layer in layers}
        for layer in layers:
            layer.input[1] = added[layer.name][0].output[0]
        insert_before(model, added)
        save_graph(model, to)
        return
    named = to.with_name("float.onnx")
    save_graph(model, named)
    only = {"nodes_to_quantize": _backbone(model)} if recipe.kind == "backbone" else {}
    del model
    shared = {
        "per_channel": True,
        "reduce_range": recipe.reduced_range,
        "weight_type": quantization.QuantType.QInt8,
        # The dynamic quantiser first turns each Gemm into a MatMul of this name.
        "nodes_to_exclude": [*kept, *(f"{name}_MatMul" for name in kept)],
        "use_external_data_format": True,
        **only,
    }
    if recipe.kind in ("static", "backbone"):
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(named, to, _CalibrationRows(calibration), activation_type=unsigned, **shared)
    else:
        quantization.quantize_dynamic(named, to, op_types_to_quantize=["MatMul"], **shared)
    if recipe.kind == "per_token":
        scale_per_token(to)
    for file in to.parent.glob("float*"):
        file.unlink()
