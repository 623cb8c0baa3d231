"""Continuous batching on llama.cpp, where a slot is a sequence of the context."""

import ctypes
from collections.abc import Sequence
from typing import Any

from pipeline.engines.ggml.runtime import CACHE_STEP, GgmlRuntime, Input
from pipeline.engines.likelihood import Logits
from pipeline.engines.slots import Feed, Slots
from pipeline.errors import RunError
from pipeline.models.llama_cpp import last_error


class GgmlSlots(Slots):
    length_step = CACHE_STEP

    def __init__(self, runtime: GgmlRuntime) -> None:
        self._runtime, self._llama, self.prefill_tokens = runtime, runtime.llama, runtime.batch_tokens

    def can_keep(self, count: int) -> bool:
        # A sequence's saved state fits only a context with as many sequences. It also leaves out what has left a
        # sliding window, which a row that starts from a prefix would need.
        return count == self._runtime.rows and not self._llama.llama_model_n_swa(self._runtime.model)

    def resize(self, count: int, length: int, kept: Sequence[tuple[int, int]]) -> None:
        states = [self._state(slot, tokens) for slot, tokens in kept]
        self._runtime.new_context(count, length)
        for slot, state in enumerate(states):
            if not self._llama.llama_state_seq_set_data(self._runtime.context, state, len(state), slot):
                raise RunError(f"llama.cpp cannot move a sequence to a new cache: {last_error()}.")

    def copy(self, source: int, target: int, length: int) -> None:
        # Between parts of the cache, llama.cpp copies only whole sequences.
        self._cut(target, 0)
        self._llama.llama_memory_seq_cp(self._runtime.memory, source, target, -1, -1)
        self._cut(target, length)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        inputs: list[Input] = []
        for slot, (tokens, start, wants_logits, *_) in enumerate(feeds):
            self._cut(slot, start)
            last = start + len(tokens) - 1
            inputs += [(slot, token, at, wants_logits and at == last) for at, token in enumerate(tokens, start)]
        return [logits for _, logits in self._runtime.decode(inputs)]

    def _cut(self, slot: int, length: int) -> None:
        if not self._llama.llama_memory_seq_rm(self._runtime.memory, slot, length, -1):
            raise RunError(f"llama.cpp cannot cut a sequence back: {last_error()}.")

    def _state(self, slot: int, length: int) -> Any:
        llama, context = self._llama, self._runtime.context
        self._cut(slot, length)
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(context, slot))()
        llama.llama_state_seq_get_data(context, state, len(state), slot)
        return state
