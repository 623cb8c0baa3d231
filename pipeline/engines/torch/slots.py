"""Continuous batching on a transformers model.

A step's tokens lie in one sequence with no padding, each with its own position. Only attention knows of rows: it is
ours, through transformers' attention interface, and it writes into one cache in place.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from transformers import AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pipeline.engines.likelihood import Logits
from pipeline.engines.slots import Feed, Slots
from pipeline.engines.torch.captured_steps import CapturedSteps
from pipeline.engines.torch.device import set_tf32
from pipeline.engines.torch.tokens import chosen, likeliest_tokens

ATTENTION = "pipeline_slots"
#: Model types that tell attention of their sliding windows.
WINDOWED = ("gemma3_text", "mistral", "mixtral", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "starcoder2")
#: Model types whose tokens meet only in causal attention, and take their positions only from `position_ids`. No trial
#: on a short input could show that of another type, so they are listed, and each has a test.
ARCHITECTURES = (
    *WINDOWED,
    *("cohere", "gemma", "glm4", "gpt2", "gpt_bigcode", "gpt_neox", "granite", "llama", "olmo", "olmo2", "opt"),
    *("phi", "smollm3"),
)
#: A token's experts are chosen on the host, so no step of these can be recorded.
MIXTURES = ("mixtral", "qwen3_moe")
#: The other kinds of rotary embedding depend on the longest row in a call.
FIXED_ROPES = ("default", "linear", "llama3", "yarn")


def takes_slots(module: Any) -> bool:
    config = module.config
    ropes = [each.rope_type for each in module.modules() if hasattr(each, "rope_type")]
    kinds = [kind for rope in ropes for kind in (rope.values() if isinstance(rope, dict) else [rope])]
    return (
        config.model_type in ARCHITECTURES
        and type(module).__module__.startswith("transformers.models.")
        and config._attn_implementation == "sdpa"
        and all(kind in FIXED_ROPES for kind in kinds)
        and all(getattr(each, "is_causal", True) for each in (config, *module.modules()))
        and not getattr(config, "add_cross_attention", False)
        # A stray window in any other's configuration still cuts the cache of `generate`.
        and (config.model_type in WINDOWED or not any(DynamicCache(config=config).is_sliding))
    )


class TorchSlots(Slots):
    def __init__(self, module: Any, tf32: bool, captured: CapturedSteps | None = None) -> None:
        """With `captured`, a step in which every row has one token is replayed."""
        self._module, self._tf32, self._captured = module, tf32, captured
        self.device: torch.device = module.device
        self.count = self.length = 0
        #: Each layer's keys and values, as 2 x slots x heads x places x head size. The first step makes them.
        self._layers: dict[torch.nn.Module, torch.Tensor] = {}
        if captured:
            # A step with a prompt in it runs eagerly, and takes as long as several replays however few its tokens.
            self.prefill_tokens, self.steps_between_joins = 4096, 8

    @torch.inference_mode()
    def resize(self, count: int, length: int, kept: Sequence[tuple[int, int]]) -> None:
        if self._captured and not kept and (count, length) == (self.count, self.length):
            for cache in self._layers.values():
                cache.zero_()
            return
        if self._captured:
            self._captured.forget()
        if not kept:
            self._layers.clear()
        # If memory runs out below, no later call may take the layers for whole.
        self.count = self.length = 0
        for layer, old in self._layers.items():
            self._layers[layer] = new = _empty(old[0], count, length)
            for slot, (source, held) in enumerate(kept):
                new[:, slot, :, :held] = old[:, source, :, :held]
        self.count, self.length = count, length

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        for cache in self._layers.values():
            cache[:, target, :, :length] = cache[:, source, :, :length]

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits | int]:
        if self.device.type == "cuda":
            set_tf32(self._tf32)
        wanting = [slot for slot, feed in enumerate(feeds) if feed.wants_logits]
        if self._captured and len(wanting) == len(feeds) and (outputs := self._captured.run(self, feeds)):
            return chosen(feeds, *outputs, samples=True)
        step = _Step(self, feeds, self.device)
        ids = torch.tensor([token for feed in feeds for token in feed.tokens], device=self.device)
        logits = self.logits(ids, step.positions, step, step.last[wanting])
        if self.device.type == "cpu" and not self._captured:
            return list(logits.float().numpy())
        samples = self.device.type != "mps"
        return chosen([feeds[slot] for slot in wanting], logits, likeliest_tokens(logits), samples)

    def logits(self, ids: torch.Tensor, positions: torch.Tensor, step: Any, kept: Any) -> torch.Tensor:
        """Of the tokens at the places `kept`, or with 0 of all. `step` does the attention."""
        config = self._module.config
        usual, config._attn_implementation = config._attn_implementation, ATTENTION
        try:
            given = {"position_ids": positions[None], "logits_to_keep": kept, "slots_step": step}
            logits: torch.Tensor = self._module(ids[None], use_cache=False, return_dict=True, **given).logits[0]
        finally:
            config._attn_implementation = usual
        return logits

    def cache_of(self, layer: torch.nn.Module, keys: torch.Tensor) -> torch.Tensor:
        if layer not in self._layers:
            self._layers[layer] = _empty(keys, self.count, self.length)
        return self._layers[layer]


def _empty(keys: torch.Tensor, count: int, length: int) -> torch.Tensor:
    # Zeros, since no mask hides NaN. The last place is for rows that only pad a recorded step.
    return keys.new_zeros(2, count, keys.shape[1], length + 1, keys.shape[3])


class _Step:
    """Where each token of one forward pass belongs, and what it may attend to."""

    def __init__(self, cache: TorchSlots, feeds: Sequence[Feed], device: torch.device) -> None:
        self._cache = cache
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        places = [(slot, feed.start + at) for slot, feed in enumerate(feeds) for at in range(len(feed.tokens))]
        self._slots, self.positions = torch.tensor(list(zip(*places, strict=True)), device=device)
        self.last = torch.tensor(ends, device=device) - 1
        #: For each feed of several tokens: its slot, where they lie in the sequence, and the slot's length with them.
        self._prompts = [
            (slot, slice(end - len(feed.tokens), end), feed.start + len(feed.tokens))
            for slot, (feed, end) in enumerate(zip(feeds, ends, strict=True))
            if len(feed.tokens) > 1
        ]
        self._are_alike = len({(feed.start, len(feed.tokens)) for feed in feeds}) == 1 < len(self._prompts)
        self._longest = max(position for _, position in places) + 1
        self._masks: dict[int | None, torch.Tensor] = {}

    def attend(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """From tensors of 1 x heads x tokens x head size to one of 1 x tokens x heads x head size."""
        keys, values = self._cache.cache_of(layer, key)
        keys[self._slots, :, self.positions] = key[0].transpose(0, 1)
        values[self._slots, :, self.positions] = value[0].transpose(0, 1)

        def attended(queries: torch.Tensor, slots: slice, length: int, mask: torch.Tensor) -> torch.Tensor:
            held = keys[slots, :, :length], values[slots, :, :length]
            output: torch.Tensor = sdpa_attention_forward(layer, queries, *held, mask[..., :length], scaling=scaling)[0]
            return output

        mask, tokens, rows = self._mask(window), query[0].transpose(0, 1), slice(len(self.last))
        if self._are_alike:
            by_row = tokens.unflatten(0, (len(self.last), -1)).transpose(1, 2)
            return attended(by_row, rows, self._longest, mask[None, None, self._prompts[0][1]]).flatten(0, 1)[None]
        # Every row's last token in one call, and then a call for each piece of a prompt.
        output = tokens.new_empty(tokens.shape)
        output[self.last] = attended(tokens[self.last, :, None], rows, self._longest, mask[self.last, None, None])[:, 0]
        for slot, span, length in self._prompts:
            output[span] = attended(query[:, :, span], slice(slot, slot + 1), length, mask[None, None, span])[0]
        return output[None]

    def _mask(self, window: int | None) -> torch.Tensor:
        """For each token, the places in its slot that it sees."""
        if window not in self._masks:
            distance = self.positions[:, None] - torch.arange(self._longest, device=self.positions.device)
            self._masks[window] = (distance >= 0) & (distance < (window or self._longest))
        return self._masks[window]


def _attention(
    layer: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    slots_step: Any,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return slots_step.attend(layer, query, key, value, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _attention)
