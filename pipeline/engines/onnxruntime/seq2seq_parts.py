"""The encoder-decoder families that have ONNX graphs here, each read from its module into the same few parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.engines.onnxruntime.graph_writer import Weights

#: Of BART's kin, those that normalise before a block and not after it.
NORM_FIRST = ("mbart", "pegasus")


@dataclass(frozen=True)
class Attention:
    """This and the next hold torch's own modules."""

    norm: Any
    query: Any
    key: Any
    value: Any
    out: Any
    heads: int
    #: What the scores are multiplied by.
    scale: float

    @property
    def width(self) -> int:
        return int(self.query.out_features) // self.heads


@dataclass(frozen=True)
class FeedForward:
    norm: Any
    inner: Any
    #: If there is one, it multiplies the activated `inner`.
    gate: Any
    out: Any


@dataclass(frozen=True)
class Layer:
    own: Attention
    #: Only a decoder attends to the source.
    source: Attention | None
    feed_forward: FeedForward


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder."""

    embeddings: Weights
    layers: Sequence[Layer]
    activation: str
    norms_first: bool
    final_norm: Any
    embedding_norm: Any = None
    positions: Weights | None = None
    #: Each head's bias by a key's distance from the query, with 0 in the middle. The ends serve all further ones.
    distances: Weights | None = None


@dataclass(frozen=True)
class Parts:
    encoder: Stack
    decoder: Stack
    head: Weights
    head_bias: Weights | None


@torch.no_grad()
def parts_of(module: Any) -> Parts:
    config, head = module.config, module.lm_head.weight.detach().numpy()
    if hasattr(module, "final_logits_bias"):
        bias = module.final_logits_bias[0].numpy()
        return Parts(_bart(module.model.encoder), _bart(module.model.decoder), head, bias if bias.any() else None)
    is_scaled = config.model_type == "t5" and config.scale_decoder_outputs
    return Parts(_t5(module.encoder), _t5(module.decoder), head * config.d_model**-0.5 if is_scaled else head, None)


def _t5(stack: Any) -> Stack:
    def attention(norm: Any, of: Any) -> Attention:
        return Attention(norm, of.q, of.k, of.v, of.o, of.n_heads, 1.0)

    layers = []
    for own, *source, last in (block.layer for block in stack.block):
        dense = last.DenseReluDense
        inner, gate = (dense.wi_0, dense.wi_1) if stack.config.is_gated_act else (dense.wi, None)
        across = attention(source[0].layer_norm, source[0].EncDecAttention) if source else None
        feed_forward = FeedForward(last.layer_norm, inner, gate, dense.wo)
        layers.append(Layer(attention(own.layer_norm, own.SelfAttention), across, feed_forward))
    first = stack.block[0].layer[0].SelfAttention
    furthest = first.relative_attention_max_distance
    distances = first.compute_bias(1, 2 * furthest + 1, past_seen_tokens=furthest)[0, :, 0].numpy()
    embeddings = stack.embed_tokens.weight.detach().numpy()
    return Stack(embeddings, layers, stack.config.dense_act_fn, True, stack.final_layer_norm, distances=distances)


def _bart(stack: Any) -> Stack:
    def attention(layer: Any, name: str) -> Attention:
        of, norm = getattr(layer, name), getattr(layer, f"{name}_layer_norm")
        return Attention(norm, of.q_proj, of.k_proj, of.v_proj, of.out_proj, of.num_heads, of.scaling)

    layers = [
        Layer(
            attention(layer, "self_attn"),
            attention(layer, "encoder_attn") if hasattr(layer, "encoder_attn") else None,
            FeedForward(layer.final_layer_norm, layer.fc1, None, layer.fc2),
        )
        for layer in stack.layers
    ]
    config, positions = stack.config, stack.embed_positions
    return Stack(
        stack.embed_tokens.weight.detach().numpy() * (config.d_model**0.5 if config.scale_embedding else 1),
        layers,
        config.activation_function,
        config.model_type in NORM_FIRST,
        getattr(stack, "layer_norm", None),
        getattr(stack, "layernorm_embedding", None),
        positions.weight.detach().numpy()[getattr(positions, "offset", 0) :],
    )
