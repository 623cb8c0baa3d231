"""Detectors against their processors' own post-processing."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import RequestError, RunError
from pipeline.data.rows import Rows
from pipeline.jobs.load.batcher import _joined
from pipeline.tasks.boxes import Decoding
from tests.image_models import (
    DETECTORS,
    SIZES,
    assert_same_objects,
    opened,
    photos,
    post_processed,
    processor_of,
    saved,
)
from tests.makers import predict

slow, thorough = pytest.mark.slow, pytest.mark.thorough
DETR = "DetrForObjectDetection"


def expected_from(folder, model, files):
    """A threshold that leaves some objects out, in a gap between scores, and the objects above it."""
    processor = processor_of(folder)
    everything = [post_processed(model, processor, file, 0) for file in files]
    scores = sorted(each["score"] for image in everything for each in image)
    middle = range(len(scores) // 4, 3 * len(scores) // 4)
    widest = max(middle, key=lambda at: scores[at + 1] - scores[at])
    threshold = (scores[widest] + scores[widest + 1]) / 2
    return threshold, [post_processed(model, processor, file, threshold) for file in files], everything


@pytest.mark.parametrize("name", [n if n == DETR else pytest.param(n, marks=slow) for n in DETECTORS])
def test_each_family_on_images_of_several_sizes(name):
    files, (folder, model) = photos(), saved(name)
    threshold, expected, everything = expected_from(folder, model, files)
    columns, record = predict(folder, "photos", "engine=torch", f"task.threshold={threshold}")
    assert (record.task.name, record.build.reference.checked) == ("detect_objects", True)
    assert_same_objects(columns["objects"], expected)
    with opened(folder, "task.threshold=0") as predictor:
        assert_same_objects(predictor.predict(files)["objects"].to_pylist(), everything)
        assert predictor.predict([]).schema.field("objects") == predictor.predict(files[:1]).schema.field("objects")


@slow
@thorough
@pytest.mark.parametrize(
    ("name", "engine"),
    [*((name, "onnxruntime") for name in DETECTORS if "Deformable" not in name), (DETR, "openvino"), (DETR, "xla")],
)
def test_one_build_takes_every_size(name, engine):
    files, (folder, model) = photos(), saved(name)
    threshold, expected, _ = expected_from(folder, model, files)
    columns, record = predict(folder, "photos", f"engine={engine}", f"task.threshold={threshold}")
    assert_same_objects(columns["objects"], expected)
    assert (record.build.parity.agreement, record.build.parity.agrees_on) == (1, "boxes")


@slow
@thorough
def test_int8_quantises_the_backbone_and_is_gated_on_boxes():
    folder, _ = saved(DETR)
    photos(SIZES * 4)
    settings = ["engine=onnxruntime", "precision=int8", "task.threshold=0.1"]
    _, record = predict(folder, "photos", *settings, "parity.min_agreement=0.5")
    assert (record.build.int8.recipe, record.build.parity.agrees_on) == ("backbone", "boxes")
    assert record.build.parity.max_error > 1e-4


@slow
def test_an_export_that_takes_a_pixel_mask():
    files, (folder, model) = photos(), saved(DETR)
    (folder / "model.safetensors").unlink()
    threshold, expected, _ = expected_from(folder, model, files)
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}, "pixel_mask": {0: "batch"}}
    names = {"input_names": list(axes), "output_names": ["logits", "pred_boxes"], "dynamic_axes": axes}
    example = (torch.rand(2, 3, 64, 96), torch.ones(2, 64, 64, dtype=torch.int64))
    torch.onnx.export(model, example, folder / "model.onnx", dynamo=False, **names)
    columns, record = predict(folder, "photos", "engine=onnxruntime", f"task.threshold={threshold}")
    assert record.task.name == "detect_objects"
    assert_same_objects(columns["objects"], expected)


@slow
def test_an_image_too_thin_for_the_processor_is_a_bad_row():
    photos([(60, 40), (900, 10)])
    columns, _ = predict(saved("YolosForObjectDetection")[0], "photos", "engine=torch", "job.on_error=skip")
    assert columns["error"][0] is None
    assert "fails on 900x10 pixels" in columns["error"][1]


def test_equal_sizes_share_a_batch_and_padded_requests_get_their_own_answers():
    files, (folder, model) = photos([(60, 40), (40, 60), (60, 40), (60, 40)]), saved(DETR)
    with opened(folder, "task.threshold=0") as predictor:
        table, task = predictor.tables.read(files)
        encoded = task.encode(Rows(table))
        assert [encoded.groups[0] == key for key in encoded.groups] == [True, False, False, True]
        requests = [encoded.feeds(np.array([row])) for row in range(len(files))]
        answer = predictor.answer({name: _joined([each[name] for each in requests]) for name in requests[0]})
        ours = predictor.task.columns(answer)["objects"].to_pylist()
    assert_same_objects(ours, expected_from(folder, model, files)[2])


@slow
def test_the_reference_check_catches_wrong_boxes_though_nothing_is_found(monkeypatch, empty_cache):
    right = Decoding.__call__
    monkeypatch.setattr(Decoding, "__call__", lambda self, logits, boxes: right(self, logits, boxes[:, ::-1]))
    photos()
    with pytest.raises(RunError, match="differs from its reference library"):
        predict(saved(DETR)[0], "photos", "engine=torch", "task.threshold=1")


@slow
def test_map_of_the_librarys_own_objects_is_1_and_a_bad_image_is_its_own_row():
    files, (folder, model) = photos(), saved(DETR)
    threshold, expected, _ = expected_from(folder, model, files)
    rows = [{"image": file, "truth": found} for file, found in zip([*files, "gone.jpg"], [*expected, []], strict=True)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = ["engine=torch", f"task.threshold={threshold}", "data.label=truth", "job.on_error=skip"]
    columns, record = predict(folder, "rows.jsonl", *settings)
    assert (record.metrics["map"], record.metrics["rows_scored"]) == (pytest.approx(1), len(files))
    assert columns["objects"][-1] is None
    assert "gone.jpg" in columns["error"][-1]


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "dab-detr", "architectures": ["DabDetrForObjectDetection"]}, "DabDetr.*yolos"),
        ("preprocessor_config.json", {"pad_size": {"height": 128, "width": 128}}, "pad_size"),
    ],
)
def test_what_we_cannot_follow_is_refused_by_name(file, changes, message):
    photos()
    path = saved(DETR)[0] / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(RequestError, match=message):
        predict(path.parent, "photos", "engine=torch")


@slow
@thorough
def test_detr_resnet_50_runs_without_timm():
    photos([(640, 480), (333, 500), (500, 375)])
    columns, record = predict("hub", "photos", "model.repo=facebook/detr-resnet-50", "task.threshold=0")
    assert [len(objects) for objects in columns["objects"]] == [100] * 3
    assert record.build.reference.checked
