"""From a detector's queries to objects, as each family's post-processing has it, and whether two sets agree."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import records_column
from pipeline.models.formula import sigmoid, softmax

#: Two boxes are the same object from this intersection over union.
SAME_BOX = 0.5
#: An object that slips this far below the threshold still counts as found.
SCORE_SLACK = 0.1


class Objects(NamedTuple):
    """One image's, best first. A box is xmin, ymin, xmax, ymax."""

    scores: NDArray[Any]
    classes: NDArray[Any]
    boxes: NDArray[Any]

    def above(self, threshold: float) -> "Objects":
        return Objects(*(part[self.scores > threshold] for part in self))


@dataclass(frozen=True)
class Decoding:
    #: If so, a query has one class, and its last logit means "no object". If not, each class has its own sigmoid.
    has_no_object: bool
    #: The most objects in an image; None for as many as there are queries.
    most: int | None = None

    def __call__(self, logits: NDArray[Any], boxes: NDArray[Any]) -> Objects:
        """One image's candidates, in fractions of its sides. `boxes` has each query's centre, width and height."""
        if self.has_no_object:
            shares = softmax(logits)[:, :-1]
            queries = np.argsort(-shares.max(axis=1), kind="stable")
            classes = shares.argmax(axis=1)[queries]
        else:
            shares = sigmoid(logits)
            best = np.argsort(-logits.ravel(), kind="stable")[: self.most or len(logits)]
            queries, classes = np.divmod(best, logits.shape[1])
        centres, halves = boxes[queries, :2], boxes[queries, 2:] / 2
        return Objects(shares[queries, classes], classes, np.hstack([centres - halves, centres + halves]))


#: By `model_type`.
DECODINGS = {
    **dict.fromkeys(("detr", "table-transformer", "yolos"), Decoding(True)),
    **dict.fromkeys(("conditional_detr", "deformable_detr"), Decoding(False, 100)),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine"), Decoding(False)),
}


def objects_column(images: list[Objects], names: list[str]) -> pa.Array:
    scores, classes, boxes = map(np.concatenate, zip(*images, strict=True))
    fields = {"label": np.array(names, dtype=object)[classes], "score": scores, "box": boxes}
    return records_column([len(each.scores) for each in images], fields)


def found_in(ones: Objects, others: Objects, threshold: float) -> list[bool]:
    """For each of `ones` above the threshold, whether it has one of `others` to itself, of its class and place."""
    ones, others = ones.above(threshold), others.above(threshold - SCORE_SLACK)
    overlaps = _overlaps(ones.boxes, others.boxes) * np.equal.outer(ones.classes, others.classes)
    found = []
    for row in overlaps:
        found.append(bool(row.max(initial=0) >= SAME_BOX))
        if found[-1]:
            overlaps[:, row.argmax()] = 0
    return found


def _overlaps(ones: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """The intersection over union of each pair. Equal boxes have 1, even with no area."""
    left, right = ones[:, None], others[None]
    shared = (np.minimum(left[..., 2:], right[..., 2:]) - np.maximum(left[..., :2], right[..., :2])).clip(0).prod(-1)
    union = sum((side[..., 2:] - side[..., :2]).prod(-1) for side in (left, right)) - shared
    return np.where((left == right).all(-1), 1, shared / np.maximum(union, 1e-12))
