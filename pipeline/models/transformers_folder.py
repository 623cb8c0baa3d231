"""A transformers checkpoint as a `TorchModule`."""

import functools
import inspect
import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from pipeline.errors import RequestError, UnsupportedError, brief
from pipeline.files import read_json
from pipeline.models.backbone import without_timm
from pipeline.models.end_token import READS_END_TOKEN, reading_end_token
from pipeline.models.image_processor import processor_settings
from pipeline.models.language import architecture_of, runs_own_code
from pipeline.models.layout import has_own_code
from pipeline.models.model import BATCH, NO_PAD_ID, OWN_CLASS, SEQUENCE, Model, TensorSpec
from pipeline.models.parts import only_part
from pipeline.models.reader import position_limit
from pipeline.models.sniff import FETCH_AGAIN
from pipeline.models.timm_checkpoint import TimmProcessor, load_timm
from pipeline.models.timm_config import import_timm, is_timm, timm_settings
from pipeline.models.torch_module import Tensors, TorchModule
from pipeline.models.trust import untrusted


def load_transformers(model: Model, dtype: torch.dtype = torch.float32) -> TorchModule:
    _check_safetensors(model)
    config = read_json(model.path / "config.json")
    if is_timm(config):
        import_timm()
    if is_timm(config) and "model_type" not in config:
        loaded = load_timm(model, dtype)
        loaded.module.pipeline_corrections = []  # type: ignore[assignment]
    else:
        loaded = _load_pretrained(model, dtype)
        loaded = only_part(loaded, model.part) if model.part else loaded
    if model.part:
        loaded.module.pipeline_corrections.append(f"only {model.part}")  # type: ignore[union-attr,operator]
    return loaded


def _load_pretrained(model: Model, dtype: torch.dtype) -> TorchModule:
    transformers.logging.disable_progress_bar()
    try:
        trust = {"trust_remote_code": model.trust and runs_own_code(model.path), "weights_only": not model.trust}
        # Without `dtype`, a checkpoint saved in half precision would run in it under the label fp32.
        kind, settings = _model_class(model), trust if runs_own_code(model.path) else trust | without_timm(model.path)
        module, report = kind.from_pretrained(model.path, dtype=dtype, output_loading_info=True, **settings)
    except pickle.UnpicklingError as error:
        raise untrusted(model.path, "keeps its weights in a full pickle") from error
    # wav2vec 2.0 and its kin use this one only to mask frames in training, and are often saved without it.
    missing = sorted(name for name in report["missing_keys"] if not name.endswith("masked_spec_embed"))
    if missing and all(name.startswith("pooler.") for name in missing):
        # Many encoders are saved without the pooler. Drop its output rather than make it up.
        module.pooler, missing = None, []
    if missing:
        raise RequestError(
            f"{model.path} is missing weights that {type(module).__name__} needs, which would be random: "
            f"{', '.join(missing[:6])}. Use a whole checkpoint, or correct `architectures` in config.json."
        )
    loaded = transformers_module(module, model.assets)
    corrections = module.pipeline_corrections
    if model.trust and has_own_code(model.path) and not runs_own_code(model.path):
        corrections.append(OWN_CLASS)
    names = [spec.name for spec in loaded.inputs]
    takes_types = "token_type_ids" in inspect.signature(module.forward).parameters
    if model.offers_types and takes_types and "token_type_ids" not in names:
        loaded.inputs = (*loaded.inputs, TensorSpec("token_type_ids", "int64", (BATCH, SEQUENCE), 3))
        corrections.append("token_type_ids")
    return reading_end_token(loaded) if READS_END_TOKEN in model.corrections else loaded


