"""Image embeddings, and CLIP's texts, against the model's own pooled output or projected features."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pipeline import RequestError
from pipeline.predictor.opening import built_context
from tests.image_models import opened, photos, processor_of, saved, upright
from tests.makers import predict

slow = pytest.mark.slow
TEXTS = ["a cat", "two dogs on a lawn", "x", "far more letters than the model has positions for", "café 7"]
#: What transformers calls each class's vector.
VECTORS = {
    "Dinov2Model": lambda model, inputs: model(**inputs).pooler_output,
    "CLIPModel": lambda model, inputs: model.get_image_features(**inputs).pooler_output,
    "SiglipModel": lambda model, inputs: model.get_image_features(**inputs).pooler_output,
    "CLIPVisionModel": lambda model, inputs: model(**inputs).pooler_output,
    "CLIPVisionModelWithProjection": lambda model, inputs: model(**inputs).image_embeds,
    "ViTModel": lambda model, inputs: model(**inputs).pooler_output,
    "ViTForImageClassification": lambda model, inputs: model.vit(**inputs).last_hidden_state[:, 0],
    "ResNetModel": lambda model, inputs: model(**inputs).pooler_output[..., 0, 0],
}


def their_vectors(name, folder, model, files):
    with torch.no_grad():
        vectors = VECTORS[name](model, processor_of(folder)(list(map(upright, files)), return_tensors="pt")).numpy()
    assert np.ptp(vectors, axis=0).max() > 1e-2, "the model must tell the images apart"
    return vectors


def chosen(folder, *overrides):
    return built_context(["model=files", f"model.path={folder}", "engine=torch", *overrides], None, "config").task.name


@pytest.mark.parametrize("name", [n if n == "Dinov2Model" else pytest.param(n, marks=slow) for n in VECTORS])
def test_each_kind_of_model(name):
    files, (folder, model) = photos(), saved(name)
    asked = ["task=embed_image"] * name.endswith("Classification")
    columns, record = predict(folder, "photos", "engine=torch", *asked)
    assert (record.task.name, record.build.reference.checked) == ("embed_image", True)
    np.testing.assert_allclose(columns["embedding"], their_vectors(name, folder, model, files), atol=1e-4)


@pytest.mark.parametrize("engine", ["torch", pytest.param("onnxruntime", marks=[slow, pytest.mark.thorough])])
def test_clips_texts_and_images_share_one_space(engine):
    files, (folder, model) = photos(), saved("CLIPModel")
    Path("texts.jsonl").write_text("".join(json.dumps({"caption": text}) + "\n" for text in TEXTS))
    Path("files.csv").write_text("\n".join(["picture", *files]))
    runs = [predict(folder, data, f"engine={engine}", "task.normalize=true") for data in ("texts.jsonl", "files.csv")]
    assert [record.task.name for _, record in runs] == ["embed", "embed_image"]
    assert all(record.build.reference.checked for _, record in runs)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    theirs = model(**tokens, **processor_of(folder)(list(map(upright, files)), return_tensors="pt"))
    for (columns, _), vectors in zip(runs, (theirs.text_embeds, theirs.image_embeds), strict=True):
        np.testing.assert_allclose(columns["embedding"], vectors.detach(), atol=1e-5)


@slow
def test_clips_text_side_saved_alone():
    folder, model = saved("CLIPTextModelWithProjection")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    with opened(folder, "task=embed") as predictor:
        ours = predictor.predict(TEXTS)["embedding"].to_pylist()
    np.testing.assert_allclose(ours, model(**tokens).text_embeds.detach(), atol=1e-5)


def test_auto_follows_the_data_and_leaves_tensors_alone():
    files, (folder, _) = photos(), saved("CLIPModel")
    Path("both.csv").write_text(f"image,text\n{files[0]},a cat\n")
    with pytest.raises(RequestError, match=r"both images and texts.*data.column"):
        chosen(folder, "data.path=both.csv")
    assert chosen(folder, "data.path=both.csv", "data.column=text") == "embed"
    assert chosen(folder, "data.path=both.csv", "data.column=image") == "embed_image"
    assert chosen(folder) == "embed_image"
    np.save("pixels.npy", np.ones((2, 3, 32, 32), np.float32))
    columns, record = predict(saved("Dinov2Model", "dino")[0], "pixels.npy", "engine=torch")
    assert record.task.name == "tensors"
    assert {"last_hidden_state", "pooler_output"} <= columns.keys()


@slow
@pytest.mark.parametrize("name", ["CLIPModel", "DetrForObjectDetection"])
def test_a_job_with_no_data_still_runs_the_bare_graph(name):
    from pipeline.config.composer import Composer
    from pipeline.predictor.context import context_with

    with Composer(["model=files", f"model.path={saved(name)[0]}", "engine=torch"], None, "config") as composer:
        context = context_with("model", composer.config(composer.overrides))
    assert (context.task.name, context.model.part) == ("tensors", None)


@slow
@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("ViTMAEModel", [], "masks patches at random"),
        ("IJepaModel", [], "IJepaModel has no pooled output"),
        ("Dinov2Model", ["data.label=kind"], "Remove data.label"),
    ],
)
def test_what_cannot_be_embedded_is_refused(name, overrides, message):
    Path("files.csv").write_text(f"image,kind\n{photos()[0]},cat\n")
    with pytest.raises(RequestError, match=message):
        predict(saved(name)[0], "files.csv", "engine=torch", *overrides)


@slow
@pytest.mark.thorough
def test_dinov2_small():
    files, repo = photos([(640, 480), (333, 500), (500, 375)]), "facebook/dinov2-small"
    columns, _ = predict("hub", "photos", f"model.repo={repo}")
    expected = their_vectors("Dinov2Model", repo, transformers.AutoModel.from_pretrained(repo), files)
    np.testing.assert_allclose(columns["embedding"], expected, atol=2e-3)
