"""Generation on mlx-lm's own two loops: one for a single prompt, and one for a batch."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from mlx_lm.utils import load_model

from pipeline.devices.device import DeviceType
from pipeline.engines.base import Target
from pipeline.engines.decoder import Request, RewindingDecoder, Steps
from pipeline.engines.likelihood import Ids, Logits
from pipeline.generation.options import likeliest
from pipeline.models.model import Model

PREFILL_BATCH = 2048


class MlxDecoder(RewindingDecoder):
    def __init__(self, model: Model, target: Target) -> None:
        # Left on, a GPU that has TF32 rounds fp32 products to it.
        os.environ["MLX_ENABLE_TF32"] = "0"
        self._on_gpu = target.device.type is DeviceType.METAL
        self._stream = mx.new_thread_local_stream(mx.Device(mx.gpu if self._on_gpu else mx.cpu))
        with mx.stream(self._stream):
            self._model = load_model(model.path, trust_remote_code=model.trust)[0]
            # An array that is still lazy can be computed only by the thread that made it.
            mx.eval(self._model.state)
        self._cache: list[Any] = []
        self._cached = 0

    def stream(self, request: Request) -> Steps:
        try:
            yield from self._alone(request) if len(request.prompts) == 1 else self._together(request)
        finally:
            # Both loops work one step ahead, which must not run on into the next request's time.
            mx.synchronize(self._stream)

    def rewind(self, length: int, room: int) -> bool:
        extra = self._cached - length
        if length and (not extra or trim_prompt_cache(self._cache, extra) == extra):
            return True
        self._cache = make_prompt_cache(self._model)
        return False

    def extend(self, tokens: Ids, start: int, wanted: int) -> Iterable[Logits]:
        with mx.stream(self._stream):
            before = tokens[:-wanted]
            for first in range(0, len(before), PREFILL_BATCH):
                # Logits that are never evaluated are never computed.
                self._model(mx.array([before[first : first + PREFILL_BATCH]]), cache=self._cache)
                mx.eval([layer.state for layer in self._cache])
            logits = self._model(mx.array([tokens[-wanted:]]), cache=self._cache)[0].astype(mx.float32)
            mx.eval(logits, [layer.state for layer in self._cache])
        self._cached = start + len(tokens)
        return list(np.array(logits))

    def device_bytes(self) -> int | None:
        return mx.get_peak_memory() if self._on_gpu else None

    def close(self) -> None:
        del self._model, self._cache
        mx.clear_cache()

    def _alone(self, request: Request) -> Steps:
        prompt, chooser = mx.array(list(request.prompts[0])), _chooser(request, 0)
        steps = generate_step(prompt, self._model, self._stream, max_tokens=request.count, logits_processors=chooser)
        with closing(steps):
            for token, scores in steps:
                yield {0: _checked(token, scores)}

    def _together(self, request: Request) -> Steps:
        rows = range(len(request.prompts))
        sizes = {"prefill_batch_size": len(rows), "completion_batch_size": len(rows)}
        with closing(BatchGenerator(self._model, max_tokens=request.count, stream=self._stream, **sizes)) as batch:
            choosers = [_chooser(request, row) for row in rows]
            ids = batch.insert(list(map(list, request.prompts)), logits_processors=choosers)
            row_of = dict(zip(ids, rows, strict=True))
            while responses := batch.next_generated():
                yield {row_of[response.uid]: _checked(response.token, response.logprobs) for response in responses}
                going = (response.uid for response in responses if response.finish_reason is None)
                if done := [uid for uid in going if row_of[uid] in request.finished]:
                    with mx.stream(self._stream):
                        batch.remove(done)


def _chooser(request: Request, row: int) -> list[Callable[[Any, Any], Any]]:
    """A logits processor that leaves only the chosen token. A sampler would see log-probabilities, not logits."""
    if (choose := request.choose) is None:
        return []
    left = iter(range(request.count))

    def force(_: Any, logits: Any) -> Any:
        # The step ahead asks for one token more than was requested.
        token = 0 if next(left, None) is None else choose(row, np.array(logits[0].astype(mx.float32)))
        return mx.where(mx.arange(logits.shape[-1]) == token, 0.0, -mx.inf)[None]

    return [force]


def _checked(token: int, scores: Any) -> int:
    """The token, unless it is the 0 that MLX takes from scores of NaN."""
    return token or likeliest(np.array(scores.astype(mx.float32)))
