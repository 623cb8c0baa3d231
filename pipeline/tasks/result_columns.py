"""The columns that a bundled task adds, known before it has run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.bundled import is_bundled
from pipeline.data.rows import as_names
from pipeline.models.model import Format, Model
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.timm_config import is_timm
from pipeline.tasks.base import Task

TEXT, NUMBER, COUNT = pa.string(), pa.float32(), pa.int64()
#: Any list, whatever it holds, and a column of which only the name is known.
LIST, UNKNOWN = pa.list_(pa.null()), pa.null()

CLASSIFIED = {"prediction": TEXT, "score": NUMBER}
#: What each task adds with any options.
ALWAYS: dict[str, dict[str, pa.DataType]] = {
    "answer_question": CLASSIFIED | {"start": COUNT, "end": COUNT},
    "classify_image": CLASSIFIED,
    "classify_text": CLASSIFIED,
    "classify_tokens": {"entities": LIST},
    "classify_zero_shot": CLASSIFIED,
    "detect_objects": {"objects": LIST},
    "embed": {"embedding": LIST},
    "embed_image": {"embedding": LIST},
    "generate": {"prediction": TEXT},
    "rerank": {"score": NUMBER},
    "speak": {"audio": TEXT, "duration_s": NUMBER},
    "transcribe": {"prediction": TEXT, "language": TEXT},
}


@dataclass(frozen=True)
class ResultColumns:
    task: str
    types: dict[str, pa.DataType]
    #: All that `prediction` can hold, if that is known.
    labels: Sequence[str] = ()


def result_columns(
    task: Task, is_grouped: bool, config: Mapping[str, Any] | None = None, model: Model | None = None
) -> ResultColumns | None:
    """None if only running it would tell. With `config`, the task has seen that config.json in `check_data`."""
    if not is_bundled(type(task)):
        return None
    if task.name not in ALWAYS:
        outputs = as_names(getattr(task, "outputs", None))
        if not outputs and model and model.format is Format.ONNX:
            outputs = [output.name for output in describe_onnx(model.path).outputs]
        return ResultColumns(task.name, dict.fromkeys(outputs, UNKNOWN)) if outputs else None
    usual = {"similarity": NUMBER} if getattr(task, "gives_similarity", False) else ALWAYS[task.name]
    return ResultColumns(task.name, usual | _by_options(task, is_grouped), _labels(task, config))


def _by_options(task: Any, is_grouped: bool) -> dict[str, pa.DataType]:
    if task.name == "generate":
        columns = {"score": NUMBER} if task.choices else {}
        columns |= {"finish_reason": TEXT} if task.json_schema or task.details else {}
        return columns | ({"prompt_tokens": COUNT, "output_tokens": COUNT} if task.details else {})
    if task.name == "transcribe":
        return {"segments": LIST} if task.timestamps else {}
    if task.name in ("rerank", "embed"):
        return {"rank": COUNT} if is_grouped else {}
    top_k = getattr(task, "top_k", None) or (len(task.labels) if getattr(task, "multi_label", None) else 1)
    return {"top_predictions": LIST, "top_scores": LIST} if top_k > 1 else {}


def _labels(task: Task, config: Mapping[str, Any] | None) -> Sequence[str]:
    # timm keeps its classes' names elsewhere.
    has_classes = config and not is_timm(config) and config.get("problem_type") != "regression"
    return (task.class_names() or ()) if has_classes or not task.classes_have_ids else ()
