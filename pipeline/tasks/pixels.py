"""A model's image preprocessing, without importing transformers where plain Pillow gives the same pixels."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.cache.digest import file_digest
from pipeline.cache.store import cached_fact, key_of
from pipeline.errors import UnsupportedError
from pipeline.models.image_processor import checked_processor, stated_channels
from pipeline.models.model import Model
from pipeline.models.processing import PixelScaling

if TYPE_CHECKING:
    from PIL.Image import Image

RECIPE_VERSION = 3
PROBE_SIZES = ((501, 334), (333, 640), (97, 120), (1301, 250), (64, 64), (7, 9))
RESIZE_AS_DETR = ("DetrImage", "ConditionalDetrImage", "DeformableDetrImage")
YOLOS_PATCH = 16
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "config.json")


@dataclass(frozen=True)
class ResizeAndCrop:
    """Resize, crop the centre, scale and shift: what nearly every classifier asks for."""

    #: Of the shorter side, or as [width, height].
    size: int | list[int]
    crop: list[int] | None
    resample: int
    scale: list[float]
    shift: list[float]

    @property
    def is_uniform(self) -> bool:
        return bool(self.crop) or isinstance(self.size, list)

    def __call__(self, image: "Image") -> NDArray[Any]:
        return self.scaling("").scaled(self.levels(image))

    def scaling(self, input_name: str) -> PixelScaling:
        return PixelScaling(input_name, tuple(self.scale), tuple(self.shift))

    def levels(self, image: "Image") -> NDArray[np.uint8]:
        """The pixels before they are scaled, channels first."""
        width, height = self._resized(*image.size)
        image = (image.convert("L") if len(self.scale) == 1 else image).resize((width, height), self.resample)
        if self.crop:
            left, top = self._margin(width - self.crop[0]), self._margin(height - self.crop[1])
            image = image.crop((left, top, left + self.crop[0], top + self.crop[1]))
        return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))

    def _resized(self, width: int, height: int) -> Sequence[int]:
        if not isinstance(self.size, int):
            return self.size
        short = min(width, height)
        return [self.size if side == short else int(self.size * side / short) for side in (width, height)]

    def _margin(self, excess: int) -> int:
        return excess // 2


class TimmCrop(ResizeAndCrop):
    """timm's transform, whose crop starts at the nearest pixel."""

    def _margin(self, excess: int) -> int:
        return round(excess / 2)


@dataclass(frozen=True)
class ResizeWithin(ResizeAndCrop):
    """DETR's resize: the shorter side becomes `size`, or less if the longer would then pass `longest`."""

    longest: int

    def _resized(self, width: int, height: int) -> Sequence[int]:
        assert isinstance(self.size, int)
        short, long = sorted((width, height))
        exact = self.longest * short / long if long / short * self.size > self.longest else self.size
        if round(exact) == short:
            return width, height
        sides = round(exact), int(exact * long / short)
        return sides if width < height else sides[::-1]


class ResizeToPatches(ResizeWithin):
    """YOLOS's resize, which cuts each side to whole patches."""

    def _resized(self, width: int, height: int) -> Sequence[int]:
        assert isinstance(self.size, int)
        short, long = sorted((width, height))
        exact = self.longest * short / long if long / short * self.size > self.longest else self.size
        sides = (round(exact), int(exact * long / short))
        # Only a wide image that already has the right height is left as it is.
        sides = sides if width < height else (width, height) if round(exact) == height else sides[::-1]
        return [side - side % YOLOS_PATCH for side in sides]


@dataclass(frozen=True)
class ByTransformers:
    folder: Path
    is_uniform: bool = False
    channels: int = 3
    #: Of the folder's settings, so that a process that outlives a change to them loads them again.
    key: str = field(default="", repr=False)

    def __call__(self, image: "Image") -> NDArray[Any]:
        made = _processor(self.folder, self.channels, self.key)(image.convert("L") if self.channels == 1 else image)
        return np.asarray(made["pixel_values"][0])


Preprocessor = ResizeAndCrop | ByTransformers
RECIPES: dict[str, Any] = {kind.__name__: kind for kind in (ResizeAndCrop, TimmCrop, ResizeWithin, ResizeToPatches)}


