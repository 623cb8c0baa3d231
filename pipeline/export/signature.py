"""The MLflow signature of an exported model."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Object, Property, Schema

from pipeline.data.arrays import is_list, is_text
from pipeline.data.rows import AS_JSON

SINGLE_VALUES = (
    (is_text, DataType.string),
    (lambda kind: pa.types.is_binary(kind) or pa.types.is_large_binary(kind), DataType.binary),
    (pa.types.is_boolean, DataType.boolean),
    (pa.types.is_int32, DataType.integer),
    (pa.types.is_integer, DataType.long),
    (pa.types.is_float32, DataType.float),
    (pa.types.is_floating, DataType.double),
)


def signature_of(inputs: pa.Schema, answered: pa.Schema, numbers: Collection[str], has_gaps: bool) -> ModelSignature:
    """`answered` has the inputs and then the results. `numbers` are the inputs that a CSV file gave as text."""
    given = [ColSpec(AnyType() if each.name in numbers else _input_type(each), each.name) for each in inputs]
    results = [ColSpec(_type(each.type), each.name, not has_gaps) for each in list(answered)[len(given) :]]
    return ModelSignature(Schema([*given]), Schema([*given, *results]))


def _input_type(field: pa.Field) -> Any:
    """Numbers are left to the task to judge: MLflow would refuse 2 as a double, and cut 2.5 to 2 as a long."""
    kind = _type(field.type)
    return kind if kind in (DataType.string, DataType.binary) and field.metadata != AS_JSON else AnyType()


def _type(kind: pa.DataType) -> Any:
    if is_list(kind):
        return Array(_type(kind.value_type))
    if pa.types.is_struct(kind):
        return Object([Property(field.name, _type(field.type)) for field in kind])
    return next((theirs for matches, theirs in SINGLE_VALUES if matches(kind)), AnyType())
