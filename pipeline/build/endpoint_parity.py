"""Are a server's answers the local model's? Its precision is unknown, so the limits are those of a quantised build."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pipeline.build.parity import CLASSIFIER_AGREEMENT, LIMITS, compare
from pipeline.build.speech.parity import TranscriptParity
from pipeline.config.schema import ParityConfig

Columns = Mapping[str, Sequence[Any]]

#: How far the vectors' lengths may be from the local model's. A cosine does not see a missing normalisation.
LENGTH_WITHIN = 0.05
#: They follow from the other columns, and ties or rounding reorder them.
NOT_COMPARED = ("top_predictions", "top_scores", "segments", "rank")


@dataclass(frozen=True)
class Verdict:
    #: For the record's `build.parity`.
    figures: dict[str, Any]
    #: How the server misses a limit, with the likely cause.
    shortfall: str | None = None


def judge_transcripts(local: Columns, served: Columns, limits: ParityConfig, samples: str) -> Verdict:
    texts = ([text.strip() for text in side["prediction"]] for side in (local, served))
    parity = TranscriptParity.of(next(texts), next(texts), samples)
    return Verdict(asdict(parity), parity.shortfall(limits, is_reduced=True))


def judge_replies(local: Columns, served: Columns, limits: ParityConfig, encode: Callable[[str], list[int]]) -> Verdict:
    """Greedy replies part for good at their first different token, so only the tokens up to that one count."""
    same = parted = begin_alike = 0
    for ours, theirs in zip(local["prediction"], served["prediction"], strict=True):
        wanted, got = encode(ours.strip()), encode(theirs.strip())
        common = next((at for at, pair in enumerate(zip(wanted, got, strict=False)) if len({*pair}) > 1), None)
        same += max(1, len(wanted)) if wanted == got else min(len(wanted), len(got)) if common is None else common
        parted += wanted != got
        begin_alike += wanted[:1] == got[:1]
    counts = zip(local.get("prompt_tokens", ()), served.get("prompt_tokens", ()), strict=False)
    counted = [(ours, theirs) for ours, theirs in counts if theirs is not None]
    figures = {"agreement": same / (same + parted), "agrees_on": "tokens", "prompts_counted": len(counted)}
    if unequal := [pair for pair in counted if pair[0] != pair[1]]:
        return Verdict(
            figures,
            f"a prompt of {unequal[0][0]} tokens has {unequal[0][1]} on the server, and {len(unequal)} of "
            f"{len(counted)} prompts differ so. Check the server's chat template and tokenizer",
        )
    # A few long replies that are equal would outweigh any number that are wrong from the start.
    if 2 * begin_alike < (count := len(local["prediction"])) and limits.min_agreement is None:
        return Verdict(figures, f"only {begin_alike} of {count} replies begin as the model's. Check the server's model")
    least = LIMITS["int4"][0] if limits.min_agreement is None else limits.min_agreement
    found = f"next-token agreement is {figures['agreement']:.3f}, and parity.min_agreement is {least:g}"
    return Verdict(figures, f"{found}. Check the server's model" if same < least * (same + parted) else None)


def judge_columns(local: Columns, served: Columns, limits: ParityConfig) -> Verdict:
    """Numbers by their cosine and length, and all else by the share that is equal."""
    figures: dict[str, Any] = {}
    shortfalls = []
    for name in (name for name in local if name not in NOT_COMPARED):
        if name not in served:
            # A server may give a classifier's label alone.
            if name != "score" or "prediction" not in local:
                shortfalls.append(f"it gives no column '{name}', only {', '.join(served)}")
            continue
        if (wanted := _as_floats(local[name])) is None:
            found, shortfall = _agreement(name, local[name], served[name], limits)
        else:
            found, shortfall = _closeness(name, wanted, _as_floats(served[name]), limits, "prediction" not in local)
        figures |= {key: (max if key == "max_error" else min)(v, figures.get(key, v)) for key, v in found.items()}
        shortfalls += [shortfall] if shortfall else []
    return Verdict(figures, shortfalls[0] if shortfalls else None)


def _closeness(name: str, wanted: Any, got: Any, limits: ParityConfig, ranks: bool) -> tuple[dict[str, Any], Any]:
    if got is None or got.shape != wanted.shape or not np.isfinite(got[np.isfinite(wanted)]).all():
        theirs = "holds other values" if got is None or got.shape == wanted.shape else f"has {list(got.shape[1:])}"
        return {}, f"a row's '{name}' is numbers of the shape {list(wanted.shape[1:])}, and on the server {theirs}"
    parity = compare([{name: wanted}], [{name: got}], "", ranks=ranks)
    figures = {key: value for key, value in parity.to_record().items() if key not in ("rows", "samples")}
    # The default suits only full precision.
    if limits.max_error != ParityConfig.max_error and (shortfall := parity.shortfall(limits)):
        return figures, shortfall
    if shortfall := parity.shortfall(limits, is_reduced=True):
        return figures, f"{shortfall}. Check the server's model{' and its pooling' * (wanted.ndim > 1)}"
    if wanted.ndim == 1:
        return figures, None
    ours, theirs = (np.linalg.norm(np.nan_to_num(side).reshape(len(side), -1), axis=1) for side in (wanted, got))
    is_off = np.abs(theirs - ours).mean() > LENGTH_WITHIN * ours.mean()
    lengths = f"its vectors have a mean length of {theirs.mean():.3g}, and the model's {ours.mean():.3g}"
    return figures, is_off and f"{lengths}. Check the server's normalisation, or set task.normalize=true for both"


def _agreement(
    name: str, wanted: Sequence[Any], got: Sequence[Any], limits: ParityConfig
) -> tuple[dict[str, Any], Any]:
    ours, theirs = Counter(_items(wanted)), Counter(_items(got))
    share = 2 * (ours & theirs).total() / total if (total := ours.total() + theirs.total()) else 1.0
    least = CLASSIFIER_AGREEMENT if limits.min_agreement is None else limits.min_agreement
    found = f"agreement on '{name}' is {share:.3f}, and parity.min_agreement is {least:g}. Check the server's model"
    return {"agreement": share}, share < least and found


def _items(cells: Sequence[Any]) -> Iterator[tuple[int, str]]:
    """Each row's value, or each of its entities or objects by all but their scores and boxes."""
    for row, cell in enumerate(cells):
        if isinstance(cell, list) and all(isinstance(each, dict) for each in cell):
            yield from ((row, repr(sorted(p for p in each.items() if p[0] not in ("score", "box")))) for each in cell)
        else:
            yield row, repr(cell)


def _as_floats(cells: Sequence[Any]) -> Any:
    try:
        array = np.asarray(cells)
    except ValueError:
        return None
    return array if array.dtype.kind == "f" and array.size else None
