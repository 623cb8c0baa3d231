"""Write an ONNX graph operator by operator, at fp32, fp16 or int8."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Weights = NDArray[np.float32]
Value = str | NDArray[Any]

RUNTIME = "com.microsoft"
OPSETS = {"": 20, RUNTIME: 1}
IR_VERSION = 10
#: The unsigned level that stands for zero, and the levels on each side of it.
ZERO, LEVELS = np.array(128, np.uint8), 127


class GraphWriter:
    def __init__(self, precision: str, weight_levels: int = LEVELS) -> None:
        self._weight_levels = weight_levels
        self._quantised: dict[str, tuple[str, str]] = {}
        self.precision, self.dtype = precision, np.dtype(np.float16 if precision == "fp16" else np.float32)
        self._graph, self._numbers = onnx.GraphProto(name="graph"), itertools.count()

    def input(self, name: str, shape: Sequence[int | str], dtype: Any = None) -> str:
        self._graph.input.append(self._described(name, shape, dtype))
        return name

    def output(self, name: str, value: str, shape: Sequence[int | str], dtype: Any = None) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(self._described(name, shape, dtype))

    def last_as_output(self, name: str, shape: Sequence[int | str]) -> str:
        """Make the last operator's value an output, and return its new name. `output` copies one that is also read."""
        self._graph.node[-1].output[0] = name
        self._graph.output.append(self._described(name, shape, None))
        return name

    def op(self, kind: str, *inputs: Value, domain: str = "", **attributes: Any) -> str:
        """Add an operator, and return its output's name. An array among the inputs becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"{kind}_{next(self._numbers)}"
        self._graph.node.append(helper.make_node(kind, names, [output], output, domain=domain, **attributes))
        return output

    def either(self, condition: str, if_true: Callable[[], str], if_false: Callable[[], str]) -> str:
        """One of two values. Only the operators that its function adds are run."""
        branches, nodes = {}, self._graph.node
        for name, add in (("then_branch", if_true), ("else_branch", if_false)):
            before, output = len(nodes), add()
            branches[name] = helper.make_graph(nodes[before:], output, [], [self._described(output, None, None)])
            del nodes[before:]
        return self.op("If", condition, **branches)

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def linear(self, value: str, weight: Weights, bias: Weights | None = None) -> str:
        """As torch's: `weight` has a row for each output."""
        product = self._int8_product(value, weight) if self.precision == "int8" else self.op("MatMul", value, weight.T)
        return product if bias is None else self.op("Add", product, bias)

    def save(self, path: Path) -> None:
        opsets = [helper.make_opsetid(*each) for each in OPSETS.items()]
        model = helper.make_model(onnx.GraphProto(), opset_imports=opsets, ir_version=IR_VERSION)
        model.graph.CopyFrom(self._graph)
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")

    def _int8_product(self, value: str, weight: Weights) -> str:
        """Each output has its own scale, and so has each token, so that no row of a batch affects another."""
        step, tiny = np.array(1 / LEVELS), np.finfo(np.float32).tiny
        if value not in self._quantised:
            top = self.op("Max", self.op("ReduceMax", self.op("Abs", value), np.array([-1])), np.array(tiny))
            self._quantised[value] = self.op("QuantizeLinear", self.op("Div", value, top), step, ZERO), top
        levels, top = self._quantised[value]
        scales = np.maximum(np.abs(weight).max(axis=1) / self._weight_levels, tiny)
        rounded = np.round(weight.T / scales).astype(np.int8)
        return self.op("Mul", self.op("MatMulIntegerToFloat", levels, rounded, step, scales, ZERO, domain=RUNTIME), top)

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"constant_{next(self._numbers)}"
        typed = array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array
        self._graph.initializer.add().CopyFrom(numpy_helper.from_array(typed, name))
        return name

    def _described(self, name: str, shape: Sequence[int | str] | None, dtype: Any) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )
