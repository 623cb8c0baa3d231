"""Generation on a transformers model, with its own key-value cache."""

import gc
import inspect
from typing import Any

import torch

from pipeline.engines.base import Target
from pipeline.engines.decoder import Decoder, Request, Steps
from pipeline.engines.torch_arrays import HALF_TYPES
from pipeline.errors import UnsupportedError
from pipeline.models.model import Model
from pipeline.models.transformers_folder import load_transformers


class TorchDecoder(Decoder):
    def __init__(self, model: Model, target: Target, tf32: bool) -> None:
        torch.set_num_threads(target.threads)
        self.threads, self._device, self._tf32 = torch.get_num_threads(), target.device.to_torch(), tf32
        # Casting afterwards would also round the rotary frequencies, which transformers keeps in fp32.
        module = load_transformers(model, HALF_TYPES.get(target.precision, torch.float32)).module
        self._accepted = inspect.signature(module.forward).parameters
        if "past_key_values" not in self._accepted:
            raise UnsupportedError(f"torch cannot generate with {model.name}, which has no key-value cache. Try ggml.")
        self._module = module.to(self._device)

    def stream(self, request: Request) -> Steps:
        if self._device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self._tf32
        lengths = torch.tensor([len(prompt) for prompt in request.prompts], device=self._device)
        width = max(map(len, request.prompts))
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in request.prompts], device=self._device)
        # Padding goes on the left, and a row's positions count from its first real token.
        positions = torch.arange(width + request.count, device=self._device) - (width - lengths)[:, None]
        mask, positions = (positions >= 0).long(), positions.clamp(min=0)
        cache, start = None, 0
        for end in range(width, width + request.count):
            logits, cache = self._forward(ids, mask[:, :end], positions[:, start:end], cache)
            if request.choose:
                tokens = [request.choose(row, each) for row, each in enumerate(logits.float().cpu().numpy())]
                ids = torch.tensor(tokens, device=self._device)[:, None]
            else:
                ids = logits.argmax(dim=-1, keepdim=True)
            start = end
            yield dict(enumerate(ids[:, 0].tolist()))

    def device_bytes(self) -> int | None:
        return torch.mps.driver_allocated_memory() if self._device.type == "mps" else None

    def close(self) -> None:
        del self._module
        if self._device.type in ("cuda", "mps"):
            gc.collect()
            getattr(torch, self._device.type).empty_cache()

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Any) -> tuple[Any, Any]:
        optional = {"position_ids": positions, "logits_to_keep": 1}
        given = {name: value for name, value in optional.items() if name in self._accepted}
        with torch.inference_mode():
            result = self._module(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True, **given)
        return result.logits[:, -1], result.past_key_values
