"""Pad inputs up to a few sizes, for a runtime that prepares each shape anew, and cut the outputs back."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.errors import brief
from pipeline.models.model import Arrays, TensorSpec
from pipeline.models.processing import ANSWER, AS_BYTES

log = logging.getLogger(__name__)

Call = Callable[[Arrays], Arrays]

MASK = "attention_mask"
SHORTEST_SEQUENCE = 16
#: The sizes that padding is tried on, before and after, by axis.
TRIAL = {0: (3, 4), 1: (11, 16)}
#: What rounding alone may change, as a share of the largest value.
TOLERANCES = {"fp32": 1e-4, "fp64": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


def shapes_of(feeds: Arrays) -> tuple[tuple[tuple[int, ...], str], ...]:
    return tuple((array.shape, array.dtype.str) for array in feeds.values())


def batch_bucket(rows: int) -> int:
    """The padded batch size: 1, 2, 4, 8, ..."""
    return 1 << (rows - 1).bit_length()


def sequence_bucket(length: int) -> int:
    """The padded sequence length: 16, 24, 32, 48, 64, 96, ..."""
    power = max(SHORTEST_SEQUENCE, batch_bucket(length))
    return power * 3 // 4 if power > SHORTEST_SEQUENCE and length <= power * 3 // 4 else power


@dataclass
class _Axis:
    """An axis that may be padded: the batch or the sequence."""

    position: int
    inputs: list[str]
    bucket: Callable[[int], int]
    #: For each output, its axes that grow with this one. None until padding has been tried.
    outputs: dict[str, list[int]] | None = None

    def size(self, feeds: Arrays) -> int:
        """The axis's length in `feeds`; 0 unless the inputs agree on it."""
        sizes = {feeds[name].shape[self.position : self.position + 1] for name in self.inputs}
        return next(iter(sizes.pop()), 0) if len(sizes) == 1 else 0

    def padded(self, feeds: Arrays, size: int) -> Arrays:
        def pad(name: str) -> np.ndarray:
            widths = [(0, size - n if axis == self.position else 0) for axis, n in enumerate(feeds[name].shape)]
            return np.pad(feeds[name], widths)

        return feeds | {name: pad(name) for name in self.inputs}

    def cut(self, outputs: Arrays, size: int) -> Arrays:
        assert self.outputs is not None
        return {
            name: array[(*(slice(size if axis in self.outputs[name] else None) for axis in range(array.ndim)), ...)]
            for name, array in outputs.items()
        }


class Buckets:
    """Pads a call's axes with zeros, each only once `exact`, which takes any shape, shows that this changes nothing."""

    def __init__(self, inputs: Sequence[TensorSpec], exact: Call, precision: str, on_cpu: Call | None = None) -> None:
        """`on_cpu`, by default `exact`, must raise on a sequence that is too long, and survive it."""
        self._on_cpu = on_cpu or exact
        #: Which padded lengths the model has positions for; None if it states a limit.
        self._fitting: dict[int, bool] | None = None
        self._exact, self._tolerance = exact, TOLERANCES.get(precision, TOLERANCES["bf16"])
        self._trying = threading.Lock()
        rows = [spec.name for spec in inputs if spec.shape is None or (spec.shape and not spec.fixed_batch)]
        self._axes = [_Axis(0, rows, batch_bucket)]
        mask = next((spec.shape for spec in inputs if spec.name == MASK), None) or ()
        if len(mask) == 2 and isinstance(mask[1], str):
            tokens = [s for s in inputs if (s.shape or ())[1:2] == mask[1:] and not s.name.startswith("decoder_")]
            limit = min((spec.max_length for spec in tokens if spec.max_length), default=None)
            self._fitting = None if limit else {}
            names = [spec.name for spec in tokens]
            self._axes.append(_Axis(1, names, lambda n: min(sequence_bucket(n), max(n, limit or 2 * n + 16))))

    def run(self, call: Call, feeds: Arrays) -> Arrays:
        short = [(axis, size) for axis in self._axes if (size := axis.size(feeds)) and axis.bucket(size) > size]
        grown = [(a, n) for a, n in short if self._fits(a, feeds, a.bucket(n)) and self._is_harmless(a, feeds)]
        if not grown:
            return call(feeds)
        for axis, size in grown:
            feeds = axis.padded(feeds, axis.bucket(size))
        outputs = call(feeds)
        for axis, size in grown:
            outputs = axis.cut(outputs, size)
        return {name: np.asarray(array, order="C") for name, array in outputs.items()}

    def _fits(self, axis: _Axis, feeds: Arrays, length: int) -> bool:
        """Whether the model has positions for `length`. Past their end, an accelerator gives NaN or dies."""
        if not axis.position or self._fitting is None:
            return True
        with self._trying:
            if length not in self._fitting:
                one_row = feeds | {name: feeds[name][:1] for name in self._axes[0].inputs}
                try:
                    self._on_cpu(axis.padded(one_row, length))
                    self._fitting[length] = True
                except Exception:
                    # If the row is at fault, this raises, and nothing is concluded from it.
                    self._on_cpu(one_row)
                    self._fitting[length] = False
            return self._fitting[length]

    def _is_harmless(self, axis: _Axis, feeds: Arrays) -> bool:
        with self._trying:
            if axis.outputs is None:
                try:
                    axis.outputs = self._try_padding(axis, feeds)
                except Exception as error:
                    axis.outputs = {}
                    cause = f"The {('batch', 'sequence')[axis.position]} cannot be padded ({brief(error)})"
                    log.warning("%s, so each new size is compiled on its own. Keep to a few sizes.", cause)
        return bool(axis.outputs)

    def _try_padding(self, axis: _Axis, feeds: Arrays) -> dict[str, list[int]]:
        small, large = TRIAL[axis.position]
        trial = self._trial_inputs(feeds)
        plain, padded = self._exact(trial), self._exact(axis.padded(trial, large))
        growing = {}
        for name, wanted in plain.items():
            pairs = list(zip(wanted.shape, padded[name].shape, strict=True))
            if any(before != after and (before, after) != (small, large) for before, after in pairs):
                raise ValueError(f"the shape of '{name}' does not simply follow it")
            growing[name] = [number for number, (before, after) in enumerate(pairs) if before != after]
            if name.startswith(ANSWER):
                # It follows from the other outputs, and rounding may swap its best classes.
                continue
            got = padded[name][tuple(map(slice, wanted.shape))]
            allowed = self._tolerance * np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
            if not np.allclose(got, wanted, rtol=0, atol=allowed, equal_nan=True):
                raise ValueError(f"that changes '{name}'")
        return growing

    def _trial_inputs(self, feeds: Arrays) -> Arrays:
        """Inputs to try padding on: small, and with rows that differ, whatever the caller happened to send first."""
        trial, generator = dict(feeds), np.random.default_rng(0)
        for axis in self._axes:
            for name in axis.inputs if axis.size(feeds) else ():
                trial[name] = trial[name].take(range(TRIAL[axis.position][0]), axis.position, mode="wrap")
        for name, array in trial.items():
            if name == MASK:
                trial[name] = np.ones_like(array)
            elif name.endswith(AS_BYTES):
                trial[name] = generator.integers(0, 256, array.shape, np.uint8)
            elif array.dtype.kind == "f" and array.ndim:
                trial[name] = generator.standard_normal(array.shape).astype(array.dtype)
        return trial
