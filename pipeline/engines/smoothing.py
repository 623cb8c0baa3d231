"""SmoothQuant for T5: rescale a module so that it computes the same, and loses far less at int8.

A few channels of T5's activations are far above the rest, most of all before the head, so a token's 255 levels leave
the others almost none. Each channel is divided where it is made, and multiplied again in the weights that read it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pipeline.generation.vocabulary import passages, vocabulary_of
from pipeline.models.model import Model

FAMILIES = ("t5", "mt5")
#: From the end of each passage. The gate reads their beginnings.
CALIBRATION_TOKENS = 32
#: Of a layer's largest value. A channel that these passages hardly use may be busy on other text.
QUIETEST = 1e-3


@torch.no_grad()
def smooth(module: Any, model: Model) -> None:
    """Change `module`, which was loaded from `model`, in place. Other families are left as they are."""
    if module.config.model_type not in FAMILIES:
        return
    # The embeddings may be the same tensor.
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.clone())
    groups = list(_makers_and_readers(module))
    peaks = _input_peaks(module, model, [readers[0] for _, readers in groups])
    for (maker, readers), peak in zip(groups, peaks, strict=True):
        weight_peak = torch.stack([reader.weight.abs().amax(dim=0) for reader in readers]).amax(dim=0)
        scales = (_floored(peak) / _floored(weight_peak)).sqrt()
        maker.weight /= scales[:, None] if maker.weight.ndim == 2 else scales
        for reader in readers:
            reader.weight *= scales


def _makers_and_readers(module: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each norm or linear layer whose channels reach some linear layers in proportion, with those layers."""
    across = [block.layer[1].EncDecAttention for block in module.decoder.block]
    yield module.encoder.final_layer_norm, [linear for each in across for linear in (each.k, each.v)]
    yield module.decoder.final_layer_norm, [module.lm_head]
    for own, *source, last in (block.layer for block in (*module.encoder.block, *module.decoder.block)):
        attention, dense = own.SelfAttention, last.DenseReluDense
        yield own.layer_norm, [attention.q, attention.k, attention.v]
        yield attention.v, [attention.o]
        for layer in source:
            yield layer.layer_norm, [layer.EncDecAttention.q]
            yield layer.EncDecAttention.v, [layer.EncDecAttention.o]
        inner = [dense.wi_0, dense.wi_1] if module.config.is_gated_act else [dense.wi]
        yield last.layer_norm, inner
        if module.config.is_gated_act or module.config.dense_act_fn == "relu":
            yield inner[-1], [dense.wo]


def _input_peaks(module: Any, model: Model, linears: list[Any]) -> list[torch.Tensor]:
    words = vocabulary_of(model)
    texts = [words.encode(text, add_special=True)[-CALIBRATION_TOKENS:] for text in passages()]
    ids = torch.tensor([text[-min(map(len, texts)) :] for text in texts])
    replies = ids.roll(1, dims=1)
    assert words.seq2seq
    replies[:, 0] = words.seq2seq.decoder_start_token_id
    peaks: dict[int, torch.Tensor] = {}

    def note(number: int, _: Any, inputs: tuple[torch.Tensor]) -> None:
        peaks[number] = inputs[0].abs().amax(dim=(0, 1))

    hooks = [linear.register_forward_pre_hook(partial(note, number)) for number, linear in enumerate(linears)]
    module(input_ids=ids, decoder_input_ids=replies, use_cache=False)
    for hook in hooks:
        hook.remove()
    return [peaks[number] for number in range(len(linears))]


def _floored(peaks: torch.Tensor) -> torch.Tensor:
    return peaks.clamp(min=max(float(peaks.max()) * QUIETEST, 1e-12))
