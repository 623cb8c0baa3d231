import numpy as np
import pytest
import transformers
from PIL import Image

from pipeline import RequestError
from pipeline.tasks.images import load_image
from pipeline.tasks.pixels import ByTransformers, ResizeAndCrop, preprocessor_for
from tests.makers import photo, predict, write


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed, (mode, suffix) in enumerate({"RGB": "jpg", "L": "png", "RGBA": "png", "P": "gif", "CMYK": "jpg"}.items()):
        photo(seed).convert(mode).save(folder / f"{mode}.{suffix}")
    turned = Image.Exif()
    turned[0x0112] = 6
    photo(9).save(folder / "upright.png")
    photo(9).rotate(90, expand=True).save(folder / "turned.png", exif=turned)
    return folder


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
@pytest.mark.slow
def test_a_folder_matches_the_transformers_pipeline(resnet, photos, engine):
    columns, _ = predict(resnet, photos, f"engine={engine}", "task.top_k=4")
    classifier = transformers.pipeline("image-classification", str(resnet), device="cpu")
    expected = classifier([str(photos / name) for name in columns["image"]], top_k=4)
    assert columns["image"] == sorted(file.name for file in photos.iterdir())
    assert columns["prediction"] == [row[0]["label"] for row in expected]
    np.testing.assert_allclose(columns["top_scores"], [[top["score"] for top in row] for row in expected], atol=1e-5)
    np.testing.assert_allclose(*columns["top_scores"][-2:], atol=1e-6)


def test_a_manifest_with_bad_images(resnet, photos):
    write(photos / "cut.jpg", (photos / "RGB.jpg").read_bytes()[:-60])
    write(photos / "notes.png", "not an image")
    Image.new("1", (20_000, 20_000)).save(photos / "huge.png")
    names = ["L.png", "gone.png", "cut.jpg", "notes.png", "huge.png", "P.gif"]
    manifest = write("lists/in.csv", "file,label\n" + "".join(f"..\\photos\\{name},house cat\n" for name in names))
    with pytest.raises(RequestError, match=r"Row 2 .*gone.png"):
        predict(resnet, manifest, "engine=torch")
    columns, record = predict(resnet, manifest, "engine=torch", "job.on_error=skip", "data.label=label")
    causes = ["", "no image file", "cannot be decoded", "not an image", "data.max_pixels", ""]
    assert all(
        cause in error if cause else error is None for cause, error in zip(causes, columns["error"], strict=True)
    )
    assert [score is None for score in columns["score"]] == list(map(bool, causes))
    assert (record.metrics.rows_failed, record.metrics.rows_scored) == (4, 2)


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert load_image(tmp_path / "deep.png", 100).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("processor", "kind"),
    [("ViT", ResizeAndCrop), ("CLIP", ResizeAndCrop), ("ConvNext", ResizeAndCrop), ("MobileViT", ByTransformers)],
)
def test_the_quick_path_is_taken_only_where_it_matches(processor, kind, tmp_path):
    real = getattr(transformers, f"{processor}ImageProcessorPil")()
    real.save_pretrained(tmp_path)
    ours, image = preprocessor_for(tmp_path), photo(1, (317, 451))
    assert type(ours) is kind
    np.testing.assert_allclose(ours(image), real(image)["pixel_values"][0], atol=1e-5)
