"""Generation on llama.cpp, with one sequence of its cache for each prompt."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import numpy as np

from pipeline.engines.base import Target
from pipeline.engines.decoder import Request, RewindingDecoder, Steps
from pipeline.engines.ggml.devices import GgmlDevice
from pipeline.engines.likelihood import Ids, Logits
from pipeline.engines.placement import Placement
from pipeline.errors import RequestError, RunError
from pipeline.generation.options import likeliest
from pipeline.models.llama_cpp import last_error, library
from pipeline.models.model import Model

# llama.cpp rounds a sequence's cache up to this.
CACHE_STEP = 256
PREFILL_BATCH = 512
#: The CPU's kernels differ with the tokens in a call, and rounding the activations makes that visible in a score.
SCORING_BLOCK = 16


class GgmlDecoder(RewindingDecoder):
    def __init__(self, model: Model, target: Target, gpu: GgmlDevice | None, options: Mapping[str, Any]) -> None:
        llama = self._llama = library()
        self._target, self._options, self._gpu = target, options, gpu
        self._batch_tokens = options.get("n_batch", PREFILL_BATCH)
        self.block = 1 if gpu or target.precision == "fp32" else SCORING_BLOCK
        # The context is made again when a request outgrows it, and must be freed before the model.
        owned, self._own_context = ExitStack(), ExitStack()
        self._free = weakref.finalize(self, owned.close)
        self._context, self._rows, self._length = None, 0, 0

        settings = llama.llama_model_default_params()
        # The list ends with a null. Left unset, llama.cpp would spread the model over every GPU that it finds.
        devices = (ctypes.c_void_p * 2)(gpu.handle if gpu else None, None)
        settings.devices = ctypes.addressof(devices)
        settings.n_gpu_layers = options.get("n_gpu_layers", -1) if gpu else 0
        self._model = llama.llama_model_load_from_file(os.fsencode(model.path), settings)
        if not self._model:
            raise RequestError(f"llama.cpp cannot load {model.name}: {last_error()}. Convert or download it again.")
        owned.callback(llama.llama_model_free, self._model)
        owned.push(self._own_context)
        self._batch = llama.llama_batch_init(self._batch_tokens, 0, 1)
        owned.callback(llama.llama_batch_free, self._batch)
        self._words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        if gpu:
            # llama.cpp counts the output as one more layer.
            layers = llama.llama_model_n_layer(self._model) + 1
            there = min(options.get("n_gpu_layers", layers), layers)
            self.operators = Placement.of(["attention layer"] * there, ["attention layer"] * (layers - there))

    def stream(self, request: Request) -> Steps:
        prompts, most = request.prompts, self._llama.llama_max_parallel_sequences()
        if len(prompts) > most:
            raise RequestError(f"ggml runs at most {most} prompts at once. Lower batch_size.")
        self._make_room(len(prompts), max(map(len, prompts)) + request.count)
        self._clear()
        waiting = {row: list(prompt) for row, prompt in enumerate(prompts)}
        positions = dict.fromkeys(waiting, 0)
        for _ in range(request.count):
            tokens = self._step(request, waiting, positions)
            yield tokens
            live = [row for row in tokens if row not in request.finished]
            if not live:
                return
            positions = {row: positions[row] + len(waiting[row]) for row in tokens}
            # A gap in the sequence numbers would split the batch, which costs more than a finished row does.
            waiting = {row: [tokens[row]] for row in range(min(live), max(live) + 1)}

    def rewind(self, length: int, room: int) -> bool:
        llama, is_kept = self._llama, room <= self._length
        self._make_room(1, room)
        if is_kept and length and llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, length, -1):
            return True
        self._clear()
        return False

    def extend(self, tokens: Ids, start: int, wanted: int) -> Iterator[Logits]:
        entries = [(0, token, start + offset, offset >= len(tokens) - wanted) for offset, token in enumerate(tokens)]
        blocks = groupby(entries, lambda entry: self.block > 1 and entry[2] // self.block)
        return (logits for _, block in blocks for _, logits in self._decode(list(block)))

    def close(self) -> None:
        self._free()

    def _clear(self) -> None:
        self._held = ()
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), False)

    def _step(
        self, request: Request, waiting: Mapping[int, Sequence[int]], starts: Mapping[int, int]
    ) -> dict[int, int]:
        entries = [
            (row, token, starts[row] + offset, offset == len(tokens) - 1)
            for row, tokens in waiting.items()
            for offset, token in enumerate(tokens)
        ]
        choose = request.choose or (lambda _, logits: likeliest(logits))
        return {row: choose(row, logits) for row, logits in self._decode(entries)}

    def _decode(self, entries: Sequence[tuple[int, int, int, bool]]) -> Iterator[tuple[int, Logits]]:
        """Each entry is a row, a token, its position, and whether its logits are wanted."""
        llama, batch = self._llama, self._batch
        for start in range(0, len(entries), self._batch_tokens):
            part = entries[start : start + self._batch_tokens]
            batch.n_tokens = len(part)
            for place, (row, token, position, is_wanted) in enumerate(part):
                batch.token[place], batch.pos[place], batch.logits[place] = token, position, is_wanted
                batch.n_seq_id[place], batch.seq_id[place][0] = 1, row
            if llama.llama_decode(self._context, batch):
                raise RunError(f"llama.cpp failed to decode: {last_error()}.")
            for place, (row, *_, is_wanted) in enumerate(part):
                if is_wanted:
                    yield row, np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, place), (self._words,))

    def _make_room(self, rows: int, length: int) -> None:
        """Grow the context to fit. A whole one can take gigabytes, so it takes what is used, or what `n_ctx` says."""
        if rows <= self._rows and length <= self._length:
            return
        llama, is_exact = self._llama, self._target.precision == "fp32"
        self._own_context.close()
        self._rows = self._length = 0
        length = -(-max(length, self._options.get("n_ctx", 0) // rows) // CACHE_STEP) * CACHE_STEP
        settings = llama.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = rows, min(rows * length, 2**32 - 1)
        settings.n_batch = max(self._batch_tokens, rows)
        settings.n_ubatch = min(settings.n_batch, PREFILL_BATCH)
        settings.n_threads = settings.n_threads_batch = self._target.threads
        settings.op_offload = settings.offload_kqv = self._gpu is not None
        if is_exact:
            settings.type_k = settings.type_v = llama.GGML_TYPE_F32
        # Flash attention rounds keys and values to fp16.
        if (flash := self._options.get("flash_attn", False if is_exact else None)) is not None:
            settings.flash_attn_type = int(flash)
        self._context = llama.llama_init_from_model(self._model, settings)
        if not self._context:
            raise RunError(
                f"llama.cpp cannot hold {rows} x {length:,} tokens: {last_error()}. Lower batch_size or n_ctx."
            )
        self._own_context.callback(llama.llama_free, self._context)
        self._rows, self._length = rows, length
