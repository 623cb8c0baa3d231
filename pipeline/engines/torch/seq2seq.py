"""Generation on any of transformers' encoder-decoder models, with its own cache."""

from typing import Any

import torch

from pipeline.engines.base import Target
from pipeline.engines.seq2seq import Decoding, Integers, Seq2SeqDecoder, Sources, padded
from pipeline.engines.torch.arrays import HALF_TYPES
from pipeline.engines.torch.decoder import CACHE_NAMES
from pipeline.engines.torch.device import held_bytes, release_memory, set_tf32
from pipeline.generation.logits import Logits
from pipeline.models.model import Model
from pipeline.models.transformers_folder import load_transformers


class TorchSeq2Seq(Seq2SeqDecoder):
    def __init__(self, model: Model, start_id: int, target: Target, tf32: bool) -> None:
        super().__init__(start_id)
        torch.set_num_threads(target.threads)
        self.threads, self._device, self._tf32 = torch.get_num_threads(), target.device.to_torch(), tf32
        module = load_transformers(model, HALF_TYPES.get(target.precision, torch.float32)).module
        self._module: Any = module.to(self._device)

    @torch.inference_mode()
    def start(self, sources: Sources, count: int) -> Decoding:
        if self._device.type == "cuda":
            set_tf32(self._tf32)
        arrays = padded(sources, getattr(self._module.config, "pad_token_id", None) or 0)
        ids, mask = (torch.from_numpy(each).to(self._device, torch.int64) for each in arrays)
        encoded = self._module.get_encoder()(input_ids=ids, attention_mask=mask, return_dict=True)
        return _TorchDecoding(self._module, encoded, mask)

    def device_bytes(self) -> int | None:
        return held_bytes(self._device)

    def close(self) -> None:
        del self._module
        release_memory(self._device)


class _TorchDecoding(Decoding):
    """transformers has no axis for beams: each is a row, with its own copy of the source."""

    def __init__(self, module: Any, encoded: Any, mask: torch.Tensor) -> None:
        self._module, self._encoded, self._mask = module, encoded, mask
        self._ids, self._beams = mask[:, :0], 1
        self._cache: dict[str, Any] = {}

    @torch.inference_mode()
    def step(self, tokens: Integers) -> Logits:
        self._ids = torch.cat([self._ids, torch.from_numpy(tokens).to(self._ids.device).view(-1, 1)], dim=1)
        step = {"next_sequence_length": 1 if self._cache else None, "is_first_iteration": not self._cache}
        inputs = self._module.prepare_inputs_for_generation(
            self._ids, encoder_outputs=self._encoded, attention_mask=self._mask, use_cache=True, **step, **self._cache
        )
        result = self._module(**inputs, return_dict=True)
        self._cache = {name: value for name, value in result.items() if name in CACHE_NAMES}
        logits: Logits = result.logits[:, -1].float().cpu().numpy().reshape(*tokens.shape, -1)
        return logits

    @torch.inference_mode()
    def keep(self, rows: Integers, beams: Integers) -> None:
        kept = torch.from_numpy((rows[:, None] * self._beams + beams).ravel()).to(self._ids.device)
        same_sources = beams.shape[1] == self._beams and rows.tolist() == list(range(len(self._ids) // self._beams))
        self._ids, self._beams = self._ids[kept], beams.shape[1]
        for cache in self._cache.values():
            (getattr(cache, "self_attention_cache", cache) if same_sources else cache).reorder_cache(kept)
        if not same_sources:
            self._encoded["last_hidden_state"], self._mask = self._encoded.last_hidden_state[kept], self._mask[kept]
