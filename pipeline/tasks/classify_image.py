"""The model's own label for each image."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.data.dataset import Dataset
from pipeline.data.listing import Wants
from pipeline.data.rows import Rows
from pipeline.errors import UnsupportedError
from pipeline.models.image_processor import checked_processor
from pipeline.models.language import architecture_of, config_of
from pipeline.models.model import Format, Model
from pipeline.models.processing import PixelScaling
from pipeline.models.timm_config import class_count, class_names, is_timm, require_timm, timm_settings
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.classifier import Classify
from pipeline.tasks.images import ImageEncoder, image_column
from pipeline.tasks.pixels import channels_of


class ClassifyImage(Classify):
    name = "classify_image"

    @classmethod
    def wants(cls) -> Wants:
        return "images"

    @classmethod
    def matches(cls, model: Model) -> bool:
        takes_pixels = [spec.name for spec in model.inputs] == ["pixel_values"]
        return takes_pixels and cls.suits(config_of(model))

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        return bool(class_count(config)) if is_timm(config) else "ForImageClassification" in architecture_of(config)

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        super().check_data(config, data)
        image_column(data)

    def _read_classes(self, config: Mapping[str, Any], data: Dataset | None) -> None:
        super()._read_classes(_with_timms_names(config) if is_timm(config) else config, data)

    def list_columns(self, model: Model) -> list[str]:
        return ["image"]

    def prepare(self, model: Model, data: Dataset | None) -> None:
        if is_timm(config := config_of(model)):
            config = model.finding("timm's names", partial(_with_timms_names, config))
        self._read_classes(config, data)
        self.encoder = ImageEncoder.of(model, data)
        # A manifest's digest says nothing of the images it lists.
        self.images = self.encoder.files.digest(data) if data and data.files and not data.media else None
        # Set only where it holds, so that all other rows that the first release saved still resume.
        if data and data.files and self.encoder.reads_anew(data, self.images):
            self.corrected = ["pixels"]

    def pixel_scaling(self) -> PixelScaling | None:
        return self.encoder.scaling

    def files_of(self, rows: Rows) -> list[Path]:
        return self.encoder.files.files_of(rows)

    def row_content(self, rows: Rows) -> RowContent:
        return [self.encoder.files.sources(rows)]

    def encode(self, rows: Rows) -> Encoded:
        return self.encoder.encode(rows)

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        """What transformers' image-classification pipeline gives, or timm's model on its own transform."""
        if model.format is not Format.TRANSFORMERS or not model.assets:
            return None
        from transformers import ImageClassificationPipeline

        from pipeline.models.transformers_folder import load_transformers

        module: Any = load_transformers(model).module
        channels = channels_of(model)
        processor, mode = checked_processor(model.assets, channels), "L" if channels == 1 else "RGB"
        # Its own first step would make a grey image RGB.
        inputs = (processor(image.convert(mode), return_tensors="pt") for image in self.encoder.for_reference(rows))
        if timm_settings(model.assets):
            logits = [getattr(module, "timm_model", module)(each["pixel_values"])[0].detach() for each in inputs]
            is_apart = len(self._labels) == 1 or self._problem == "multi_label_classification"
            scores = [(row.sigmoid() if is_apart else row.softmax(0)).sort(descending=True) for row in logits]
            return self.reference_columns(
                [[{"label": self._labels[n], "score": float(p)} for p, n in zip(*row, strict=True)] for row in scores]
            )
        theirs: Any = ImageClassificationPipeline(model=module, image_processor=processor, device="cpu")
        ranked = [theirs.postprocess(theirs.forward(each), top_k=module.config.num_labels) for each in inputs]
        return self.reference_columns(ranked)


def _with_timms_names(config: Mapping[str, Any]) -> dict[str, Any]:
    if not class_count(config):
        raise UnsupportedError("This timm model has no classifier (num_classes is 0). Use task=embed_image.")
    require_timm()
    return {**config, "id2label": {str(index): name for index, name in enumerate(class_names(config))}}
