"""The inputs that a build is verified on."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.build.graph import Graph
from pipeline.build.inputs import InputHints, batch_size_of, synthetic_inputs
from pipeline.build.parity import Parity, compare
from pipeline.devices.device import Device
from pipeline.models.model import Arrays, TensorSpec

# A check needs some size for an axis that the model leaves free; a benchmark must be told.
FREE_SIZE = 64


class Samples(ABC):
    #: Where the rows come from, for the record: data, built-in or synthetic.
    origin: str
    #: Takes a batch through an open graph to its answers. It can be pickled, where the samples cannot.
    answer: Callable[[Graph, Arrays], Arrays] = staticmethod(Graph.run)

    @abstractmethod
    def identity(self) -> Any:
        """What a verdict on these samples is cached under."""

    def rows_identity(self) -> Any:
        """What a calibration is cached under: the rows, however they are batched."""
        return self.identity()

    @abstractmethod
    def checks(self, rows: int, device: Device, calibrated: bool) -> list[Arrays]:
        """About `rows` rows, in batches like the run's own. If `calibrated`, none of them is a calibration row."""

    def further_checks(self, answers: Sequence[Arrays], device: Device) -> list[Arrays]:
        """More batches, if the source's answers to `checks` hold too little for a rate of agreement."""
        return []

    def calibration(self) -> list[Arrays]:
        """Rows of the user's data; empty without any."""
        return []

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays]) -> Parity:
        return compare(expected, actual, self.origin)


@dataclass
class SyntheticSamples(Samples):
    inputs: Sequence[TensorSpec]
    hints: InputHints
    batch_size: int | None = None
    origin = "synthetic"

    def identity(self) -> Any:
        return [self.origin, self.hints, self.batch_size]

    def checks(self, rows: int, device: Device, calibrated: bool) -> list[Arrays]:
        batch = batch_size_of(self.inputs, self.hints, self.batch_size)
        # Noise says less than real rows do, and more of it says no more.
        seeds = range(max(1, 4 // batch))
        hints = replace(self.hints, free_size=FREE_SIZE)
        return [synthetic_inputs(self.inputs, hints, batch, seed, padded=True) for seed in seeds]


class GivenSamples(Samples):
    """Batches from the caller. Every other one calibrates, where calibration is needed."""

    origin = "data"

    def __init__(self, batches: Callable[[], Sequence[Mapping[str, Any]]], key: Any = None) -> None:
        """`batches` makes them. With a `key` to cache verdicts under, it is called only if there is no verdict yet."""
        self._make, self._key = batches, key

    @cached_property
    def _batches(self) -> list[Arrays]:
        return [{name: np.asarray(value) for name, value in feeds.items()} for feeds in self._make()]

    def identity(self) -> Any:
        return self._key or hashlib.sha256(pickle.dumps(self._batches)).hexdigest()

    def calibration(self) -> list[Arrays]:
        return self._batches[1::2]

    def checks(self, rows: int, device: Device, calibrated: bool) -> list[Arrays]:
        return self._batches[::2] if calibrated else self._batches
