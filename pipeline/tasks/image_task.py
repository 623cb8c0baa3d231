"""What embedding images and detecting objects share: a column of image files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.data.dataset import Dataset
from pipeline.data.listing import Wants
from pipeline.data.rows import Rows
from pipeline.models.image_processor import checked_processor
from pipeline.models.model import Model
from pipeline.models.processing import PixelScaling
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.images import ImageEncoder
from pipeline.tasks.pixels import channels_of


class ImageTask(Task):
    @classmethod
    def wants(cls) -> Wants:
        return "images"

    def list_columns(self, model: Model) -> list[str]:
        return ["image"]

    def prepare(self, model: Model, data: Dataset | None) -> None:
        self.encoder = ImageEncoder.of(model, data)
        # A manifest's digest says nothing of the images it lists.
        self.images = self.encoder.files.digest(data) if data and data.files and not data.media else None

    def pixel_scaling(self) -> PixelScaling | None:
        return self.encoder.scaling

    def files_of(self, rows: Rows) -> list[Path]:
        return self.encoder.files.files_of(rows)

    def row_content(self, rows: Rows) -> RowContent:
        return [self.encoder.files.sources(rows)]

    def encode(self, rows: Rows) -> Encoded:
        return self.encoder.encode(rows)

    def _reference_inputs(self, model: Model, rows: Rows) -> Iterator[tuple[Any, Any, tuple[int, int]]]:
        """For each row: the library's processor, the tensors that it makes, and the image's width and height."""
        assert model.assets is not None
        processor = checked_processor(model.assets, channels := channels_of(model))
        for image in self.encoder.for_reference(rows):
            yield processor, processor(image.convert("L" if channels == 1 else "RGB"), return_tensors="pt"), image.size
