"""Dynamic int8 with a scale for each token's activations, where ONNX Runtime has one for the whole batch.

A few of BART's tokens have activations so large that, on a shared scale, those of all others round to nearly nothing.
"""

import copy
from pathlib import Path

import onnx
from onnx import helper

LAST_AXIS, TINY = "per_token/last_axis", "per_token/tiny"


def scale_per_token(path: Path) -> None:
    """Divide each token by its largest value before it is quantised, and multiply each product by that again.

    The file is a dynamically quantised export of ours, so its operator set is 18 or later. Its weights are not read.
    """
    model = onnx.load(path, format="protobuf", load_external_data=False)
    nodes: list[onnx.NodeProto] = []
    #: For each tensor that lacks a factor, the tensor that holds it.
    owed: dict[str, str] = {}
    for node in map(copy.deepcopy, model.graph.node):
        result, after = node.output[0], []
        if node.op_type == "DynamicQuantizeLinear":
            sizes, largest, factor, scaled = (f"{result}/{part}" for part in ("abs", "max", "factor", "scaled"))
            nodes += [
                helper.make_node("Abs", [node.input[0]], [sizes]),
                helper.make_node("ReduceMax", [sizes, LAST_AXIS], [largest]),
                helper.make_node("Add", [largest, TINY], [factor]),
                helper.make_node("Div", [node.input[0], factor], [scaled]),
            ]
            node.input[0], owed[result] = scaled, factor
        elif node.op_type in ("MatMulInteger", "Cast") and node.input[0] in owed:
            owed[result] = owed[node.input[0]]
        elif node.op_type == "Mul" and node.input[0] in owed:
            node.output[0] = f"{result}/scaled"
            after = [helper.make_node("Mul", [node.output[0], owed[node.input[0]]], [result])]
        nodes += [node, *after]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.append(helper.make_tensor(LAST_AXIS, onnx.TensorProto.INT64, [1], [-1]))
    model.graph.initializer.append(helper.make_tensor(TINY, onnx.TensorProto.FLOAT, [], [1e-12]))
    onnx.save(model, path, format="protobuf")
