"""What an ONNX file says about itself, read once per content."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cache.digest import file_digest
from pipeline.cache.store import cached_fact, key_of
from pipeline.errors import RequestError
from pipeline.files import read_json_if_present
from pipeline.models.model import TensorSpec
from pipeline.models.sniff import FETCH_AGAIN, read_head

if TYPE_CHECKING:
    import onnx

DESCRIPTION_VERSION = 3
#: Added to the name of an exported file: its description, which saves both the cache and the onnx package.
DESCRIBED = ".described.json"
INT8_OPERATORS = {"MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm"}
WEIGHTED = ("Conv", "MatMul", "Gemm")
KEEPS_VALUES = {"Cast", "Reshape", "Identity", "Unsqueeze", "Squeeze", "Flatten"}
FLOAT_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}


@dataclass(frozen=True)
class OnnxDescription:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    precision: str
    #: Each external weight file, with the size it must at least have.
    weight_bytes: dict[str, int]
    operators: dict[str, int]
    #: Convolutions and matrix products with a stored weight, by operator.
    weighted_layers: dict[str, int]
    weights: int

    @property
    def weight_files(self) -> list[str]:
        return sorted(self.weight_bytes)

    def check_weights(self, path: Path) -> None:
        for name, needed in self.weight_bytes.items():
            file = path.parent / name
            if not file.exists():
                raise RequestError(f"The weights of {path} are missing: put {name} beside it.")
            read_head(file)
            if (size := file.stat().st_size) < needed:
                raise RequestError(f"Weight file {file} is truncated: {size} of {needed} bytes. {FETCH_AGAIN}")


def describe_onnx(path: Path) -> OnnxDescription:
    facts = read_json_if_present(path.with_name(path.name + DESCRIBED)) or cached_fact(
        key_of("onnx", DESCRIPTION_VERSION, file_digest(path)), lambda: asdict(_parse(path))
    )
    specs = {side: tuple(TensorSpec(**spec) for spec in facts[side]) for side in ("inputs", "outputs")}
    return OnnxDescription(**{**facts, **specs})


def _parse(path: Path) -> OnnxDescription:
    import onnx

    damaged = RequestError(
        f"Model file {path} is truncated, damaged or not a model: it does not parse as ONNX, and is no torch "
        f"archive. {FETCH_AGAIN}"
    )
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise damaged from error
    # Protobuf cut at a field's end still parses. The operator sets come last.
    if not model.graph.output or not model.opset_import:
        raise damaged
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    tensors = list(_tensors(graph))
    operators = Counter(node.op_type for node in graph.node)
    return OnnxDescription(
        inputs=tuple(_spec(v, _table_rows(graph, v.name, weights)) for v in graph.input if v.name not in weights),
        outputs=tuple(_spec(value, None) for value in graph.output),
        precision=_precision(tensors, operators),
        weight_bytes=_external_sizes(tensors),
        operators=dict(operators),
        weighted_layers=dict(Counter(n.op_type for n in graph.node if n.op_type in WEIGHTED and n.input[1] in weights)),
        weights=sum(math.prod(tensor.dims) for tensor in tensors),
    )


def _spec(value: onnx.ValueInfoProto, value_limit: int | None) -> TensorSpec:
    if not value.type.HasField("tensor_type"):
        return TensorSpec(value.name, "object")
    tensor = value.type.tensor_type
    shape = tuple(
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"{value.name}_{position}"
        for position, axis in enumerate(tensor.shape.dim)
    )
    return TensorSpec(value.name, _dtype(tensor.elem_type), shape if tensor.HasField("shape") else None, value_limit)


def _dtype(element_type: int) -> str | None:
    import onnx

    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name if element_type else None


def _table_rows(graph: onnx.GraphProto, name: str, weights: dict[str, Any]) -> int | None:
    """The size of the smallest embedding table that this input indexes."""
    aliases, rows = {name}, []
    for node in graph.node:
        if node.op_type in KEEPS_VALUES and node.input[0] in aliases:
            aliases.add(node.output[0])
        elif node.op_type == "Gather" and node.input[1] in aliases and node.input[0] in weights:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            rows.append(int(weights[node.input[0]].dims[axis]))
    return min(rows, default=None)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)


def _external_sizes(tensors: list[onnx.TensorProto]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for tensor in tensors:
        if tensor.data_location == tensor.EXTERNAL:
            entry = {pair.key: pair.value for pair in tensor.external_data}
            end = int(entry.get("offset", 0)) + int(entry.get("length", 0))
            sizes[entry["location"]] = max(end, sizes.get(entry["location"], 0))
    return sizes


def _precision(tensors: list[onnx.TensorProto], operators: Counter[str]) -> str:
    elements: Counter[str | None] = Counter()
    for tensor in tensors:
        elements[_dtype(tensor.data_type)] += math.prod(tensor.dims)
    if "MatMulNBits" in operators or elements["int4"] or elements["uint4"]:
        return "int4"
    if any(name in INT8_OPERATORS or name.startswith(("QLinear", "DequantizeLinear")) for name in operators):
        return "int8"
    return FLOAT_PRECISIONS[max(FLOAT_PRECISIONS, key=lambda dtype: elements[dtype])]
