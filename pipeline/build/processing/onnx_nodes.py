"""A model's `Processing` as further nodes of its ONNX graph. The graph keeps its own outputs."""

import itertools
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.models.formula import Formula, Operators
from pipeline.models.layout import companions
from pipeline.models.processing import PixelScaling, Processing

OLDEST_OPSET = 11
#: The operator sets from which these take their axes as an input, and no longer as an attribute.
AXES_AS_INPUT = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceMax": 18}
PLAIN = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "product": "MatMul",
    "at_least": "Max",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "erf": "Erf",
    "as_rows": "Flatten",
}


def write_with(processing: Processing, source: Path, to: Path) -> None:
    model = onnx.load(source, format="protobuf", load_external_data=False)
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < OLDEST_OPSET:
        raise ValueError(f"its operator set is {opset}, and this needs {OLDEST_OPSET}")
    writer = _NodeWriter(model.graph, opset)
    if processing.scaling:
        writer.scale_first(processing.scaling)
    if processing.formula:
        writer.end_with(processing.formula)
    onnx.save(model, to, format="protobuf")
    for name in companions(source):
        (copy := to.parent / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.parent / name, copy)


class _NodeWriter:
    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self._graph, self._opset, self._numbers = graph, opset, itertools.count()

    def scale_first(self, scaling: PixelScaling) -> None:
        graph, count = self._graph, len(self._graph.node)
        pixels = next(each for each in graph.input if each.name == scaling.input)
        pixels.name, pixels.type.tensor_type.elem_type = scaling.bytes_input, TensorProto.UINT8
        scale, shift = map(self._constant, scaling.factors)
        self._node("Add", self._node("Mul", self._floats(pixels.name), scale), shift)
        graph.node[-1].output[0] = scaling.input
        # A node must come after those that it reads.
        for position in range(len(graph.node) - count):
            graph.node.insert(position, graph.node.pop(count + position))

    def end_with(self, formula: Formula) -> None:
        own = {each.name: each.name for each in (*self._graph.input, *self._graph.output)}
        constants = {at: self._constant(array) for at, array in formula.constants.items()}
        for name, value in formula.evaluate(own, self._operators(), constants).items():
            self._graph.node.append(helper.make_node("Identity", [value], [name], name))
            self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]))

    def _operators(self) -> Operators:
        node, constant = self._node, self._constant
        return {
            **{kind: partial(node, operator) for kind, operator in PLAIN.items()},
            "floats": self._floats,
            "exceeds": lambda x, y: self._floats(node("Greater", x, y)),
            "where": lambda chosen, x, y: node("Where", node("Greater", chosen, constant(np.float32(0))), x, y),
            "total": partial(self._along, "ReduceSum"),
            "largest": partial(self._along, "ReduceMax"),
            "running_total": lambda x: node("CumSum", x, self._whole(1)),
            "with_last_axis": lambda x: self._along("Unsqueeze", x, -1),
            "joined": partial(node, "Concat", axis=1),
            "first": lambda x, count: node("Slice", x, *map(self._whole, ([0], [count], [1]))),
        }

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return its output's name."""
        name = f"processing/{kind}_{next(self._numbers)}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _along(self, kind: str, value: str, axis: int) -> str:
        if self._opset < AXES_AS_INPUT[kind]:
            return self._node(kind, value, axes=[axis])
        return self._node(kind, value, self._whole([axis]))

    def _floats(self, value: str) -> str:
        return self._node("Cast", value, to=TensorProto.FLOAT)

    def _whole(self, numbers: int | list[int]) -> str:
        return self._constant(np.array(numbers, np.int64))

    def _constant(self, array: Any) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.asarray(array)))