def preprocessor_for(folder: Path, channels: int = 3) -> Preprocessor:
    """What takes an RGB image to the model's pixels."""
    files = {name: file_digest(folder / name) for name in PROCESSOR_FILES if (folder / name).is_file()}
    key = key_of("pixels", RECIPE_VERSION, files, channels, version("transformers"), version("pillow"))
    facts = cached_fact(key, lambda: _study(ByTransformers(folder, False, channels, key)))
    if facts["recipe"]:
        recipe: ResizeAndCrop = RECIPES[facts.get("kind", "ResizeAndCrop")](**facts["recipe"])
        return recipe
    return ByTransformers(folder, facts["is_uniform"], channels, key)


def channels_of(model: Model) -> int:
    """1 for a model that takes grey images, and 3 for RGB."""
    stated = stated_channels(model.assets) if model.assets else 3
    shape = model.inputs[0].shape or ()
    channels = shape[1] if len(shape) == 4 and shape[1] in (1, 3) and stated == 3 else stated
    if channels not in (1, 3):
        raise UnsupportedError(
            f"{model.name} has num_channels={channels}, and images are read as grey or RGB. Use task=tensors."
        )
    return int(channels)


@functools.cache
def _processor(folder: Path, channels: int, key: str) -> Any:
    return checked_processor(folder, channels)


def _study(theirs: ByTransformers) -> dict[str, Any]:
    """The quick way to preprocess, kept only if it matches the model's real processor on images of several shapes."""
    from PIL import Image

    generator = np.random.default_rng(0)
    images, expected = [], []
    for width, height in PROBE_SIZES:
        image = Image.fromarray(generator.integers(0, 256, (height, width, 3), dtype=np.uint8))
        # A probe may be too thin for a small model.
        with suppress(ValueError):
            expected.append(theirs(image))
            images.append(image)
    try:
        recipe = _guess(_processor(theirs.folder, theirs.channels, theirs.key), theirs.channels)
        pairs = zip(map(recipe, images), expected, strict=True)
        matches = len(images) == len(PROBE_SIZES) and all(
            ours.shape == real.shape and np.allclose(ours, real, atol=1e-5) for ours, real in pairs
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        matches = False
    found = {"recipe": asdict(recipe), "kind": type(recipe).__name__} if matches else {"recipe": None}
    return {**found, "is_uniform": len({e.shape for e in expected}) == 1}


def _guess(processor: Any, channels: int) -> ResizeAndCrop:
    if type(processor).__name__ == "TimmProcessor":
        return _guess_for_timm(**processor.settings)
    longest = processor.size.get("longest_edge")
    within = ResizeToPatches if type(processor).__name__.startswith("YolosImage") else ResizeWithin
    if longest and not type(processor).__name__.startswith((*RESIZE_AS_DETR, "YolosImage")):
        raise ValueError("A limit on the longer side may act only on images that are thinner than any probe.")
    size, crop = processor.size.get("shortest_edge") or [processor.size["width"], processor.size["height"]], None
    if isinstance(size, int) and getattr(processor, "crop_pct", None):
        size, crop = (int(size / processor.crop_pct), [size, size]) if size < 384 else ([size, size], None)
    elif getattr(processor, "do_center_crop", False):
        crop = [processor.crop_size["width"], processor.crop_size["height"]]
    factor = processor.rescale_factor if processor.do_rescale else 1
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    scale, shift = factor / np.broadcast_to(deviation, channels), -np.broadcast_to(mean, channels) / deviation
    settings = (size, crop, int(processor.resample), scale.tolist(), shift.tolist())
    return within(*settings, longest) if longest else ResizeAndCrop(*settings)


def _guess_for_timm(
    input_size: Sequence[int], interpolation: str, mean: Any, std: Any, crop_pct: float, crop_mode: str
) -> TimmCrop:
    from PIL.Image import Resampling

    channels, height, width = input_size
    size = [int(side / crop_pct) for side in (width, height)]
    mean, std = np.broadcast_to(mean, channels), np.broadcast_to(std, channels)
    resample, scale, shift = int(Resampling[interpolation.upper()]), (1 / 255 / std).tolist(), (-mean / std).tolist()
    return TimmCrop(size if crop_mode == "squash" else min(size), [width, height], resample, scale, shift)
