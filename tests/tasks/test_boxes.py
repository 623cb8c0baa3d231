"""The gate on boxes, mean average precision, and DETR's resize."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, strategies as st

from pipeline import RequestError
from pipeline.config.schema import DataConfig, ParityConfig
from pipeline.data.dataset import Dataset
from pipeline.tasks.box_scores import BoxScorer
from pipeline.tasks.boxes import DECODINGS
from pipeline.tasks.detect_objects import DetectObjects
from pipeline.tasks.pixels import ResizeToPatches, ResizeWithin

CAT, DOG, NOTHING = [9, 0, 0], [0, 9, 0], [0, 0, 9]
LEFT, RIGHT = [0.25, 0.5, 0.2, 0.2], [0.75, 0.5, 0.2, 0.2]
NEAR, FAR = [0, 0, 10, 10], [20, 20, 30, 30]


def parity_of(*sides):
    task = DetectObjects()
    task._decode = DECODINGS["detr"]
    answers = [{"logits": [[q[0] for q in side]], "pred_boxes": [[q[1] for q in side]]} for side in sides]
    expected, actual = ([{name: np.array(value, "f") for name, value in each.items()}] for each in answers)
    return task.compare(expected, actual, "data")


@pytest.mark.parametrize(
    ("build", "agreement"),
    [
        ([(DOG, RIGHT), (NOTHING, LEFT), (CAT, LEFT)], 1),
        ([(CAT, [0.26, 0.5, 0.2, 0.21]), (DOG, RIGHT), (NOTHING, LEFT)], 1),
        ([(CAT, LEFT), (CAT, RIGHT), (NOTHING, LEFT)], 2 / 4),
        ([(CAT, [0.35, 0.5, 0.2, 0.2]), (DOG, RIGHT), (NOTHING, LEFT)], 2 / 4),
        ([(CAT, LEFT), (NOTHING, RIGHT), (NOTHING, LEFT)], 2 / 3),
        ([(CAT, LEFT), (DOG, RIGHT), (CAT, LEFT)], 4 / 5),
        ([(CAT, LEFT), ([0, 8.8, 9], RIGHT), (NOTHING, LEFT)], 1),
        ([(CAT, LEFT), ([0, 8, 9], RIGHT), (NOTHING, LEFT)], 2 / 3),
    ],
    ids=["swapped", "nudged", "relabelled", "moved", "lost", "doubled", "just below", "well below"],
)
def test_the_gate_counts_objects_that_both_sides_have(build, agreement):
    parity = parity_of([(CAT, LEFT), (DOG, RIGHT), (NOTHING, LEFT)], build)
    assert parity.agreement == pytest.approx(agreement)
    assert ("agreement on boxes" in (parity.shortfall(ParityConfig(), is_reduced=True) or "")) == (agreement < 1)


def test_swapped_queries_are_no_error_and_with_no_objects_the_cosine_judges():
    assert parity_of([(CAT, LEFT), (DOG, RIGHT)], [(DOG, RIGHT), (CAT, LEFT)]).max_error == 0
    assert "cosine" in parity_of([(NOTHING, LEFT)], [(NOTHING, RIGHT)]).shortfall(ParityConfig(), is_reduced=True)


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([(800, 1333), (480, 640), (800, 800)]))
def test_the_resize_is_transformers(width, height, limits):
    from transformers.image_transforms import get_size_with_aspect_ratio

    ours = ResizeWithin(limits[0], None, 2, [1], [0], limits[1])._resized(width, height)
    assert tuple(ours)[::-1] == get_size_with_aspect_ratio((height, width), *limits)


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([(800, 1333), (512, 864), (800, 800)]))
@example(1000, 800, (800, 1333))
@example(800, 1000, (800, 1333))
@example(1333, 500, (800, 1333))
def test_the_resize_of_yolos_is_transformers(width, height, limits):
    from transformers.models.yolos.image_processing_pil_yolos import get_size_with_aspect_ratio_yolos

    ours = ResizeToPatches(limits[0], None, 2, [1], [0], limits[1])._resized(width, height)
    assert tuple(ours)[::-1] == get_size_with_aspect_ratio_yolos((height, width), *limits)


def labelled(*cells):
    Path("rows.jsonl").write_text("".join(json.dumps({"image": "x", "truth": cell}) + "\n" for cell in cells))
    return Dataset(DataConfig(path="rows.jsonl", label="truth"))


def found(label, box, score=0.9):
    return {"label": label, "score": score, "box": [float(corner) for corner in box]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "objects", "expected"),
    [
        ([{"label": "cat", "box": NEAR}], [found("cat", NEAR)], 1),
        ('[{"label": 0, "box": {"xmin": 0, "ymin": 0, "xmax": 10, "ymax": 10}}]', [found("cat", NEAR)], 1),
        ("[{'label': 'cat', 'box': [0, 0, 10, 10]}]", [found("cat", NEAR)], 1),
        # An overlap of 0.72 passes five of the ten limits from 0.5 to 0.95.
        ([{"label": "cat", "box": NEAR}], [found("cat", [0, 0, 10, 7.2])], 0.5),
        ([{"label": "cat", "box": NEAR}], [found("cat", FAR), found("cat", NEAR, 0.8)], 0.5),
        ([{"label": "cat", "box": NEAR}, {"label": "dog", "box": FAR}], [found("cat", NEAR)], 0.5),
        (
            [{"label": "cat", "box": NEAR}, {"label": "cat", "box": FAR, "iscrowd": 1}],
            [found("cat", FAR), found("cat", NEAR, 0.8)],
            1,
        ),
        ([{"label": "cat", "box": NEAR}], [], 0),
    ],
)
def test_map(truth, objects, expected):
    scorer = BoxScorer(labelled(truth, None), ["cat", "dog"], skip_unknown=False)
    scorer.add([truth, None], pa.table({"objects": [objects, [found("cat", FAR, 1.0)]]}))
    assert scorer.metrics() == {"map": pytest.approx(expected), "rows_scored": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("cat", "must hold each image's objects"),
        ({"bbox": [NEAR], "category": [0]}, "must hold each image's objects"),
        ([{"label": "cta", "box": NEAR}], "Row 1.*'cta' is no class"),
        ([{"label": "cat", "box": [20, 20, 5, 5]}], "Row 1.*is not xmin, ymin, xmax, ymax"),
    ],
)
def test_labels_that_cannot_be_scored_are_refused(cell, message):
    with pytest.raises(RequestError, match=message):
        BoxScorer.check(data := labelled(cell))
        BoxScorer(data, ["cat", "dog"], skip_unknown=False)
