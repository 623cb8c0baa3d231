"""The image processor that a model's files name, or its refusal."""

import re
from pathlib import Path
from typing import Any

from pipeline.errors import UnsupportedError, brief
from pipeline.files import read_json_if_present
from pipeline.models.timm_config import timm_settings

#: The endings that a processor's name has had, over transformers' releases and back ends.
NAME_ENDING = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
OWN_PIXELS = "or remove its file and use task=tensors on pixels that you prepare"


def processor_settings(folder: Path) -> dict[str, Any]:
    """The image processor's settings, from the file that transformers prefers. Empty if there are none."""
    if of_timm := timm_settings(folder):
        return of_timm
    nested = read_json_if_present(folder / "processor_config.json").get("image_processor")
    return dict(nested or read_json_if_present(folder / "preprocessor_config.json"))


def stated_channels(folder: Path) -> Any:
    if of_timm := timm_settings(folder):
        return of_timm.get("input_size", [3])[0]
    config = read_json_if_present(folder / "config.json")
    return (config.get("vision_config") or config).get("num_channels", 3)


def checked_processor(folder: Path, channels: int) -> Any:
    """The folder's processor, once it has made `pixel_values` with that many channels."""
    from PIL import Image

    processor = _named_processor(folder)
    try:
        shape = processor(Image.new("L" if channels == 1 else "RGB", (96, 64)))["pixel_values"][0].shape
        if shape[:-2] != (channels,):
            raise ValueError(f"their shape is {list(shape)}")
    except (KeyError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"The {type(processor).__name__} in {folder} makes no pixel_values for a model with "
            f"num_channels={channels} ({brief(error)}). Check its image_mean, image_std and do_convert_rgb, "
            f"{OWN_PIXELS}."
        ) from error
    return processor


def _named_processor(folder: Path) -> Any:
    from pipeline.models.transformers_folder import image_processor

    settings = processor_settings(folder)
    names = [(key, settings[key]) for key in ("image_processor_type", "feature_extractor_type") if settings.get(key)]
    names += [("auto_map", name) for auto, name in settings.get("auto_map", {}).items() if NAME_ENDING.search(auto)]
    named = " ({}: {})".format(*names[0]) if names else ""
    refusal = UnsupportedError(
        f"The image processor in {folder}{named} is not one that transformers has for Pillow, or its settings are "
        f"wrong. Name one of transformers' own as image_processor_type, {OWN_PIXELS}."
    )
    try:
        processor = image_processor(folder)
    except (ImportError, ValueError) as error:
        raise refusal from error
    # For one that it lacks, transformers may take the model type's usual processor without a word.
    if names and NAME_ENDING.sub("", str(names[0][1])) != NAME_ENDING.sub("", type(processor).__name__):
        raise refusal
    return processor
