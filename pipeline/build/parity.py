"""Is a converted model's answer the same as its source's? `Parity` judges tensors, and `Quality` generated text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pipeline.config.schema import ParityConfig
from pipeline.errors import RunError
from pipeline.models.model import Arrays

CLASSIFIER_AGREEMENT = 0.95
# The pairs grow with the square of the rows.
ORDERED_ROWS = 1000
#: Of the largest score. The source itself may order such rows either way.
TIED_WITHIN = 1e-5
#: The least agreement and the largest ratio of perplexities. docs/generation.md has the measurements behind them.
LIMITS = {"fp32": (0.99, 1.01), "fp16": (0.9, 1.03), "bf16": (0.9, 1.03), "int8": (0.9, 1.03), "int4": (0.65, 1.5)}
#: The largest character error rate at full and at lower precision. docs/speech.md has the measurements behind them.
MAX_CER, MAX_REDUCED_CER = 0.01, 0.04


@dataclass(frozen=True)
class Parity:
    #: The largest error over the largest value, for the worst output.
    max_error: float
    #: The mean cosine similarity of the rows, for the worst output. One score a row counts as a single vector.
    cosine: float
    rows: int
    #: Where the rows came from.
    samples: str
    #: For a classifier, the share of rows with the same top class.
    agreement: float | None = None
    #: For one score a row, the share of pairs of rows that keep their order.
    order: float | None = None
    #: For transcripts, the character error rate against the source's.
    cer: float | None = None
    #: What `agreement` counts, where that is not the top class: "entities", for example.
    agrees_on: str | None = None

    def shortfall(self, limits: ParityConfig, is_reduced: bool = False) -> str | None:
        """How this misses the limit that applies to it, if it does."""
        if not is_reduced and self.max_error > limits.max_error:
            found = f"the largest error is {self.max_error:.2g} of the largest value"
            return f"{found}, and parity.max_error is {limits.max_error:g}"
        if self.cer is not None:
            return cer_shortfall(self.cer, limits, is_reduced)
        least = CLASSIFIER_AGREEMENT if limits.min_agreement is None else limits.min_agreement
        if is_reduced and self.agreement is not None and self.agreement < least:
            figure = f"agreement on {self.agrees_on}" if self.agrees_on else "top-1 agreement"
            return f"{figure} is {self.agreement:.3f}, and parity.min_agreement is {least:g}"
        if is_reduced and self.order is not None and self.order < least:
            return f"{self.order:.3f} of the pairs of rows keep their order, and parity.min_agreement is {least:g}"
        if is_reduced and (self.agreement is None or self.order is not None) and self.cosine < limits.min_cosine:
            return f"the mean cosine is {self.cosine:.6g}, and parity.min_cosine is {limits.min_cosine:g}"
        return None

    def enforce(self, limits: ParityConfig, what: str, is_reduced: bool = False) -> None:
        if shortfall := self.shortfall(limits, is_reduced):
            fix = "a higher precision" if is_reduced else "engine=torch"
            raise RunError(
                f"{what} differs from its source on {self.rows} {self.samples} rows: {shortfall}. "
                f"Use {fix}, or loosen the limit."
            )

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def compare(
    expected: Sequence[Arrays], actual: Sequence[Arrays], samples: str, classifies: bool = False, ranks: bool = False
) -> Parity:
    """How close `actual` is. With `ranks`, an output of one score a row must keep its rows in order too."""
    errors, largest = defaultdict[str, float](float), defaultdict[str, float](float)
    cosines, agreements = defaultdict[str, list[float]](list), list[bool]()
    scores = defaultdict[str, list[Any]](list)
    for reference, candidate in zip(expected, actual, strict=True):
        for name in reference:
            wanted, got = _comparable(name, reference[name], candidate[name])
            if classifies:
                agreements.extend(_top_class(wanted) == _top_class(got))
            if (finite := np.isfinite(wanted)).any():
                wanted, got = np.where(finite, wanted, 0), np.where(finite, got, 0)
                errors[name] = max(errors[name], float(np.abs(wanted - got).max()))
                largest[name] = max(largest[name], float(np.abs(wanted).max()))
                if wanted.size == len(wanted) and getattr(reference[name], "dtype", np.dtype(int)).kind == "f":
                    # The cosine of two lone numbers is only their sign.
                    scores[name].append([wanted.ravel(), got.ravel()])
                else:
                    cosines[name].extend(row_cosines(wanted, got))
    columns = {name: np.concatenate(parts, axis=1) for name, parts in scores.items()}
    for name, column in columns.items():
        cosines[name].append(_scaled_cosine(*column))
    if not errors:
        raise RunError("The source gives no finite value on the test inputs, so nothing can be verified.")
    return Parity(
        max_error=max(errors[name] / (largest[name] or 1) for name in errors),
        cosine=min(float(np.mean(values)) for values in cosines.values()),
        rows=sum(len(np.atleast_1d(next(iter(reference.values())))) for reference in expected),
        samples=samples,
        agreement=float(np.mean(agreements)) if classifies else None,
        order=min(_kept_order(*column) for column in columns.values()) if ranks and columns else None,
    )


def character_errors(expected: Sequence[str], actual: Sequence[str]) -> float:
    """The edits that turn the texts into the expected ones, over the characters of those."""
    from rapidfuzz.distance import Levenshtein

    edits = sum(Levenshtein.distance(wanted, got) for wanted, got in zip(expected, actual, strict=True))
    return edits / max(1, sum(map(len, expected)))


def cer_shortfall(cer: float, limits: ParityConfig, is_reduced: bool) -> str | None:
    most = (MAX_REDUCED_CER if is_reduced else MAX_CER) if limits.max_cer is None else limits.max_cer
    return f"the character error rate is {cer:.3f}, and parity.max_cer is {most:g}" if cer > most else None


def _top_class(scores: Any) -> Any:
    return scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] >= 0


def _scaled_cosine(wanted: Any, got: Any) -> float:
    """The cosine of two vectors of equal length, and less if their lengths differ."""
    squares = wanted @ wanted + got @ got
    return min(float(2 * (wanted @ got) / squares), 1.0) if squares else 1.0


def _kept_order(wanted: Any, got: Any) -> float:
    """Of the pairs of rows that the source tells apart, the share that the build puts in the same order."""
    before, after = (np.subtract.outer(side[:ORDERED_ROWS], side[:ORDERED_ROWS]) for side in (wanted, got))
    is_apart = before > TIED_WITHIN * np.abs(wanted).max()
    return float((after[is_apart] > 0).mean()) if is_apart.any() else 1.0


def _comparable(name: str, *sides: Any) -> tuple[Any, Any]:
    """Both sides as floats of one shape, with no NaN or infinity that only the build has."""
    wanted, got = (np.atleast_1d(_map_values(side)) for side in sides)
    if wanted.shape != got.shape:
        raise RunError(f"Output '{name}' has shape {list(got.shape)}, where the source gives {list(wanted.shape)}.")
    if wanted.dtype.kind in "OU":
        return np.ones(wanted.shape), (wanted == got).astype(np.float64)
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        raise RunError(
            f"Output '{name}' has NaN or infinity where the source does not. Try another precision or engine."
        )
    return wanted, got


def _map_values(output: Any) -> Any:
    if not isinstance(output, list):
        return output
    return [list(row.values()) if isinstance(row, dict) else row for row in output]


def row_cosines(expected: Any, actual: Any) -> Any:
    left, right = expected.reshape(len(expected), -1), actual.reshape(len(actual), -1)
    norms = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    equal = (left == right).all(axis=1).astype(np.float64)
    return np.minimum(np.divide((left * right).sum(axis=1), norms, out=equal, where=norms > 0), 1)


@dataclass(frozen=True)
class Quality:
    perplexity: float
    #: How many tokens were predicted.
    tokens: int
    #: The share of them where the likeliest token is the source's. These three need a source.
    agreement: float | None = None
    source_perplexity: float | None = None
    perplexity_ratio: float | None = None
    samples: str = "built-in"

    def enforce(self, limits: ParityConfig, precision: str, what: str) -> None:
        if self.agreement is None or self.perplexity_ratio is None:
            return
        least, most = LIMITS.get(precision, LIMITS["fp32"])
        least = least if limits.min_agreement is None else limits.min_agreement
        most = most if limits.max_perplexity_ratio is None else limits.max_perplexity_ratio
        if self.agreement < least or self.perplexity_ratio > most:
            raise RunError(
                f"{what} differs from its source on {self.tokens:,} tokens of text: next-token agreement is "
                f"{self.agreement:.3f} (parity.min_agreement is {least:g}), and perplexity is {self.perplexity:.4g}, "
                f"or {self.perplexity_ratio:.3f} times the source's (parity.max_perplexity_ratio is {most:g}). "
                f"Use {'engine=torch' if precision == 'fp32' else 'a higher precision'}, or loosen the limit."
            )

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
