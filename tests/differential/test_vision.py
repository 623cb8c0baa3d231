"""Image classifiers through the real Predictor, against transformers' pipeline."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from pipeline import Predictor, RequestError, RunError
from pipeline.tasks.pixels import ResizeAndCrop
from tests.makers import photo, predict

LABELS = dict(enumerate(["ant", "bee", "cat", "dog"]))
SIZES = [(60, 40), (40, 60), (32, 32), (9, 7), (640, 11), (61, 40)]
SQUARE = {"height": 32, "width": 32}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
PATCHES = {**ENCODER, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": SQUARE}
#: Each model type's settings, its image processor, and that one's settings.
MODELS = {
    "vit": (PATCHES, "ViT", {"size": SQUARE}),
    "resnet": ({**STAGES, "embedding_size": 8}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "convnext": ({**STAGES, "num_stages": 2}, "ConvNext", {"size": {"shortest_edge": 384}}),
    "deit": (
        {**PATCHES, "architectures": ["DeiTForImageClassification"]},
        "DeiT",
        {"size": {"height": 40, "width": 40}, "crop_size": SQUARE},
    ),
    "beit": (PATCHES, "Beit", {"size": {"height": 24, "width": 24}, "crop_size": SQUARE, "do_center_crop": True}),
    "dinov2": (PATCHES, "Bit", CROPPED),
    "clip": ({"vision_config": PATCHES, "text_config": ENCODER}, "CLIP", CROPPED),
    "siglip": ({"vision_config": PATCHES, "text_config": ENCODER}, "Siglip", {"size": SQUARE}),
    "mobilenet_v2": ({"depth_multiplier": 0.1}, "MobileNetV2", CROPPED),
    "mobilevitv2": (
        {"width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1]},
        "MobileViT",
        {**CROPPED, "crop_size": {"height": 64, "width": 64}},
    ),
    "efficientnet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        {"size": {"height": 64, "width": 64}, "rescale_offset": True},
    ),
    "poolformer": (
        {**STAGES, "num_encoder_blocks": 2},
        "PoolFormer",
        {"size": {"shortest_edge": 32}, "crop_size": SQUARE},
    ),
    "regnet": ({**STAGES, "embedding_size": 8, "groups_width": 8}, "Levit", {**CROPPED, "size": {"shortest_edge": 32}}),
    "bit": (
        {**STAGES, "embedding_size": 8, "num_groups": 1},
        "Bit",
        {"do_center_crop": False, "size": {"shortest_edge": 32, "longest_edge": 400}},
    ),
}
QUICK = ("vit",)


def saved(kind, folder="model", processing=None, **settings):
    """A model whose scores depend on the image, with its processor."""
    sizes, processor, usual = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, id2label=LABELS, **{**sizes, **settings})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            weight.normal_(0, weight[0].numel() ** -0.5)
        if norms := [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)]:
            for norm in norms:
                norm.momentum = None
                norm.reset_parameters()
            model.train()(torch.randn(8, config.num_channels, 1, 1) + torch.randn(8, config.num_channels, 64, 64))
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**usual | (processing or {})).save_pretrained(folder)
    return Path(folder).absolute()


def edit(file, **settings):
    merged = json.loads(file.read_text()) | settings
    file.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


def opened(folder, engine="torch"):
    return Predictor.open(["model=files", f"model.path={folder}", f"engine={engine}", "device=cpu", "task.top_k=4"])


@pytest.fixture
def photos():
    Path("photos").mkdir()
    files = [f"photos/{seed}.png" for seed in range(len(SIZES))]
    for seed, (file, size) in enumerate(zip(files, SIZES, strict=True)):
        photo(seed, size).save(file)
    return files


def assert_scores(folder, files, expected, engine="torch"):
    """`expected` has each file's scores in the order of the labels."""
    assert np.ptp(expected, axis=0).max() > 1e-3, "the model must tell the images apart"
    with opened(folder, engine) as predictor:
        together = predictor.predict(files).to_pylist()
        alone = [predictor.predict([file]).to_pylist()[0] for file in files]
    for rows in (together, alone):
        by_label = [dict(zip(row["top_predictions"], row["top_scores"], strict=True)) for row in rows]
        np.testing.assert_allclose([[row[name] for name in LABELS.values()] for row in by_label], expected, atol=2e-5)
        assert [row["prediction"] for row in rows] == [LABELS[index] for index in np.argmax(expected, axis=1)]


