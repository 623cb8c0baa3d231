"""The classifiers of BART, T5 and their kin, which read the decoder's state at a row's last end token."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipeline.files import read_json_if_present
from pipeline.models.language import architecture_in
from pipeline.models.model import Format, Model
from pipeline.models.reader import with_torch_signature

if TYPE_CHECKING:
    from pipeline.models.torch_module import Tensors, TorchModule

#: In `Model.corrections`: it takes only the text's tokens, and makes the decoder's inputs from them.
READS_END_TOKEN = "reads the end token"
MODEL_TYPES = ("bart", "mbart", "mvp", "plbart", "bigbird_pegasus", "t5", "mt5", "umt5")


def is_end_token_classifier(model: Model) -> bool:
    return (
        model.format is Format.TRANSFORMERS
        and not model.headless
        and architecture_in(model.path).endswith("ForSequenceClassification")
        and read_json_if_present(model.path / "config.json").get("model_type") in MODEL_TYPES
    )


def for_text(model: Model) -> Model:
    """Such a classifier as a text task loads it. For `task=tensors` it keeps its input decoder_input_ids."""
    if READS_END_TOKEN in model.corrections or not is_end_token_classifier(model):
        return model
    return with_torch_signature(replace(model, corrections=(*model.corrections, READS_END_TOKEN)))


def reading_end_token(loaded: "TorchModule") -> "TorchModule":
    module: Any = loaded.module
    module.pipeline_corrections.append(READS_END_TOKEN)
    return replace(loaded, inputs=tuple(s for s in loaded.inputs if s.name != "decoder_input_ids"), call=_logits)


def _logits(module: Any, tensors: "Tensors") -> "Tensors":
    """As the class's own `forward`, which cannot be exported and refuses rows with unequal counts of end tokens."""
    import torch

    ids, mask = tensors["input_ids"], tensors["attention_mask"]
    shifted = {"decoder_input_ids": module._shift_right(ids)} if hasattr(module, "_shift_right") else {}
    states = module.base_model(ids, attention_mask=mask, use_cache=False, **shifted)[0]
    is_end = (ids == module.config.eos_token_id) & (mask > 0)
    last = (is_end * torch.arange(ids.shape[1], device=ids.device)).amax(dim=1)
    at_end = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
    return {"logits": module.classification_head(at_end)}
