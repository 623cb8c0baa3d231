"""Is a converted model's answer the same as its source's?"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pipeline.config.schema import ParityConfig
from pipeline.errors import RunError
from pipeline.models.model import Arrays


@dataclass(frozen=True)
class Parity:
    #: Largest error over largest value, for the worst output.
    max_error: float
    #: Mean over rows, for the worst output.
    cosine: float
    rows: int
    #: Where the rows came from.
    samples: str

    def enforce(self, limits: ParityConfig, what: str) -> None:
        if self.max_error > limits.max_error:
            raise RunError(
                f"{what} differs from its source: the largest error is {self.max_error:.2g} of the largest value, "
                f"and parity.max_error is {limits.max_error:g}. Use engine=torch, or raise the limit."
            )

    def to_record(self) -> dict[str, Any]:
        return asdict(self)


def compare(expected: Sequence[Arrays], actual: Sequence[Arrays], samples: str) -> Parity:
    errors, rows = [], 0
    cosines: dict[str, list[float]] = {}
    for reference, candidate in zip(expected, actual, strict=True):
        for name in reference:
            wanted, got = (np.atleast_1d(np.asarray(side[name], np.float64)) for side in (reference, candidate))
            if wanted.shape != got.shape:
                raise RunError(
                    f"Output '{name}' has shape {list(got.shape)}, where the source gives {list(wanted.shape)}."
                )
            finite = np.isfinite(wanted)
            if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
                raise RunError(f"Output '{name}' has NaN or infinity where the source does not. Use engine=torch.")
            if finite.any():
                wanted, got = np.where(finite, wanted, 0), np.where(finite, got, 0)
                errors.append(float(np.abs(wanted - got).max() / (np.abs(wanted).max() or 1)))
                cosines.setdefault(name, []).extend(row_cosines(wanted, got))
        rows += len(np.atleast_1d(next(iter(reference.values()))))
    if not errors:
        raise RunError("The source gives no finite value on the test inputs, so nothing can be verified.")
    return Parity(max(errors), min(float(np.mean(values)) for values in cosines.values()), rows, samples)


def row_cosines(expected: Any, actual: Any) -> Any:
    left, right = expected.reshape(len(expected), -1), actual.reshape(len(actual), -1)
    norms = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    equal = (left == right).all(axis=1).astype(np.float64)
    return np.minimum(np.divide((left * right).sum(axis=1), norms, out=equal, where=norms > 0), 1)
