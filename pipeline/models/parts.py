"""A transformers module cut down to the part that a task reads, so that nothing else is run, exported or quantised."""

from dataclasses import replace
from typing import Any

import torch

from pipeline.errors import UnsupportedError
from pipeline.models.model import Part
from pipeline.models.torch_module import Tensors, TorchModule

#: Their classifiers read the class token, so their checkpoints may have no pooler.
CLASS_TOKEN_MODELS = ("vit", "deit", "vit_msn")
TOWERS = {Part.IMAGE: ("vision_model", "visual_projection"), Part.TEXT: ("text_model", "text_projection")}


def only_part(whole: TorchModule, part: Part) -> TorchModule:
    module: Any = whole.module
    inputs = tuple(spec for spec in whole.inputs if (spec.name == "pixel_values") != (part is Part.TEXT))
    if part is Part.BOXES:
        _thaw_batch_norms(module)
    elif hasattr(module, "get_image_features") and hasattr(module, "get_text_features"):
        for name in TOWERS[Part.IMAGE if part is Part.TEXT else Part.TEXT]:
            setattr(module, name, None)
    return replace(whole, inputs=inputs, call={Part.IMAGE: _image, Part.TEXT: _text, Part.BOXES: _boxes}[part])


def _image(module: Any, tensors: Tensors) -> Tensors:
    outputs = getattr(module, "get_image_features", module)(**tensors, return_dict=True)
    vectors = outputs.get("image_embeds", outputs.get("pooler_output"))
    if vectors is None and module.config.model_type in CLASS_TOKEN_MODELS:
        vectors = outputs["last_hidden_state"][:, 0]
    if vectors is None:
        raise UnsupportedError(
            f"{type(module).__name__} has no pooled output, so it gives no one vector for an image. "
            "Use task=tensors to read its hidden states."
        )
    # A convolutional net's has a height and a width of 1.
    return {"image_embeds": vectors.flatten(1)}


def _text(module: Any, tensors: Tensors) -> Tensors:
    outputs = getattr(module, "get_text_features", module)(**tensors, return_dict=True)
    return {"sentence_embedding": outputs.get("text_embeds", outputs.get("pooler_output"))}


def _boxes(module: Any, tensors: Tensors) -> Tensors:
    outputs = module(**tensors, return_dict=True)
    return {"logits": outputs.logits, "pred_boxes": outputs.pred_boxes}


def _thaw_batch_norms(module: torch.nn.Module) -> None:
    """Put torch's batch norm for each frozen one. It is the same sum in one pass, and folds into its convolution."""
    for name, child in module.named_children():
        if type(child).__name__.endswith("FrozenBatchNorm2d") and type(child).__module__.startswith("transformers."):
            state = child.state_dict()
            norm = torch.nn.BatchNorm2d(len(state["weight"]), dtype=state["weight"].dtype)
            norm.load_state_dict({**norm.state_dict(), **state})
            setattr(module, name, norm.eval())
        else:
            _thaw_batch_norms(child)
