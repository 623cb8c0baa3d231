"""One vector for each image."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError, UnsupportedError
from pipeline.files import read_json_if_present
from pipeline.models.formula import apply, floats, normalise
from pipeline.models.image_processor import processor_settings
from pipeline.models.language import architecture_of, config_of
from pipeline.models.model import Arrays, Format, Model, Part
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.processing import Postprocess
from pipeline.models.reader import with_part
from pipeline.models.timm_config import class_count, is_timm, require_timm
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.image_requests import (
    IMAGE_TOWERS,
    OF_IMAGES,
    TEXT_TOWERS,
    bare_graph_warning,
    holds_images,
    why_bare_graph,
)
from pipeline.tasks.image_task import ImageTask
from pipeline.tasks.images import image_column
from pipeline.tasks.sentence_files import lacking

VECTOR_OUTPUTS = ("image_embeds", "pooler_output")
#: Settings that show that a model takes something else than one still image.
OF_OTHERS = {"vocab_size", "text_config", "num_frames", "num_mel_bins", "num_queries", "context_length"}


@dataclass(frozen=True)
class ImageVectors:
    """The postprocessing of `embed_image`."""

    normalize: bool

    @property
    def key(self) -> str:
        return repr(self)

    def __call__(self, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
        name = next((name for name in VECTOR_OUTPUTS if name in outputs), None)
        output = outputs[name] if name else next(iter(outputs.values()))
        if len(output.shape) < 2 or max(output.shape[2:], default=1) > 1 or not (name or len(outputs) == 1):
            raise UnsupportedError(
                f"The model gives {', '.join(outputs)}, and no {' or '.join(VECTOR_OUTPUTS)} with one vector for "
                "an image. Use task=tensors."
            )
        vectors = apply("as_rows", floats(output))
        return {"embedding": normalise(vectors) if self.normalize else vectors}


@dataclass
class EmbedImage(ImageTask):
    name = "embed_image"

    normalize: bool | None = None

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        if is_timm(config):
            return not class_count(config)
        is_bare = architecture_of(config).endswith("Model") and OF_IMAGES & config.keys()
        return architecture_of(config) in IMAGE_TOWERS or bool(is_bare and not OF_OTHERS & config.keys())

    @classmethod
    def matches(cls, model: Model) -> bool:
        inputs = [spec.name for spec in model.inputs]
        if "pixel_values" not in inputs or not (model.assets and processor_settings(model.assets)):
            return False
        if model.format is Format.ONNX:
            return len(inputs) == 1 and any(each.name in VECTOR_OUTPUTS for each in describe_onnx(model.path).outputs)
        return model.format is Format.TRANSFORMERS and cls.suits(config_of(model))

    @classmethod
    def applies(cls, model: Model, options: Mapping[str, Any], run: RunFacts | None) -> bool:
        """A model of both images and texts follows the data, and the options that only `embed` has."""
        if architecture_of(config_of(model)) not in TEXT_TOWERS or len(model.inputs) == 1:
            return True
        if options.keys() & {"prompt", "prompt_name", "max_length"}:
            return False
        return not run or not run.data or bool(why_bare_graph(run)) or holds_images(run.data)

    @classmethod
    def objection(cls, model: Model, options: Mapping[str, Any], run: RunFacts) -> str | None:
        why = None if "normalize" in options else why_bare_graph(run)
        return why and bare_graph_warning(why)

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        image_column(data)
        if data.label_column:
            raise RequestError("embed_image gives vectors, which have no score against labels. Remove data.label.")
        if is_timm(config):
            require_timm()

    def for_model(self, model: Model) -> tuple[Task, Model]:
        if model.format is not Format.TRANSFORMERS:
            return self, model
        config = config_of(model)
        if "pixel_values" not in (spec.name for spec in model.inputs):
            raise UnsupportedError(f"{model.name} takes no pixel_values, so it embeds no images. Use task=auto.")
        if len(read_json_if_present(model.path / "modules.json")) > 1:
            raise lacking(model.path / "modules.json", "modules after a model of images")
        if config.get("model_type") == "vit_mae":
            raise UnsupportedError(f"{model.name} is a vit_mae, which masks patches at random. Use task=tensors.")
        is_tower = architecture_of(config) in IMAGE_TOWERS
        if not is_tower and (len(model.inputs) > 1 or "text_config" in config):
            raise UnsupportedError(
                f"embed_image does not know the image side of {architecture_of(config)}, only that of "
                f"{', '.join(IMAGE_TOWERS)}. Use task=tensors."
            )
        # Any head is left out.
        return self, with_part(model, Part.IMAGE, headless=not (is_tower or self.suits(config)))

    def prepare(self, model: Model, data: Dataset | None) -> None:
        if data:
            self.check_data({}, data)
        super().prepare(model, data)
        self._postprocess = self.postprocess(model)

    def postprocess(self, model: Model) -> Postprocess:
        return ImageVectors(bool(self.normalize))

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return ImageVectors(bool(self.normalize))(feeds, outputs)

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        """The whole model's pooled output, or its projected features, on the pixels of its own processor."""
        if model.format is not Format.TRANSFORMERS:
            return None
        import torch

        from pipeline.models.transformers_folder import load_transformers

        module: Any = load_transformers(replace(model, part=None)).module
        with torch.no_grad():
            vectors = torch.cat([_pooled(module, inputs) for _, inputs, _ in self._reference_inputs(model, rows)])
        return {"embedding": (torch.nn.functional.normalize(vectors) if self.normalize else vectors).tolist()}


def _pooled(module: Any, inputs: Any) -> Any:
    if hasattr(module, "forward_head"):
        return module.forward_head(module.forward_features(inputs["pixel_values"]), pre_logits=True)
    outputs = module.get_image_features(**inputs) if hasattr(module, "get_image_features") else module(**inputs)
    name = next((name for name in VECTOR_OUTPUTS if name in outputs), None)
    return outputs[name].flatten(1) if name else outputs.last_hidden_state[:, 0]