def transformers_module(module: Any, assets: Path | None) -> TorchModule:
    accepted = inspect.signature(module.forward).parameters
    fixed = {"use_cache": False} if "use_cache" in accepted else {}
    module.pipeline_corrections = []
    is_classifier = type(module).__name__.endswith("ForSequenceClassification")
    if is_classifier and getattr(text := module.config.get_text_config(), "pad_token_id", 0) is None:
        # With no pad id a decoder reads the last token, but refuses a batch. No token is -1, so it still reads that.
        text.pad_token_id = -1
        module.pipeline_corrections.append(NO_PAD_ID)
    return TorchModule(module.eval(), _inputs(module, assets), functools.partial(_call, fixed))


def image_processor(folder: Path) -> Any:
    """The folder's image processor, on Pillow, which gives the same pixels whether or not torchvision is installed."""
    if timm_settings(folder):
        return TimmProcessor(folder)
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def _call(fixed: dict[str, Any], module: torch.nn.Module, tensors: Tensors) -> Tensors:
    outputs = module(**tensors, **fixed, return_dict=True)
    return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}


def _check_safetensors(model: Model) -> None:
    for file in (file for file in model.files if file.suffix == ".safetensors"):
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise RequestError(f"Weight file {file} is truncated or damaged: {brief(error)}. {FETCH_AGAIN}") from error


def _model_class(model: Model) -> Any:
    config = read_json(model.path / "config.json")
    architecture = architecture_of(config)
    if runs_own_code(model.path):
        if not model.trust:
            raise untrusted(model.path, "brings its own Python code (auto_map)")
        loaders = [auto for auto, name in config["auto_map"].items() if str(name).endswith(f".{architecture}")]
        return getattr(transformers, loaders[0] if loaders and not model.headless else "AutoModel")
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not know the model type in {model.path}/config.json "
            f"({config.get('model_type')!r}). Upgrade it, or use model=python or an ONNX export."
        )
    if model.headless and config.get("model_type") in ("t5", "mt5", "umt5"):
        return transformers.AutoModelForTextEncoding
    if model.headless or not architecture:
        return transformers.AutoModel
    if not hasattr(transformers, architecture):
        raise UnsupportedError(
            f"transformers has no class {architecture}. Correct `architectures` in {model.path}/config.json."
        )
    return getattr(transformers, architecture)


def _inputs(module: Any, assets: Path | None) -> tuple[TensorSpec, ...]:
    config, tokens = module.config, (BATCH, SEQUENCE)
    accepted = inspect.signature(module.forward).parameters
    specs = []
    if module.main_input_name == "input_ids":
        text = config.get_text_config()
        specs.append(TensorSpec("input_ids", "int64", tokens, text.vocab_size, position_limit(text.to_dict())))
        if "attention_mask" in accepted:
            specs.append(TensorSpec("attention_mask", "int64", tokens))
        if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
            specs.append(TensorSpec("token_type_ids", "int64", tokens, config.type_vocab_size))
    elif module.main_input_name != "pixel_values":
        specs.append(TensorSpec(module.main_input_name, "float32"))
    if "pixel_values" in accepted:
        specs.append(TensorSpec("pixel_values", "float32", (BATCH, *_image_shape(config, assets))))
    if "decoder_input_ids" in accepted:
        specs.append(TensorSpec("decoder_input_ids", "int64", tokens, config.get_text_config(decoder=True).vocab_size))
    return tuple(specs)


def _image_shape(config: Any, assets: Path | None) -> tuple[int | str, ...]:
    config = getattr(config, "vision_config", config)
    channels = getattr(config, "num_channels", 3)
    if assets and timm_settings(assets):
        return tuple(TimmProcessor(assets).settings["input_size"])
    if assets and processor_settings(assets):
        from PIL import Image

        processor, mode = image_processor(assets), "L" if channels == 1 else "RGB"
        wide, tall = (processor(Image.new(mode, size))["pixel_values"][0].shape for size in ((96, 64), (64, 96)))
        return tuple(wide) if wide == tall else (wide[0], "height", "width")
    size = getattr(config, "image_size", ("height", "width"))
    return (channels, *((size, size) if isinstance(size, int) else size))
