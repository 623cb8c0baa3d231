"""timm checkpoints, and DETR's timm backbone, against timm itself. `make smoke-newest` has timm and runs this."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import PipelineError
from pipeline.tasks.pixels import ByTransformers, TimmCrop, preprocessor_for
from tests.image_models import assert_same_objects, photos, post_processed, processor_of, saved, upright
from tests.makers import photo, predict

HAS_TIMM = bool(find_spec("timm"))
needs_timm = pytest.mark.skipif(not HAS_TIMM, reason="timm is not installed")
SIZES = [(61, 40), (40, 63), (60, 41), (32, 32), (170, 50), (9, 7)]


def checkpoint(architecture="test_resnet", classes=4, transform=None, **config):
    """Its folder, the model, and timm's transform for it."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=classes, pretrained_cfg_overlay=transform)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            weight.normal_(0, 1.5 * weight[0].numel() ** -0.5)
    timm.models.save_for_hf(model.eval(), "model", model_config=config, safe_serialization=True)
    return Path("model").absolute(), model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def pixels_of(files, transform):
    return torch.stack([transform(upright(file)) for file in files])


def assert_top_three(columns, logits, names):
    scores, classes = logits.detach().softmax(1).topk(3)
    np.testing.assert_allclose(columns["top_scores"], scores, atol=2e-5)
    assert columns["top_predictions"] == [[names[index] for index in row] for row in classes.tolist()]


@needs_timm
def test_resnet18_and_its_imagenet_names():
    import timm

    files, repo = photos([(640, 480), (333, 501), (500, 375)]), "timm/resnet18.a1_in1k"
    columns, record = predict("hub", "photos", f"model.repo={repo}", "task.top_k=3", "engine=onnxruntime")
    model = timm.create_model(f"hf-hub:{repo}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    names = timm.data.ImageNetInfo().label_descriptions()
    assert names[1] == "goldfish, Carassius auratus"
    assert_top_three(columns, model(pixels_of(files, transform)), names)
    assert (record.task.name, record.build.reference.checked) == ("classify_image", True)


@needs_timm
@pytest.mark.parametrize(
    ("architecture", "given", "names"),
    [
        ("test_resnet", ["ant", "bee", "cat", "dog"], ["ant", "bee", "cat", "dog"]),
        ("test_vit", {"3": "dog", "0": "ant"}, ["ant", "LABEL_1", "LABEL_2", "dog"]),
    ],
)
def test_a_checkpoints_own_names(architecture, given, names):
    files, (folder, model, transform) = photos(SIZES), checkpoint(architecture, label_names=given)
    columns, record = predict(folder, "photos", "engine=torch", "task.top_k=3")
    assert_top_three(columns, model(pixels_of(files, transform)), names)
    assert record.build.reference.checked


@needs_timm
@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"crop_pct": 0.875, "interpolation": "bilinear"}, TimmCrop),
        ({"crop_mode": "squash", "crop_pct": 0.9, "input_size": (3, 48, 64)}, TimmCrop),
        ({"crop_mode": "border"}, ByTransformers),
    ],
)
def test_each_way_to_crop(settings, kind):
    folder, _, transform = checkpoint(transform=settings)
    ours = preprocessor_for(folder)
    assert type(ours) is kind
    for seed, size in enumerate(np.random.default_rng(0).integers(20, 300, (30, 2)).tolist()):
        np.testing.assert_allclose(ours(image := photo(seed, tuple(size))), transform(image), atol=1e-5)


@needs_timm
@pytest.mark.parametrize(("classes", "asked"), [(0, "auto"), (4, "embed_image")])
def test_embeddings_are_what_the_classifier_reads(classes, asked):
    files, (folder, model, transform) = photos(SIZES), checkpoint(classes=classes)
    columns, _ = predict(folder, "photos", "engine=torch", f"task={asked}")
    model.reset_classifier(0)
    np.testing.assert_allclose(columns["embedding"], model(pixels_of(files, transform)).detach(), atol=1e-4)


@needs_timm
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("DetrForObjectDetection", {"backbone": "resnet50"}),
        ("DetrForObjectDetection", {"backbone": "resnet18", "dilation": True}),
        ("TableTransformerForObjectDetection", {"backbone": "resnet18"}),
        ("ConditionalDetrForObjectDetection", {"backbone": "resnet18"}),
        ("DeformableDetrForObjectDetection", {"backbone": "resnet18"}),
    ],
)
def test_a_detectors_timm_backbone_gives_timms_answers(name, changes):
    files, (folder, model) = photos()[:3], saved(name, backbone_config=None, use_pretrained_backbone=False, **changes)
    assert any(type(part).__module__.startswith("timm.") for part in model.modules())
    columns, _ = predict(folder, "photos", "engine=torch", "task.threshold=0", "data.limit=3")
    assert_same_objects(columns["objects"], [post_processed(model, processor_of(folder), file, 0) for file in files])


@needs_timm
def test_a_backbone_as_transformers_4_saved_it():
    files, (folder, model) = photos()[:3], saved("DetrForObjectDetection", backbone_config=None, backbone="resnet18")
    older = {"backbone_config": None, "backbone": "resnet18", "use_timm_backbone": True}
    older["backbone_kwargs"] = {"in_chans": 3, "out_indices": [1, 2, 3, 4]}
    expected = [post_processed(model, processor_of(folder), file, 0) for file in files]
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | older))
    columns, _ = predict(folder, "photos", "engine=torch", "task.threshold=0", "data.limit=3")
    assert_same_objects(columns["objects"], expected)


@pytest.mark.skipif(HAS_TIMM, reason="timm is installed")
def test_without_timm_the_message_says_what_to_install():
    from safetensors.torch import save_file

    photos()
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    save_file({"fc.bias": torch.zeros(4)}, "model/model.safetensors")
    with pytest.raises(PipelineError, match=r'timm checkpoint needs timm\. Run pip install "\.\[timm\]"'):
        predict(Path("model"), "photos", "engine=torch")
