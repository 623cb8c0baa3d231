"""The inputs that a build is verified on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.build.inputs import InputHints, batch_size_of, synthetic_inputs
from pipeline.devices.device import Device
from pipeline.models.model import Arrays, TensorSpec


class Samples(ABC):
    #: data, built-in or synthetic; the record says which.
    origin: str
    #: Whether "the same answer" means the same top class.
    classifies = False

    @abstractmethod
    def identity(self) -> Any:
        """What a verdict on these samples is cached under."""

    @abstractmethod
    def checks(self, rows: int, device: Device, calibrated: bool) -> list[Arrays]:
        """About `rows` rows, in batches like the run's own. If `calibrated`, none of them is a calibration row."""

    def calibration(self) -> list[Arrays]:
        """Rows of the user's data; empty without any."""
        return []

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return outputs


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
        return [synthetic_inputs(self.inputs, self.hints, batch, seed, padded=True) for seed in seeds]
