"""`task=auto`: the model's own files say what it is for."""

from dataclasses import asdict, fields
from typing import Any

from pipeline.config.schema import GenerateConfig, TaskConfig
from pipeline.errors import RequestError
from pipeline.files import read_json_if_present
from pipeline.models.language import is_language_model
from pipeline.models.layout import TOKENIZER_FILES
from pipeline.models.model import Format, Model
from pipeline.models.onnx_file import describe_onnx
from pipeline.tasks.base import Task
from pipeline.tasks.classify import ClassifyImage, ClassifyText
from pipeline.tasks.embed import EMBEDDING_OUTPUTS, Embed, is_bare_encoder
from pipeline.tasks.generate import Generate
from pipeline.tasks.tensors import Tensors


class AutoTask(GenerateConfig):
    def for_model(self, model: Model, may_generate: bool = True) -> tuple[Task, Model]:
        if may_generate and is_language_model(model):
            return Generate(**asdict(self)).for_model(model)
        kind = _detect(model)
        if options := self.generation_options():
            raise RequestError(f"task.{options[0]} does not apply to the task {kind.name}. Remove it.")
        shared: dict[str, Any] = {option.name: getattr(self, option.name) for option in fields(TaskConfig)}
        shared["top_k"] = self.top_k or 1
        return kind(**shared).for_model(model)

    def generation_options(self) -> list[str]:
        shared = {option.name for option in fields(TaskConfig)}
        return [name for name, value in asdict(self).items() if name not in shared and value is not None]


def _detect(model: Model) -> type[Embed | ClassifyText | ClassifyImage | Tensors]:
    if model.assets is None:
        return Tensors
    inputs = {spec.name for spec in model.inputs}
    config = read_json_if_present(model.assets / "config.json")
    architecture = (config.get("architectures") or [""])[0]
    if inputs == {"pixel_values"} and "ForImageClassification" in architecture:
        return ClassifyImage
    is_text = "input_ids" in inputs and inputs <= {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
    if not is_text or not any((model.assets / name).is_file() for name in TOKENIZER_FILES):
        return Tensors
    if model.format is Format.ONNX:
        gives_states = any(output.name in EMBEDDING_OUTPUTS for output in describe_onnx(model.path).outputs)
    else:
        gives_states = model.headless or not architecture or is_bare_encoder(architecture)
    if gives_states:
        return Embed
    return ClassifyText if architecture.endswith("ForSequenceClassification") else Tensors
