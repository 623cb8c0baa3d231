"""SmoothQuant for T5 and BART's kin: rescale a module so that it computes the same, and loses far less at int8.

A few channels of their activations are far above the rest, so a token's 255 levels leave the others almost none. Each
channel is divided where it is made, and multiplied again in the weights that read it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pipeline.generation.vocabulary import passages, vocabulary_of
from pipeline.models.model import Model

#: A norm or a linear layer, and the linear layers that its channels reach in proportion.
Group = tuple[Any, list[Any]]

#: From the end of each passage. The gate reads their beginnings.
CALIBRATION_TOKENS = 32
#: Of a layer's largest value. A channel that these passages hardly use may be busy on other text.
QUIETEST = 1e-3


@torch.no_grad()
def smooth(module: Any, model: Model, scales_inputs: bool = False) -> None:
    """Change `module`, which was loaded from `model`, in place.

    Some channels cannot be divided where they are made, since they also feed a residual or come from a GELU. They are
    smoothed only for a caller that `scales_inputs`: it must multiply a linear layer's input by its `input_scales`.
    """
    # The embeddings may be the same tensor.
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.clone())
    every = _bart_groups(module) if hasattr(module, "final_logits_bias") else _t5_groups(module)
    groups = [(maker, readers) for maker, readers in every if maker is not None or scales_inputs]
    peaks = _input_peaks(module, model, [readers[0] for _, readers in groups])
    for (maker, readers), peak in zip(groups, peaks, strict=True):
        weight_peak = torch.stack([reader.weight.abs().amax(dim=0) for reader in readers]).amax(dim=0)
        scales = (_floored(peak) / _floored(weight_peak)).sqrt()
        for reader in readers:
            reader.weight *= scales
        if maker is None:
            shared = (1 / scales).numpy()
            for reader in readers:
                reader.input_scales = shared
            continue
        maker.weight /= scales[:, None] if maker.weight.ndim == 2 else scales
        if getattr(maker, "bias", None) is not None:
            maker.bias /= scales


def _bart_groups(module: Any) -> Iterator[Group]:
    encoder, decoder = module.model.encoder, module.model.decoder
    across = [linear for layer in decoder.layers for linear in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)]
    for stack, readers in ((encoder, across), (decoder, [module.lm_head])):
        yield getattr(stack, "layer_norm", stack.layers[-1].final_layer_norm), readers
    for layer in (*encoder.layers, *decoder.layers):
        own = layer.self_attn
        yield None, [own.q_proj, own.k_proj, own.v_proj]
        yield own.v_proj, [own.out_proj]
        if source := getattr(layer, "encoder_attn", None):
            yield None, [source.q_proj]
            yield source.v_proj, [source.out_proj]
        yield None, [layer.fc1]
        yield None, [layer.fc2]


def _t5_groups(module: Any) -> Iterator[Group]:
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
    texts = [words.encode(text, add_special=True) for text in passages()]
    length, first = min(CALIBRATION_TOKENS, *map(len, texts)), words.opening_ids()
    ids = torch.tensor([[*first, *text[len(first) - length :]] for text in texts])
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
