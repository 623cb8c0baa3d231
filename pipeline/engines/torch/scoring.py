"""The log-probabilities of candidate replies on a transformers model, with the shared prefix computed once."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pipeline.engines.likelihood import Branch, Likelihoods
from pipeline.generation.prefix import shared_length

#: What models and releases of transformers call the key-value cache.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
#: The most branches in a call. Each has its own copy of the cache, and on a CPU more of them only cost time.
CPU_BRANCHES, ACCELERATOR_BRANCHES = 8, 32
#: The most positions in a call that give logits.
MOST_LOGITS = 256
#: With more branches than this to a row, the row's own prompt is worth a call.
BRANCHES_PER_ROW = 1.5


class PrefixScorer:
    """Branches are padded on the right, where no causal model sees it, so it takes no masks or positions."""

    def __init__(self, module: Any) -> None:
        self._module = module
        accepted = inspect.signature(module.forward).parameters
        self._prunes = "logits_to_keep" in accepted
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), CACHE_NAMES[0])
        rope = getattr(module.config, "rope_parameters", None) or {}
        #: Past this, LongRoPE turns all positions otherwise, so a prefix's keys depend on what follows it.
        self.most_tokens = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
        #: The tokens that every batch so far began with, and their cache.
        self._held: tuple[int, ...] = ()
        self._cache: Any = None

    @torch.inference_mode()
    def suits(self) -> bool:
        """Whether a cache of keys and values is all the model's state."""
        cache = self._extended(None, [0])
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)

    @torch.inference_mode()
    def read(self, table: Likelihoods) -> None:
        branches = table.branches
        stem = _stem(branches)
        if self._cache is None or stem[: len(self._held)] != self._held:
            held = stem[: shared_length(stem, self._held)] or stem
            self._held, self._cache = held, self._extended(None, held)
        cache = self._extended(self._cache, stem[len(self._held) :])
        if len(branches) <= BRANCHES_PER_ROW * len({branch.row for branch in branches}):
            self._read(table, branches, len(stem), cache)
            return
        for own in table.by_row():
            longer = _stem(own)
            self._read(table, own, len(longer), self._extended(cache, longer[len(stem) :]))

    def _read(self, table: Likelihoods, branches: Sequence[Branch], cached: int, cache: Any) -> None:
        most = CPU_BRANCHES if self._module.device.type == "cpu" else ACCELERATOR_BRANCHES
        for batch in _batches(branches, most):
            width, span = len(batch[0].tokens), _span(batch)
            if (own := copy.deepcopy(cache)) is not None:
                own.batch_repeat_interleave(len(batch))
            ids = [[*branch.tokens[cached:], *[0] * (width - len(branch.tokens))] for branch in batch]
            logits = self._forward(ids, own, span).logits[:, -span:]
            for branch, row in zip(batch, logits, strict=True):
                end = span - (width - len(branch.tokens))
                table.read(branch, row[end - branch.wanted : end].float().cpu().numpy())

    def _extended(self, cache: Any, tokens: Sequence[int]) -> Any:
        if not tokens:
            return cache
        result = self._forward([tokens], copy.deepcopy(cache), 1)
        return next((value for name, value in result.items() if name in CACHE_NAMES), None)

    def _forward(self, ids: Sequence[Sequence[int]], cache: Any, logits: int) -> Any:
        given = torch.tensor(ids, device=self._module.device)
        mask = given.new_ones(len(ids), given.shape[1] + (0 if cache is None else cache.get_seq_length()))
        optional = {"logits_to_keep": logits} if self._prunes else {}
        past = {} if cache is None else {self._cache_name: cache}
        return self._module(given, attention_mask=mask, use_cache=True, return_dict=True, **past, **optional)


def _stem(branches: Sequence[Branch]) -> tuple[int, ...]:
    """The tokens that the branches begin with, short of any whose logits are wanted."""
    prompts = {branch.prompt[:-1] for branch in branches}
    return branches[0].prompt[: shared_length(*prompts)]


def _span(batch: Sequence[Branch]) -> int:
    return len(batch[0].tokens) - min(len(branch.tokens) - branch.wanted for branch in batch)


def _batches(branches: Sequence[Branch], most: int) -> Iterator[list[Branch]]:
    batch: list[Branch] = []
    for branch in sorted(branches, key=lambda branch: -len(branch.tokens)):
        if batch and (len(batch) == most or _span([*batch, branch]) * (len(batch) + 1) > MOST_LOGITS):
            yield batch
            batch = []
        batch.append(branch)
    yield batch
