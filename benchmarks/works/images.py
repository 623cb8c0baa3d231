"""Image embeddings, a timm classifier and detection, each against the library that its model card uses."""

import json
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from works import Answering, Work

#: transformers' default, and ours.
THRESHOLD = 0.5


def works(data: Path, scratch: Path) -> list[Work]:
    photos = sorted((data / "imagenet").absolute().glob("*.JPEG"))

    def listed(name: str, count: int) -> Path:
        rows = (json.dumps({"image": str(photos[n % len(photos)])}) + "\n" for n in range(count))
        (file := scratch / f"{name}.jsonl").write_text("".join(rows))
        return file

    embed = Work(
        "Image embeddings",
        "facebook/dinov2-small",
        listed("embed_image", 64),
        embedding_peer,
        "transformers",
        (1, 4, 16),
        itemgetter("embedding"),
        mean_cosine,
    )
    classify = Work(
        "timm classifier",
        "timm/resnet18.a1_in1k",
        listed("timm", 200),
        timm_peer,
        "timm",
        (1, 8, 32),
        itemgetter("prediction"),
    )
    # More than the others in time, since int8 calibrates on half of the rows and is checked on the rest.
    detect = Work(
        "Detection",
        "facebook/detr-resnet-50",
        listed("detect_objects", 16),
        detection_peer,
        "transformers",
        (1, 2),
        object_labels,
    )
    return [embed, *[classify] * bool(find_spec("timm")), detect]


def embedding_peer(repo: str) -> Answering:
    import torch
    from transformers import AutoModel

    model, processor = AutoModel.from_pretrained(repo).eval(), _processor(repo)

    @torch.inference_mode()
    def answer(rows: list[dict[str, Any]], size: int) -> list[Any]:
        outputs = (model(**processor(images, return_tensors="pt")) for images in _batches(rows, size))
        return [vector for each in outputs for vector in each.pooler_output.tolist()]

    return answer


def timm_peer(repo: str) -> Answering:
    import timm
    import torch

    model = timm.create_model(f"hf-hub:{repo}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    names = timm.data.ImageNetInfo().label_descriptions()

    @torch.inference_mode()
    def answer(rows: list[dict[str, Any]], size: int) -> list[Any]:
        logits = (model(torch.stack(list(map(transform, images)))) for images in _batches(rows, size))
        return [names[index] for each in logits for index in each.argmax(1).tolist()]

    return answer


def detection_peer(repo: str) -> Answering:
    """Without timm, transformers is given its own ResNet with the same weights."""
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForObjectDetection

    from pipeline.models.backbone import without_timm

    backbone = {} if find_spec("timm") else without_timm(Path(hf_hub_download(repo, "config.json")).parent)
    model, processor = AutoModelForObjectDetection.from_pretrained(repo, **backbone).eval(), _processor(repo)

    @torch.inference_mode()
    def answer(rows: list[dict[str, Any]], size: int) -> list[Any]:
        found = []
        for images in _batches(rows, size):
            outputs = model(**processor(images, return_tensors="pt"))
            found += processor.post_process_object_detection(outputs, THRESHOLD, [each.size[::-1] for each in images])
        return [sorted(model.config.id2label[index] for index in each["labels"].tolist()) for each in found]

    return answer


def object_labels(row: dict[str, Any]) -> list[str]:
    return sorted(each["label"] for each in row["objects"])


def mean_cosine(ours: Sequence[Any], theirs: Sequence[Any]) -> str:
    left, right = (np.array(side) / np.linalg.norm(side, axis=1, keepdims=True) for side in (ours, theirs))
    return f"cosine {(left * right).sum(axis=1).mean():.4f}"


def _processor(repo: str) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(repo)


def _batches(rows: list[dict[str, Any]], size: int) -> Iterator[list[Any]]:
    from transformers.image_utils import load_image

    for start in range(0, len(rows), size):
        yield [load_image(row["image"]) for row in rows[start : start + size]]