def from_the_pipeline(folder, files):
    ranked = transformers.pipeline("image-classification", str(folder), device="cpu")(files, top_k=4)
    return [[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in ranked]


@pytest.mark.parametrize("kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in MODELS])
def test_each_architecture_and_processor(kind, photos):
    folder = saved(kind)
    assert_scores(folder, photos, from_the_pipeline(folder, photos))


@pytest.mark.slow
def test_a_config_with_id2label_is_not_timms_whatever_else_it_holds(photos):
    expected = from_the_pipeline(folder := saved("vit"), photos)
    edit(folder / "config.json", architecture="vit_tiny", input_size=[3, 64, 64])
    assert_scores(folder, photos, expected)


@pytest.mark.slow
def test_several_labels_for_an_image(photos):
    folder = saved("vit", problem_type="multi_label_classification")
    assert_scores(folder, photos, from_the_pipeline(folder, photos))


@pytest.mark.slow
def test_an_old_feature_extractor_file(photos):
    folder = saved("vit")
    edit(
        folder / "preprocessor_config.json",
        image_processor_type=None,
        feature_extractor_type="ViTFeatureExtractor",
        size=32,
    )
    assert_scores(folder, photos, from_the_pipeline(folder, photos))


@pytest.mark.slow
def test_settings_in_processor_config_come_first_and_are_enough(photos):
    folder = saved("vit")
    own = json.loads((folder / "preprocessor_config.json").read_text())
    assert_scores(folder, photos, before := from_the_pipeline(folder, photos))
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": own | {"image_mean": [0.1] * 3}}))
    assert_scores(folder, photos, after := from_the_pipeline(folder, photos))
    assert not np.allclose(before, after, atol=1e-3)
    (folder / "preprocessor_config.json").unlink()
    assert_scores(folder, photos, after)


@pytest.mark.parametrize(
    "engine", ["torch", pytest.param("onnxruntime", marks=[pytest.mark.slow, pytest.mark.thorough])]
)
def test_a_model_with_one_channel_gets_grey_images(photos, engine):
    folder = saved("vit", processing={"image_mean": [0.4], "image_std": [0.3]}, num_channels=1)
    # The pipeline makes every image RGB, so it cannot run this model.
    processor = transformers.ViTImageProcessorPil.from_pretrained(folder)
    pixels = processor([Image.open(file).convert("L") for file in photos], return_tensors="pt")
    logits = transformers.ViTForImageClassification.from_pretrained(folder)(**pixels).logits
    assert_scores(folder, photos, logits.softmax(1).tolist(), engine)
    assert predict(folder, "photos", "engine=torch")[1].build.reference.checked


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"image_processor_type": "FancyImageProcessor"}, "image_processor_type: FancyImageProcessor"),
        ({"image_processor_type": None, "auto_map": {"AutoImageProcessor": "own.Own"}}, "auto_map: own.Own"),
        ({"image_processor_type": "ImageGPTImageProcessor", "clusters": [[0, 0, 0]]}, "ImageGPTImageProcessor"),
    ],
)
def test_a_processor_that_we_cannot_follow_is_refused_by_name(photos, settings, name):
    edit(saved("vit") / "preprocessor_config.json", **settings)
    with pytest.raises(RequestError, match=name), opened("model") as predictor:
        predictor.predict(photos)


@pytest.mark.slow
def test_four_channels_are_refused_by_name(photos):
    with pytest.raises(RequestError, match="num_channels=4"), opened(saved("vit", num_channels=4)) as predictor:
        predictor.predict(photos)


@pytest.mark.slow
def test_the_reference_check_passes_clear_images_and_catches_wrong_pixels(photos, monkeypatch):
    for file in photos:
        clear = Image.open(file).convert("RGBA")
        clear.putalpha(90)
        clear.save(file)
    assert predict(saved("vit"), "photos", "engine=torch")[1].build.reference.checked
    edit(shutil.copytree("model", Path("other")) / "preprocessor_config.json", image_std=[0.4] * 3)
    predict(Path("other"), "photos", "engine=torch", "+stages.build.reference=false")
    right = ResizeAndCrop.__call__
    monkeypatch.setattr(ResizeAndCrop, "__call__", lambda self, image: right(self, image)[::-1])
    with pytest.raises(RunError, match="differs from its reference library"):
        predict(Path("other"), "photos", "engine=torch")
