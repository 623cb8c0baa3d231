"""The parts of a task that run with the model, on its device: scaling pixels before it, and a formula after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.models.formula import Formula

#: What ends the name of an input that is given as bytes, and what begins the names of a formula's results.
AS_BYTES, ANSWER = ".bytes", "answer."
Tensors = dict[str, Any]


@dataclass(frozen=True)
class PixelScaling:
    """From bytes of 0 to 255 to a model's input, with a factor and a shift for each channel."""

    input: str
    scale: tuple[float, ...]
    shift: tuple[float, ...]

    @property
    def bytes_input(self) -> str:
        return self.input + AS_BYTES

    @property
    def factors(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The scale and the shift, shaped to broadcast over images."""
        scale, shift = (np.array(each, np.float32)[:, None, None] for each in (self.scale, self.shift))
        return scale, shift

    def scaled(self, levels: NDArray[np.uint8]) -> NDArray[np.float32]:
        scale, shift = self.factors
        pixels = levels.astype(np.float32, order="C")
        pixels *= scale
        pixels += shift
        return pixels

    def nearest_bytes(self, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        scale, shift = self.factors
        with np.errstate(invalid="ignore"):
            return np.asarray(np.rint((pixels - shift) / scale).clip(0, 255), np.uint8)

    def in_bytes(self, feeds: Tensors) -> Tensors:
        """The feeds with their pixels as the nearest bytes."""
        others = {name: array for name, array in feeds.items() if name != self.input}
        return {self.bytes_input: self.nearest_bytes(feeds[self.input]), **others} if self.input in feeds else feeds

    def rounded(self, feeds: Tensors) -> Tensors:
        """The feeds with pixels that bytes can stand for."""
        return feeds | {self.input: self.scaled(self.nearest_bytes(feeds[self.input]))}


class Postprocess(Protocol):
    """From a call's inputs and outputs to a task's answers, in the functions of `formula` alone."""

    @property
    def key(self) -> str:
        """Equal for two that do the same to one model's outputs."""

    def __call__(self, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> Tensors: ...


@dataclass(frozen=True)
class Processing:
    #: A digest of the `Model` that it was added to, and the names of that model's own outputs.
    source: str
    own_outputs: tuple[str, ...]
    scaling: PixelScaling | None = None
    #: It reads the model's inputs and outputs. Its results' names begin with ANSWER.
    formula: Formula | None = None
    #: The key of the `Postprocess` that the formula came from.
    key: str | None = None

    @property
    def answers(self) -> tuple[str, ...]:
        return tuple(self.formula.results) if self.formula else ()

    def identity(self) -> list[Any]:
        return [self.scaling, self.formula and self.formula.digest]
