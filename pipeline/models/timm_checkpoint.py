"""A timm checkpoint as a `TorchModule`, and timm's transform as an image processor."""

import pickle
from pathlib import Path
from typing import Any

import torch

from pipeline.errors import UnsupportedError
from pipeline.models.model import BATCH, Model, Part, TensorSpec
from pipeline.models.timm_config import class_count, import_timm, timm_settings
from pipeline.models.torch_module import Tensors, TorchModule
from pipeline.models.trust import untrusted


class TimmProcessor:
    """timm's transform for evaluation, called as transformers' processors are."""

    def __init__(self, folder: Path) -> None:
        data = import_timm().data
        self.settings = data.resolve_data_config(pretrained_cfg=timm_settings(folder))
        self._transform = data.create_transform(**self.settings)

    def __call__(self, image: Any, return_tensors: str | None = None) -> dict[str, Any]:
        pixels = self._transform(image)[None]
        return {"pixel_values": pixels if return_tensors else pixels.numpy()}


def load_timm(model: Model, dtype: torch.dtype) -> TorchModule:
    timm, settings = import_timm(), timm_settings(model.path)
    if not timm.is_model(settings["architecture"]):
        raise UnsupportedError(
            f"timm {timm.__version__} does not know the architecture in {model.path}/config.json "
            f"({settings['architecture']!r}). Upgrade it, or use model=python or an ONNX export."
        )
    if (model.path / "model.safetensors.index.json").is_file():
        raise UnsupportedError(f"timm cannot load the split weights in {model.path}. Save them as model.safetensors.")
    try:
        module = timm.create_model(f"local-dir:{model.path}", pretrained=True).to(dtype).eval()
    except pickle.UnpicklingError as error:
        raise untrusted(model.path, "keeps its weights in a full pickle") from error
    pixels = TensorSpec("pixel_values", "float32", (BATCH, *TimmProcessor(model.path).settings["input_size"]))
    return TorchModule(module, (pixels,), pooled if model.part is Part.IMAGE or not class_count(settings) else _logits)


def pooled(module: Any, tensors: Tensors) -> Tensors:
    """What a timm model's classifier reads."""
    return {"image_embeds": module.forward_head(module.forward_features(tensors["pixel_values"]), pre_logits=True)}


def _logits(module: Any, tensors: Tensors) -> Tensors:
    return {"logits": module(tensors["pixel_values"])}
