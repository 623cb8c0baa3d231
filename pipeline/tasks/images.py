"""Image files into pixel tensors."""

import functools
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from pipeline.cache.store import cached_fact, key_of
from pipeline.data.dataset import IMAGE_COLUMNS, Dataset
from pipeline.data.rows import CarriedFile, Rows
from pipeline.errors import RequestError, UnsupportedError, brief
from pipeline.models.image_processor import processor_settings
from pipeline.models.model import Arrays, Model, TensorSpec
from pipeline.models.processing import AS_BYTES, PixelScaling
from pipeline.tasks.base import RowError
from pipeline.tasks.batches import Encoded, Positions
from pipeline.tasks.file_column import FileColumn
from pipeline.tasks.pixel_types import NoRangeError, is_plain, to_rgb
from pipeline.tasks.pixels import Preprocessor, ResizeAndCrop, channels_of, preprocessor_for

if TYPE_CHECKING:
    from PIL.Image import Image

# One image against the token budget of a batch.
IMAGE_COST = 512
# Resizing by the shorter side would blow a thinner strip up to gigabytes.
THINNEST = 200
# Pillow can hand other formats, such as EPS, to outside programs.
READ_AS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
#: How many images are decoded to learn whether any is read otherwise than in the first release.
MOST_DECODED = 32


@dataclass(frozen=True)
class ImageEncoder:
    preprocess: Preprocessor
    input: TensorSpec
    column: str
    max_pixels: int
    #: Reads `column`. It is no part of the task's identity, which the first release fixed.
    files: FileColumn = field(repr=False)

    @classmethod
    def of(cls, model: Model, data: Dataset | None) -> "ImageEncoder":
        if len(model.inputs) != 1:
            raise UnsupportedError(
                f"An image task needs a model with one input, and {model.name} takes "
                f"{', '.join(spec.name for spec in model.inputs)}. Use task=tensors."
            )
        if not (assets := model.assets) or not processor_settings(assets):
            raise UnsupportedError(
                f"An image task needs a preprocessor_config.json, and {model.name} has none. "
                "Put the file beside it or name its folder with model.assets, or use task=tensors."
            )
        column = image_column(data) if data else "image"
        preprocess = model.finding("pixels", lambda: preprocessor_for(assets, channels_of(model)))
        files = FileColumn(column, takes_paths=model.takes_paths)
        files = files.with_copies(data) if data else files
        return cls(preprocess, model.inputs[0], column, data.config.max_pixels if data else 0, files)

    def reads_anew(self, data: Dataset, digest: str | None) -> bool:
        """Whether any image may get other pixels than the first release gave it: a clear one, or a deep one."""

        def scan() -> bool:
            decoded = 0
            for source in (source for rows in data.windows() for source in self.files.sources(rows)):
                try:
                    with opened_image(source, self.max_pixels) as image:
                        if not is_plain(image) and ((decoded := decoded + 1) > MOST_DECODED or _reads_anew(image)):
                            return True
                except RowError as error:
                    if isinstance(error.__cause__, NoRangeError):
                        return True
            return False

        return cached_fact(key_of("reads anew", data.identity(), digest), scan)

    def for_reference(self, rows: Rows) -> Iterator["Image"]:
        """Each row's image as transformers opens it, or as we do where we mean to differ."""
        from transformers.image_utils import load_image as their_image

        for source in self.files.sources(rows):
            with opened_image(source, self.max_pixels) as image:
                yield their_image(image) if is_plain(image) else to_rgb(image)

    @property
    def scaling(self) -> PixelScaling | None:
        """None if transformers' own processor runs, which gives only floats."""
        return self.preprocess.scaling(self.input.name) if isinstance(self.preprocess, ResizeAndCrop) else None

    def stacked(self, each: Sequence[NDArray[Any]], in_bytes: bool) -> Arrays:
        if in_bytes:
            return {self.input.name + AS_BYTES: np.stack(each)}
        return {self.input.name: np.stack(each).astype(self.input.dtype or "float32", copy=False)}

    def pixels(self, image: "Image", in_bytes: bool = False) -> NDArray[Any]:
        try:
            return cast(ResizeAndCrop, self.preprocess).levels(image) if in_bytes else self.preprocess(image)
        except ValueError as error:
            # A limit on the longer side can leave nothing of the shorter.
            raise RowError(
                f"the image processor fails on {image.width}x{image.height} pixels: {brief(error)}"
            ) from error

    def encode(self, rows: Rows) -> Encoded:
        uris, sources = self.files.uris(rows), self.files.contents(rows)

        def feeds(positions: Positions, in_bytes: bool = False) -> Arrays:
            images = (load_image(sources[at], self.max_pixels, uris[at]) for at in positions)
            return self.stacked([self.pixels(image, in_bytes) for image in images], in_bytes)

        # Images of a size that varies cannot be stacked.
        varies = any(isinstance(axis, str) for axis in (self.input.shape or ())[1:]) and not self.preprocess.is_uniform
        groups, in_bytes = range(len(rows)) if varies else None, functools.partial(feeds, in_bytes=True)
        return Encoded(np.full(len(rows), IMAGE_COST), feeds, groups, feeds_in_bytes=in_bytes)


