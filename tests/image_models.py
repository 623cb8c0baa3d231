"""Tiny random models of images, each with its processor, and photos to give them."""

import string
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageOps

from pipeline import Predictor
from tests.makers import photo

LABELS = dict(enumerate(["ant", "bee", "cat", "dog"]))
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
PATCHES = {**ENCODER, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
WORDS = {**ENCODER, "vocab_size": 54, "max_position_embeddings": 24, "bos_token_id": 52, "eos_token_id": 53}
TOWERS = {"vision_config": PATCHES, "text_config": WORDS | {"pad_token_id": 53}, "projection_dim": 12}
#: Each class's settings, its image processor, and that one's settings.
EMBEDDERS = {
    "Dinov2Model": ({**PATCHES, "image_size": 48}, "Bit", CROPPED),
    "CLIPModel": (TOWERS, "CLIP", CROPPED),
    "CLIPVisionModel": (PATCHES, "CLIP", CROPPED),
    "CLIPVisionModelWithProjection": ({**PATCHES, "projection_dim": 12}, "CLIP", CROPPED),
    "CLIPTextModelWithProjection": ({**WORDS, "projection_dim": 12}, "CLIP", CROPPED),
    "SiglipModel": ({"vision_config": PATCHES, "text_config": WORDS}, "Siglip", {"size": SQUARE}),
    "ViTModel": (PATCHES, "ViT", {"size": SQUARE}),
    "ViTForImageClassification": (PATCHES, "ViT", {"size": SQUARE}),
    "ViTMAEModel": (PATCHES, "ViT", {"size": SQUARE}),
    "IJepaModel": (PATCHES, "ViT", {"size": SQUARE}),
    "ResNetModel": ({"hidden_sizes": [8, 16], "depths": [1, 1]}, "ConvNext", {"size": {"shortest_edge": 32}}),
}

STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "layer_type": "basic"}
RESNET = {**STAGES, "model_type": "resnet", "out_features": ["stage3"]}
LAYERS = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 2), ("ffn_dim", 32)]}
DETR = {**LAYERS, "d_model": 32, "num_queries": 12, "backbone_config": RESNET}
LEVELS = {"out_features": ["stage2", "stage3", "stage4"]}
REAL_TIME = DETR | {
    "backbone_config": STAGES | LEVELS | {"model_type": "rt_detr_resnet"},
    "encoder_in_channels": [16, 16, 32],
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
}
WITHIN = {"size": {"shortest_edge": 64, "longest_edge": 107}}
STRETCHED = {"size": {"height": 64, "width": 64}}
DETECTORS = {
    "DetrForObjectDetection": (DETR, "Detr", WITHIN),
    "TableTransformerForObjectDetection": (DETR, "Detr", WITHIN),
    "YolosForObjectDetection": ({**PATCHES, "image_size": [32, 48], "num_detection_tokens": 12}, "Yolos", WITHIN),
    "ConditionalDetrForObjectDetection": (DETR | {"num_queries": 30}, "ConditionalDetr", WITHIN),
    "DeformableDetrForObjectDetection": (
        DETR
        | {"num_queries": 30, "backbone_config": RESNET | LEVELS | {"hidden_sizes": [8, 16, 16, 32]}, "d_model": 64},
        "DeformableDetr",
        WITHIN,
    ),
    "RTDetrForObjectDetection": (REAL_TIME, "RTDetr", STRETCHED),
    "RTDetrV2ForObjectDetection": (REAL_TIME, "RTDetr", STRETCHED),
    "DFineForObjectDetection": (REAL_TIME, "RTDetr", STRETCHED),
}
SIZES = [(60, 40), (40, 60), (60, 40), (32, 32), (170, 50), (61, 40)]
ORIENTATION, TURNED = 0x0112, 6


def saved(name, folder="model", **changes):
    """A model of that class whose answers depend on the image, and the model itself."""
    settings, processor, processing = (EMBEDDERS | DETECTORS)[name]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(id2label=LABELS, **settings | changes)).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 1 and weight.numel():
                is_position = "query_position" in key or "detection_tokens" in key
                weight.normal_(0, 2 if is_position else 1.5 * weight[0].numel() ** -0.5)
        for key, statistic in model.named_buffers():
            if key.endswith("running_var"):
                statistic.uniform_(0.8, 2)
            elif key.endswith("running_mean"):
                statistic.normal_(0, 0.1)
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**processing).save_pretrained(folder)
    if name in ("CLIPModel", "CLIPTextModelWithProjection"):
        letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
        vocabulary = {token: n for n, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
        transformers.CLIPTokenizer(vocabulary, [], model_max_length=24).save_pretrained(folder)
    return Path(folder).absolute(), model


def photos(sizes=SIZES):
    """Their files. The third has the first's size as stored, and an EXIF tag that turns it."""
    Path("photos").mkdir(exist_ok=True)
    files = [f"photos/{seed:02}.jpg" for seed in range(len(sizes))]
    for seed, (file, size) in enumerate(zip(files, sizes, strict=True)):
        exif = Image.Exif()
        exif[ORIENTATION] = TURNED if seed == 2 else 1
        photo(seed, size).save(file, exif=exif)
    return files


def upright(file):
    return ImageOps.exif_transpose(Image.open(file))


def processor_of(folder):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil")


def post_processed(model, processor, file, threshold):
    """The objects that transformers finds in the image, best first."""
    image = upright(file)
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])
    triples = sorted(zip(*(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True), reverse=True)
    return [{"label": model.config.id2label[label], "score": score, "box": box} for score, label, box in triples]


def assert_same_objects(ours, theirs, pixels=0.02):
    """Each image has the same objects, best first. Those whose scores tie may be in either order."""
    assert any(theirs), "the model must find something"
    for got, wanted in zip(ours, theirs, strict=True):
        assert len(got) == len(wanted)
        assert all(abs(one["score"] - other["score"]) < 2e-4 for one, other in zip(got, wanted, strict=True))
        for each in wanted:
            alike = [one for one in got if one["label"] == each["label"] and abs(one["score"] - each["score"]) < 2e-4]
            assert any(torch.tensor(one["box"]).sub(torch.tensor(each["box"])).abs().max() < pixels for one in alike)


def opened(folder, *overrides, engine="torch"):
    return Predictor.open(["model=files", f"model.path={folder}", f"engine={engine}", "device=cpu", *overrides])
