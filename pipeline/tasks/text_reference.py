"""The reference libraries' own answers for texts. Each row runs alone, so that no padding has a part in them."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from pipeline.models.language import runs_own_code
from pipeline.models.model import Format, Model
from pipeline.tasks.text import DEFAULT_LIMIT

ONE_BY_ONE = {"batch_size": 1, "show_progress_bar": False}


def why_not(model: Model, package: str) -> str | None:
    """Why the library cannot load this model as we do, if it cannot."""
    if model.format is not Format.TRANSFORMERS:
        return f"{package} loads a transformers folder, and this model's format is {model.format}"
    if model.assets != model.path:
        return f"model.assets names files that {package} would not read"
    return None if find_spec(package.replace("-", "_")) else f"{package} is not installed"


def ranked_labels(model: Model, inputs: Sequence[Any], limit: int | None) -> list[list[dict[str, Any]]]:
    """Each input's labels and scores from transformers' pipeline, best first."""
    classify = _pipeline("text-classification", model)
    limit = _within_positions(model, limit or classify.tokenizer.model_max_length)
    return [classify([each], top_k=None, truncation=True, max_length=limit)[0] for each in inputs]


def zero_shot(
    model: Model, texts: Sequence[str], labels: Sequence[str], limit: int | None, **options: Any
) -> list[list[dict[str, Any]]]:
    """As `ranked_labels`, from the zero-shot pipeline."""
    classify = _pipeline("zero-shot-classification", model)
    classify.tokenizer.model_max_length = _within_positions(model, limit or classify.tokenizer.model_max_length)
    answers = (classify(text, candidate_labels=list(labels), **options) for text in texts)
    return [[{"label": k, "score": v} for k, v in zip(a["labels"], a["scores"], strict=True)] for a in answers]


def pair_scores(model: Model, pairs: Sequence[tuple[str, str]], limit: int | None) -> list[float]:
    """Each pair's score from sentence-transformers."""
    from sentence_transformers import CrossEncoder

    return [float(score) for score in _loaded(CrossEncoder, model, limit).predict(list(pairs), **ONE_BY_ONE)]


def embeddings(
    model: Model, texts: Sequence[str], limit: int | None, normalize: bool | None, **prompting: str | None
) -> list[Any]:
    """Each text's vector from sentence-transformers."""
    from sentence_transformers import SentenceTransformer

    library = _loaded(SentenceTransformer, model, limit)
    for position in reversed(range(len(library))):
        if normalize is False and type(library[position]).__name__ == "Normalize":
            del library[position]
    return list(library.encode(list(texts), normalize_embeddings=bool(normalize), **ONE_BY_ONE, **prompting))


def _pipeline(task: Any, model: Model) -> Any:
    import transformers

    return transformers.pipeline(
        task,
        str(model.path),
        device="cpu",
        dtype="float32",
        trust_remote_code=_needs_code(model),
        model_kwargs={"weights_only": not model.trust},
    )


def _loaded(kind: Any, model: Model, limit: int | None) -> Any:
    """The model as this class of sentence-transformers, with our limit."""
    library = kind(
        str(model.path),
        device="cpu",
        local_files_only=True,
        trust_remote_code=_needs_code(model),
        model_kwargs={"dtype": "float32", "attn_implementation": None, "weights_only": not model.trust},
    )
    first = library[0]
    first.max_seq_length = _within_positions(model, limit or first.max_seq_length)
    for section in first.processing_kwargs.values():
        if section.get("max_length"):
            section["max_length"] = _within_positions(model, limit or section["max_length"])
    if first.tokenizer.pad_token is None:
        # It insists on one, even for a row that is alone.
        first.processing_kwargs.setdefault("text", {})["padding"] = False
    return library


def _needs_code(model: Model) -> bool:
    return model.trust and runs_own_code(model.path)


def _within_positions(model: Model, limit: int) -> int:
    """The libraries fail on a text past the position table, which we cut."""
    positions = model.inputs[0].max_length
    return min(limit, positions or (limit if limit < 1 << 30 else DEFAULT_LIMIT))
