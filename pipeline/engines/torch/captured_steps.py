"""Decoding steps whose shapes and addresses never change, so that each is recorded once and then replayed."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from pipeline.engines.buckets import batch_bucket
from pipeline.engines.slots import Feed
from pipeline.engines.torch.tokens import likeliest_tokens
from pipeline.errors import ConversionError

log = logging.getLogger(__name__)

#: Each row's logits, and its likeliest token.
Outputs = tuple[torch.Tensor, torch.Tensor]
Step = Callable[[], Outputs]
#: A step attends to a power of two of positions, from this many up, so that a reply needs few recordings.
SHORTEST = 128


class Recorder(Protocol):
    def record(self, step: Step) -> Step:
        """What repeats the step's kernels, with no Python. It always returns the same tensors."""

    def forget(self) -> None:
        """Free what was recorded."""

    def close(self) -> None: ...


class StaticCache(Protocol):
    count: int
    #: A slot has one more place than this, where a row that only pads a step may write.
    length: int
    device: torch.device

    def cache_of(self, layer: torch.nn.Module, keys: torch.Tensor) -> torch.Tensor: ...

    def logits(self, ids: torch.Tensor, positions: torch.Tensor, step: Any, kept: Any) -> torch.Tensor: ...


@dataclass(frozen=True)
class _Recorded:
    #: For each row: its token, its position, and the place in its slot that it writes to.
    inputs: torch.Tensor
    replay: Step


class CapturedSteps:
    def __init__(self, recorder: Recorder, is_required: bool = False) -> None:
        self._recorder, self._is_required, self._has_failed = recorder, is_required, False
        self._recorded: dict[tuple[int, int], _Recorded] = {}
        #: Whether a recording found no memory beside this cache. A smaller one may leave enough.
        self._is_full = False
        self.capture_s = 0.0

    def run(self, cache: StaticCache, feeds: Sequence[Feed]) -> Outputs | None:
        """The outputs, valid until the next step, with further rows after the feeds'. None if it must run eagerly."""
        if self._has_failed or self._is_full or any(len(feed.tokens) > 1 for feed in feeds):
            return None
        rows = min(batch_bucket(len(feeds)), cache.count)
        length = min(batch_bucket(max(SHORTEST, *(feed.start + 1 for feed in feeds))), cache.length)
        listed = [(feed.tokens[0], feed.start, feed.start) for feed in feeds]
        inputs = torch.tensor(listed + [(listed[0][0], 0, cache.length)] * (rows - len(feeds))).T.contiguous()
        if recorded := self._recorded.get((rows, length)):
            recorded.inputs.copy_(inputs)
        elif recorded := self._record(cache, inputs.to(cache.device), length):
            self._recorded[rows, length] = recorded
        return recorded.replay() if recorded else None

    def forget(self) -> None:
        """Call it before the cache's tensors are replaced, since a recording holds their addresses."""
        self._is_full = False
        self._recorded.clear()
        self._recorder.forget()

    def close(self) -> None:
        self.forget()
        self._recorder.close()

    def _record(self, cache: StaticCache, inputs: torch.Tensor, length: int) -> _Recorded | None:
        # It may run any number of times, since it writes the same keys to the same places.
        def step() -> Outputs:
            ids, positions, places = inputs
            logits = cache.logits(ids, positions, _OneTokenEach(cache, positions, places, length), 0)
            return logits, likeliest_tokens(logits)

        start = time.perf_counter()
        try:
            return _Recorded(inputs, self._recorder.record(step))
        except torch.OutOfMemoryError:
            log.warning("There is no memory for a CUDA graph of %d rows, so they decode without one.", inputs.shape[1])
            self.forget()
            self._is_full = True
            return None
        except ConversionError as error:
            if self._is_required:
                raise
            log.warning("Decoding goes on without CUDA graphs, which is slower. %s", error)
            self._has_failed = True
            self.forget()
            return None
        finally:
            self.capture_s += time.perf_counter() - start


class _OneTokenEach:
    """Attention for a step in which row i is slot i. Nothing in it is read on the host."""

    def __init__(self, cache: StaticCache, positions: torch.Tensor, places: torch.Tensor, length: int) -> None:
        self._cache, self._places, self._length = cache, places, length
        self._slots = torch.arange(len(positions), device=positions.device)
        self._distance = positions[:, None, None, None] - torch.arange(length, device=positions.device)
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
        """From tensors of 1 x heads x rows x head size to one of 1 x rows x heads x head size."""
        cache, rows = self._cache.cache_of(layer, key), len(self._slots)
        for held, new in zip(cache, (key, value), strict=True):
            held[self._slots, :, self._places] = new[0].transpose(0, 1)
        if window not in self._masks:
            is_hidden = (self._distance < 0) | (self._distance >= (window or self._length))
            self._masks[window] = query.new_zeros(is_hidden.shape).masked_fill(is_hidden, -torch.inf)
        # Heads that share their keys go in as that many queries of one head, which saves copying the cache for each.
        queries = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, query.shape[3])
        keys, values = cache[:, :rows, :, : self._length]
        output = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, self._masks[window], scale=scaling
        )
        return output.reshape(1, rows, query.shape[1], -1)