def image_column(data: Dataset) -> str:
    columns = data.chosen_columns or [data.main_column(IMAGE_COLUMNS, "image paths")]
    if len(columns) != 1:
        raise RequestError("An image task takes one column of image paths. Set data.column to one name.")
    return columns[0]


def load_image(source: Path | bytes | CarriedFile, max_pixels: int, uri: str | None = None) -> "Image":
    """The image, upright and in RGB."""
    with opened_image(source, max_pixels, uri) as image:
        return to_rgb(image)


@contextmanager
def opened_image(source: Path | bytes | CarriedFile, max_pixels: int, uri: str | None = None) -> Iterator["Image"]:
    """The image with only its header read. What goes wrong with it, then or later, is raised as a `RowError`."""
    from PIL import Image, UnidentifiedImageError

    # Our own limit is checked below, from the header alone.
    Image.MAX_IMAGE_PIXELS = None
    file = source.path if isinstance(source, CarriedFile) else source if isinstance(source, Path) else "the image"
    name = uri or file
    held = source.content if isinstance(source, CarriedFile) else source
    try:
        if held is None or (isinstance(held, Path) and not held.is_file()):
            raise RowError(f"there is no image file {name}")
        if isinstance(held, OSError):
            raise held
        with Image.open(held if isinstance(held, Path) else io.BytesIO(held), formats=_formats()) as image:
            width, height = image.size
            if width * height > max_pixels:
                raise RowError(f"{name} has {width}x{height} pixels, and data.max_pixels is {max_pixels:,}")
            if max(width, height) > THINNEST * min(width, height):
                raise RowError(f"{name} is {width}x{height}; one side may be at most {THINNEST} times the other")
            yield image
    except NoRangeError as error:
        raise RowError(f"{name} has {error} pixels, with no set black and white; save it with 8 or 16 bits") from error
    except UnidentifiedImageError as error:
        raise RowError(f"{name} is not an image in one of the formats {', '.join(_formats())}") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise RowError(f"{name} cannot be decoded: {brief(error)}") from error


@functools.cache
def _formats() -> tuple[str, ...]:
    """Those of `READ_AS` that this Pillow has. It fails on the name of one that it lacks, such as AVIF before 11.2."""
    from PIL import Image

    Image.init()
    return tuple(name for name in READ_AS if name in Image.OPEN)


def _reads_anew(opened: "Image") -> bool:
    """Whether `to_rgb` differs from the first release, which dropped transparency and scaled only 16 bits."""
    from PIL import Image, ImageOps

    now, then = to_rgb(opened), ImageOps.exif_transpose(opened)
    if then.mode.startswith("I;16"):
        then = Image.fromarray((np.asarray(then) >> 8).astype(np.uint8))
    return then.mode == "La" or now.tobytes() != then.convert("RGB").tobytes()
