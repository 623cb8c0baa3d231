"""What a reranker's files say of its input and its score, as sentence-transformers' CrossEncoder reads them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.errors import UnsupportedError
from pipeline.files import read_json, read_json_if_present
from pipeline.models.formula import sigmoid
from pipeline.models.language import config_of
from pipeline.models.model import Model
from pipeline.tasks.sentence_files import SentenceFiles, lacking
from pipeline.tasks.text import text_tokenizer
from pipeline.tasks.tokenizer import TokenizerFacts

SETTINGS = "config_sentence_transformers.json"
OLD_ACTIVATION_KEY = "sbert_ce_default_activation_function"
#: By the name of the class in torch.nn. Each keeps the order of its inputs, so the logits decide the ranks.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"Identity": np.asarray, "Sigmoid": sigmoid, "Tanh": np.tanh}


def scores_in(config: Mapping[str, Any]) -> int:
    """How many scores a classifier gives. transformers leaves its default of two out of the file."""
    return len(config.get("id2label") or ()) or int(config.get("num_labels", 2))


def is_cross_encoder(model: Model) -> bool:
    """Whether sentence-transformers saved it as one. Without that, one score may as well be a text's toxicity."""
    home, config = model.origin or model.assets, config_of(model)
    is_typed = home is not None and read_json_if_present(home / SETTINGS).get("model_type") == "CrossEncoder"
    return is_typed or OLD_ACTIVATION_KEY in config or "sentence_transformers" in config


def _activation_in(config: Mapping[str, Any], file: Path) -> str:
    """The activation that a config.json states, under its present key or its old one."""
    if "activation_fn" in (own := config.get("sentence_transformers") or {}):
        return _activation(file, "sentence_transformers.activation_fn", own["activation_fn"])
    return _activation(file, OLD_ACTIVATION_KEY, config.get(OLD_ACTIVATION_KEY))


@dataclass(frozen=True)
class CrossEncoderFiles:
    sentence: SentenceFiles
    tokenizer: TokenizerFacts
    activation: str
    #: It goes in front of the query.
    prompt: str

    @classmethod
    def read(cls, model: Model) -> Self:
        home = model.origin or model.assets
        files = _sentence_files(home) if home else SentenceFiles()
        tokenizer = text_tokenizer(model, **files.tokenizer_settings)
        assert home is not None and model.assets is not None
        # With no modules.json, sentence-transformers uses any chat template that the tokenizer has.
        if files.chat_form or (tokenizer.chat_template and not files.has_modules):
            raise lacking(home, "a chat_template for its pairs", "rerank")
        if stated := files.settings.get("activation_fn"):
            activation = _activation(home / SETTINGS, "activation_fn", stated)
        else:
            activation = _activation_in(config_of(model), model.assets / "config.json")
        prompts, name = files.settings.get("prompts") or {}, files.settings.get("default_prompt_name")
        if name is not None and name not in prompts:
            raise UnsupportedError(f"{home / SETTINGS} has no prompt for its default_prompt_name '{name}'. Correct it.")
        return cls(files, tokenizer, activation, str(prompts.get(name) or ""))


def _sentence_files(home: Path) -> SentenceFiles:
    """sentence-transformers reads them only beside modules.json, and only if they are a CrossEncoder's."""
    file, settings = home / "modules.json", read_json_if_present(home / SETTINGS)
    if not file.is_file() or settings.get("model_type") != "CrossEncoder":
        return SentenceFiles()
    for position, module in enumerate(read_json(file)):
        kind = str(module.get("type"))
        is_transformer = kind.startswith("sentence_transformers.") and kind.endswith(".Transformer")
        if position or module.get("path") or not is_transformer:
            raise lacking(file, f"the module {kind}", "rerank")
    return SentenceFiles.of_transformer(home, settings, "rerank")


def _activation(file: Path, key: str, path: Any) -> str:
    if path is None:
        return "Sigmoid"
    module, _, name = str(path).rpartition(".")
    if not f"{module}.".startswith("torch.nn.") or name not in ACTIVATIONS:
        raise UnsupportedError(
            f"{file} declares {key}={path!r:.80}, and the rerank task has only torch.nn's {', '.join(ACTIVATIONS)}. "
            "Use task=classify_text for the sigmoid of its logit."
        )
    return name
