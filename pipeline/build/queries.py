"""A detector's queries are a set. RT-DETR and its kin order them by a score, so rounding can swap two."""

import numpy as np

from pipeline.models.model import Arrays

LOGITS, BOXES = "logits", "pred_boxes"


def in_same_order(expected: Arrays, actual: Arrays) -> Arrays:
    """`actual` with each query in the place of its nearest in `expected`. Other outputs are returned as they are."""
    names = [LOGITS, BOXES]
    if not all(name in expected and np.ndim(expected[name]) == 3 for name in names) or not all(
        np.shape(actual[name]) == expected[name].shape and np.isfinite([expected[name], actual[name]]).all()
        for name in names
    ):
        return actual
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    sides = (np.concatenate([side[name] for name in names], axis=2) for side in (expected, actual))
    order = np.array([linear_sum_assignment(cdist(*pair))[1] for pair in zip(*sides, strict=True)])
    return actual | {name: np.take_along_axis(actual[name], order[..., None], axis=1) for name in names}
