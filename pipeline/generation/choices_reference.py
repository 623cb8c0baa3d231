"""The likeliest choice by transformers' own tokenizer and one plain forward pass for each, for the reference check."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.generation.choices import Choices, shares
from pipeline.generation.reference import TIED_WITHIN
from pipeline.models.language import any_tokenizer
from pipeline.models.model import Model


def reference_choices(model: Model, choices: Choices, prompts: Sequence[str]) -> dict[str, list[Any]]:
    """The prediction is None where two choices tie."""
    import torch

    from pipeline.models.transformers_folder import load_transformers

    module: Any = load_transformers(model).module
    tokenizer = any_tokenizer(model)

    def log_probability(logits: Any, ids: list[int]) -> float:
        return float(logits.log_softmax(-1)[range(len(ids)), ids].sum(dtype=torch.float64))

    def chances(prompt: str) -> Any:
        if choices.vocabulary.seq2seq:
            source = tokenizer(prompt, return_tensors="pt").input_ids
            wholes = tokenizer(text_target=list(choices.names)).input_ids
            passes = (module(input_ids=source, labels=torch.tensor([ids])).logits[0] for ids in wholes)
            return shares(wholes, list(map(log_probability, passes, wholes)))
        wholes = tokenizer(choices.texts(prompt), add_special_tokens=not choices.chat).input_ids
        return shares(wholes, [log_probability(module(torch.tensor([ids])).logits[0], ids[1:]) for ids in wholes])

    with torch.inference_mode():
        found = np.array(list(map(chances, prompts)))
    second, best = np.sort(found)[:, -2:].T
    names = (choices.names[place] for place in found.argmax(axis=1))
    return {
        "prediction": [name if lead > TIED_WITHIN else None for name, lead in zip(names, best - second, strict=True)],
        "score": best.tolist(),
    }
