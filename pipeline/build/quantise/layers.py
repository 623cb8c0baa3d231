"""The layers of an ONNX graph that int8 applies to, and the edits that its recipes share."""

import copy
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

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


def attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def unshared_weights(model: onnx.ModelProto) -> set[str]:
    """The weights that only one node reads, and that can therefore be changed for its sake."""
    reads = Counter(_read_in(model.graph))
    return {tensor.name for tensor in model.graph.initializer if reads[tensor.name] == 1}


def rounded(weight: np.ndarray, axis: int, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """The weight in whole steps, and the step of each channel along `axis`."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    scale = np.maximum(np.abs(weight).max(axis=others, keepdims=True), 1e-12) / levels
    return np.round(weight / scale), scale


def rounded_weight(model: onnx.ModelProto, layer: onnx.NodeProto, levels: int) -> onnx.NodeProto:
    """Add the layer's weight in eight bits, with a scale for each channel. The returned node restores floats."""
    weight = numpy_helper.to_array(next(t for t in model.graph.initializer if t.name == layer.input[1]))
    axis = 0 if attribute(layer, "transB", 0) else CHANNEL_AXES[layer.op_type]
    steps, scale = rounded(weight, axis, levels)
    parts = {
        f"{layer.name}/weight": (steps + 128).astype(np.uint8),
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
    used = set(_read_in(graph))
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in used:
            del graph.initializer[position]


def _read_in(graph: onnx.GraphProto) -> Iterator[str]:
    """A tensor's name for each time that it is read, be it in a branch or a loop."""
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for inner in (inner for each in node.attribute for inner in (each.g, *each.graphs)):
            yield from _read_in(inner)
