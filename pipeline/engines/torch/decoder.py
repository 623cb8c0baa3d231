"""Generation on a transformers model, with its own cache."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from pipeline.engines.base import Target
from pipeline.engines.buckets import batch_bucket
from pipeline.engines.decoder import Decoder, Request, Steps
from pipeline.engines.likelihood import Candidates, Ids, Likelihoods
from pipeline.engines.slots import Feed
from pipeline.engines.torch.arrays import HALF_TYPES
from pipeline.engines.torch.captured_steps import SHORTEST, CapturedSteps, Recorder
from pipeline.engines.torch.cuda import CudaRecorder
from pipeline.engines.torch.device import held_bytes, release_memory, set_tf32
from pipeline.engines.torch.scoring import CACHE_NAMES as CACHE_NAMES, PrefixScorer
from pipeline.engines.torch.slots import MIXTURES, TorchSlots, takes_slots
from pipeline.errors import RunError, UnsupportedError
from pipeline.generation.options import NOT_FINITE, draws_of, likeliest
from pipeline.models.model import Model
from pipeline.models.transformers_folder import load_transformers


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class TorchDecoder(Decoder):
    def __init__(self, model: Model, target: Target, tf32: bool, cuda_graphs: bool | None = None) -> None:
        """With `cuda_graphs` left at None, they are used if the device and the model allow it."""
        torch.set_num_threads(target.threads)
        self.threads, self._device, self._tf32 = torch.get_num_threads(), target.device.to_torch(), tf32
        # Casting afterwards would also round the rotary frequencies, which transformers keeps in fp32.
        module = load_transformers(model, HALF_TYPES.get(target.precision, torch.float32)).module
        self._accepted = inspect.signature(module.forward).parameters
        self._module: Any = module.to(self._device)
        can_capture = takes_slots(module) and getattr(module.config, "model_type", None) not in MIXTURES
        if cuda_graphs and not can_capture:
            raise UnsupportedError(
                f"{model.name} cannot decode in a CUDA graph, which needs continuous batching and no mixture of "
                "experts. Remove engine.options.cuda_graphs."
            )
        recorder = recorder_for(self._device) if can_capture and cuda_graphs is not False else None
        self._captured = CapturedSteps(recorder, is_required=bool(cuda_graphs)) if recorder else None
        #: Kept from one request to the next, and with it the graphs.
        self._static = TorchSlots(self._module, tf32, self._captured) if recorder else None

    @property
    def compile_s(self) -> float | None:  # type: ignore[override]
        return self._captured.capture_s if self._captured else None

    def stream(self, request: Request) -> Steps:
        return _through_slots(self._static, request) if self._static else self._with_own_cache(request)

    def _with_own_cache(self, request: Request) -> Steps:
        if self._device.type == "cuda":
            set_tf32(self._tf32)
        lengths = torch.tensor([len(prompt) for prompt in request.prompts], device=self._device)
        width = max(map(len, request.prompts))
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in request.prompts], device=self._device)
        # Padding goes on the left, and a row's positions count from its first real token.
        positions = torch.arange(width + request.count, device=self._device) - (width - lengths)[:, None]
        mask, positions = (positions >= 0).long(), positions.clamp(min=0)
        cache: dict[str, Any] = {}
        for end in range(width, width + request.count):
            logits, cache = self._forward(ids, mask[:, :end], positions[:, :end], cache)
            if request.choose:
                tokens = [request.choose(row, each) for row, each in enumerate(logits.float().cpu().numpy())]
                new = torch.tensor(tokens, device=self._device)
            else:
                best, new = logits.max(dim=-1)
                if not best.isfinite().all():
                    raise RunError(NOT_FINITE)
            ids = torch.cat([ids, new[:, None]], dim=1)
            yield dict(enumerate(new.tolist()))

    def slots(self) -> TorchSlots | None:
        return self._static or (TorchSlots(self._module, self._tf32) if takes_slots(self._module) else None)

    def score(self, prompts: Sequence[Ids], replies: Candidates) -> list[list[float]]:
        if self._device.type == "cuda":
            set_tf32(self._tf32)
        if self._static:
            self._static.resize(0, 0, [])
        table = Likelihoods(prompts, replies)
        if self._scorer is None or table.longest > self._scorer.most_tokens:
            return super().score(prompts, replies)
        self._scorer.read(table)
        return table.totals()

    def device_bytes(self) -> int | None:
        return held_bytes(self._device)

    def close(self) -> None:
        if self._captured:
            self._captured.close()
        self._scorer = self._static = self._captured = None
        del self._module
        release_memory(self._device)

    @cached_property
    def _scorer(self) -> PrefixScorer | None:
        scorer = PrefixScorer(self._module)
        return scorer if scorer.suits() else None

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Any) -> tuple[Any, Any]:
        optional = {"position_ids": positions, "logits_to_keep": 1}
        given = {name: value for name, value in optional.items() if name in self._accepted}
        step = {"next_sequence_length": 1 if cache else None, "is_first_iteration": not cache}
        with torch.inference_mode():
            # The hook through which `generate` lets each architecture feed its own cache.
            inputs = self._module.prepare_inputs_for_generation(
                ids, attention_mask=mask, use_cache=True, **step, **given, **cache
            )
            result = self._module(**inputs, return_dict=True)
        return result.logits[:, -1], {name: value for name, value in result.items() if name in CACHE_NAMES}


def _through_slots(slots: TorchSlots, request: Request) -> Steps:
    """All prompts in one step, and then the rows in step."""
    feeds, choose = [(list(prompt), 0) for prompt in request.prompts], request.choose
    draws = [draws_of(choose, row) for row in range(len(feeds))]
    # Rounded up, so that the next request is likely to find its graphs.
    slots.resize(len(feeds), batch_bucket(max(SHORTEST, max(map(len, request.prompts)) + request.count)), [])
    for made in range(request.count):
        outputs = slots.forward(
            [
                Feed(*feed, True, not choose, draw(made) if draw else None)
                for feed, draw in zip(feeds, draws, strict=True)
            ]
        )
        tokens = [
            each if isinstance(each, int) else choose(row, each) if choose else likeliest(each)
            for row, each in enumerate(outputs)
        ]
        feeds = [([token], start + len(fed)) for token, (fed, start) in zip(tokens, feeds, strict=True)]
        yield dict(enumerate(tokens))
