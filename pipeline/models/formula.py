"""Arithmetic that is written once and runs on any engine.

Each function here computes at once on NumPy arrays. Given a `Symbol`, it notes the operation instead, and a `Formula`
lists those operations for an engine to translate. All numbers are fp32, and a mask is 0 or 1.
"""

import hashlib
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partialmethod
from typing import Any, Self

import numpy as np

#: What each operation does. It is called with the operands, and then with the operation's argument if it has one.
Operators = Mapping[str, Callable[..., Any]]
READ, CONSTANT = "read", "constant"

NUMPY: Operators = {
    "floats": lambda x: np.asarray(x, np.float32),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "product": operator.matmul,
    "at_least": np.maximum,
    "exceeds": lambda x, y: (x > y).astype(np.float32),
    "where": lambda chosen, x, y: np.where(chosen > 0, x, y),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "erf": lambda x: np.vectorize(math.erf, [x.dtype])(x),
    "total": lambda x, axis: np.add.reduce(x, axis, keepdims=True),
    "largest": lambda x, axis: x.max(axis, keepdims=True),
    "running_total": lambda x: x.cumsum(1),
    "with_last_axis": lambda x: x[..., None],
    "as_rows": lambda x: x.reshape(len(x), -1),
    "joined": lambda *parts: np.concatenate(parts, 1),
    "first": lambda x, count: x[:, :count],
}


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor that is yet to be computed. Only one that is read from the model knows its shape."""

    kind: str
    operands: tuple[Any, ...] = ()
    argument: Any = None
    shape: tuple[int, ...] = ()

    # Makes NumPy leave `array * symbol` to us.
    __array_ufunc__ = None

    def _with(self, kind: str, other: Any) -> Any:
        return apply(kind, self, other)

    def _after(self, kind: str, other: Any) -> Any:
        return apply(kind, other, self)

    __add__, __radd__ = partialmethod(_with, "add"), partialmethod(_after, "add")
    __sub__, __rsub__ = partialmethod(_with, "subtract"), partialmethod(_after, "subtract")
    __mul__, __rmul__ = partialmethod(_with, "multiply"), partialmethod(_after, "multiply")
    __truediv__, __matmul__ = partialmethod(_with, "divide"), partialmethod(_with, "product")


def apply(kind: str, *operands: Any, argument: int | None = None) -> Any:
    if any(isinstance(operand, Symbol) for operand in operands):
        return Symbol(kind, operands, argument)
    return NUMPY[kind](*operands, *([] if argument is None else [argument]))


def floats(tensor: Any) -> Any:
    return apply("floats", tensor)


def total(tensor: Any, axis: int = 1) -> Any:
    """The sum, with the axis kept."""
    return apply("total", tensor, argument=axis)


def largest(tensor: Any) -> Any:
    """The maximum along the second axis, which is kept."""
    return apply("largest", tensor, argument=1)


def at_largest(tensor: Any) -> Any:
    """A mask of the values that equal their row's maximum."""
    return 1 - apply("exceeds", largest(tensor), tensor)


def best_of(logits: Any, scores: Any, classes: int, count: int) -> tuple[Any, Any]:
    """The indices of each row's `count` largest logits, and the scores there. Of equal logits, the first wins.

    Runtimes' own top-k operators take equal values in any order, and at a low precision many are equal.
    """
    countdown = np.arange(classes, 0, -1, dtype=np.float32)[None]
    left, remaining, indices, best = countdown, logits, [], []
    for _ in range(count):
        candidates = at_largest(remaining) * left
        chosen = at_largest(candidates)
        indices.append(classes - largest(candidates))
        best.append(total(apply("where", chosen, scores, 0)))
        left, remaining = left * (1 - chosen), apply("where", chosen, -math.inf, remaining)
    return apply("joined", *indices), apply("joined", *best)


def sigmoid(values: Any) -> Any:
    return apply("sigmoid", values)


def softmax(logits: Any) -> Any:
    raised = apply("exp", logits - largest(logits))
    return raised / total(raised)


def normalise(vectors: Any) -> Any:
    return vectors / apply("at_least", apply("sqrt", total(vectors * vectors, -1)), 1e-12)


@dataclass(frozen=True)
class Operation:
    kind: str
    #: The numbers of earlier operations.
    operands: tuple[int, ...]
    #: A count or an axis; for READ, a tensor's name; for CONSTANT, the array.
    argument: Any


@dataclass(frozen=True)
class Formula:
    operations: tuple[Operation, ...]
    #: For each result, the number of the operation that gives it.
    results: Mapping[str, int]

    @classmethod
    def of(cls, results: Mapping[str, Symbol]) -> Self:
        operations: list[Operation] = []
        numbers: dict[int, int] = {}

        def number(value: Any) -> int:
            if id(value) not in numbers:
                if isinstance(value, Symbol):
                    operations.append(Operation(value.kind, tuple(map(number, value.operands)), value.argument))
                else:
                    operations.append(Operation(CONSTANT, (), np.array(value, np.float32, order="C")))
                numbers[id(value)] = len(operations) - 1
            return numbers[id(value)]

        numbered = {name: number(result) for name, result in results.items()}
        return cls(tuple(operations), numbered)

    @cached_property
    def constants(self) -> dict[int, Any]:
        return {at: each.argument for at, each in enumerate(self.operations) if each.kind == CONSTANT}

    @cached_property
    def digest(self) -> str:
        # An array's repr leaves most of its values out.
        parts = [repr(self).encode(), *(array.tobytes() for array in self.constants.values())]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def evaluate(
        self, tensors: Mapping[str, Any], operators: Operators = NUMPY, constants: Mapping[int, Any] | None = None
    ) -> dict[str, Any]:
        """The results from the named tensors. `constants` are this formula's, as the `operators` take them."""
        values: list[Any] = []
        for at, each in enumerate(self.operations):
            if each.kind == READ:
                values.append(tensors[each.argument])
            elif each.kind == CONSTANT:
                values.append((constants or self.constants)[at])
            else:
                argument = [] if each.argument is None else [each.argument]
                values.append(operators[each.kind](*(values[operand] for operand in each.operands), *argument))
        return {name: values[at] for name, at in self.results.items()}
