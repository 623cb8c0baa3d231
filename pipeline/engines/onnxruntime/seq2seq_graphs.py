"""An encoder-decoder model as two ONNX graphs, written from its weights.

The encoder gives the keys and values that the decoder attends to. The beams of a row share those, as several queries.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.engines.converters import finite_module
from pipeline.engines.onnxruntime.graph_writer import GraphWriter
from pipeline.engines.onnxruntime.seq2seq_parts import Attention, FeedForward, Parts, Stack, parts_of
from pipeline.engines.smoothing import smooth
from pipeline.errors import UnsupportedError
from pipeline.models.model import Model

GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
ACTIVATIONS = (*GELUS, "relu", "silu", "swish")
SWAP_HEADS = [0, 2, 1, 3]


def write_graphs(model: Model, precision: str, weight_levels: int, encoder: Path, decoder: Path) -> None:
    module = finite_module(model)
    if precision == "int8":
        smooth(module, model, scales_inputs=True)
    parts = parts_of(module)
    if (activation := parts.encoder.activation) not in ACTIVATIONS:
        raise UnsupportedError(
            f"{model.name} has the activation {activation}, and onnxruntime generates only with "
            f"{', '.join(ACTIVATIONS)}. Use engine=torch."
        )
    _StackWriter(GraphWriter(precision, weight_levels), parts.encoder).encoder(parts.decoder).save(encoder)
    _StackWriter(GraphWriter(precision, weight_levels), parts.decoder).decoder(parts).save(decoder)


class _StackWriter:
    def __init__(self, graph: GraphWriter, stack: Stack) -> None:
        self._graph, self._op, self._stack = graph, graph.op, stack
        self._scaled: dict[tuple[str, int], str] = {}
        self._mask = graph.cast(graph.input("mask", ["rows", 1, 1, "source"], np.float32), graph.dtype)

    def encoder(self, decoder: Stack) -> GraphWriter:
        graph = self._graph
        positions = graph.input("positions", ["source"], np.int64)
        states = self._embedded(graph.input("tokens", ["rows", "source"], np.int64), positions)
        bias = self._distance_bias(positions, positions)
        bias = self._op("Add", bias, self._mask) if bias else self._mask

        def attend(attention: Attention, normed: str) -> str:
            keys, values = (self._by_head(normed, each, attention) for each in (attention.key, attention.value))
            return self._attended(attention, keys, values, bias, normed)

        for layer in self._stack.layers:
            states = self._block(states, layer.own.norm, partial(attend, layer.own))
            states = self._block(states, layer.feed_forward.norm, partial(self._fed_forward, layer.feed_forward))
        states = self._norm(states, self._stack.final_norm)
        for number, layer in enumerate(decoder.layers):
            assert layer.source
            for kind in ("key", "value"):
                value = self._by_head(states, getattr(layer.source, kind), layer.source)
                graph.output(f"source_{kind}_{number}", value, _shape("rows", "source", layer.source))
        return graph

    def decoder(self, parts: Parts) -> GraphWriter:
        """From each beam's next token and the cache so far, to the logits and the longer cache."""
        graph, op = self._graph, self._op
        tokens = graph.input("tokens", ["rows", "beams"], np.int64)
        positions = graph.input("positions", ["all"], np.int64)
        newest = op("Gather", positions, np.array([-1]))
        states, bias = self._embedded(tokens, newest), self._distance_bias(newest, positions)
        joined = op("Concat", op("Shape", tokens), np.array([-1]), axis=0)

        def attend_to_itself(attention: Attention, number: int, normed: str) -> str:
            by_head, cache = np.array([-1, attention.heads, 1, attention.width]), []
            for kind in ("key", "value"):
                past = graph.input(f"past_{kind}_{number}", _shape("replies", "past", attention))
                new = op("Reshape", self._linear(normed, getattr(attention, kind)), by_head)
                op("Concat", past, new, axis=2)
                cache.append(graph.last_as_output(f"present_{kind}_{number}", _shape("replies", "all", attention)))
            query = op("Reshape", self._linear(normed, attention.query, attention.scale), by_head)
            return self._linear(op("Reshape", self._mixed(query, cache[0], cache[1], bias), joined), attention.out)

        for number, layer in enumerate(self._stack.layers):
            assert layer.source
            states = self._block(states, layer.own.norm, partial(attend_to_itself, layer.own, number))
            shape = _shape("rows", "source", layer.source)
            keys, values = (graph.input(f"source_{kind}_{number}", shape) for kind in ("key", "value"))
            attend = partial(self._attended, layer.source, keys, values, self._mask)
            states = self._block(states, layer.source.norm, attend)
            states = self._block(states, layer.feed_forward.norm, partial(self._fed_forward, layer.feed_forward))
        logits = graph.linear(self._norm(states, self._stack.final_norm), parts.head, parts.head_bias)
        logits = logits if graph.dtype == np.float32 else graph.cast(logits, np.float32)
        graph.output("logits", logits, ["rows", "beams", len(parts.head)], np.float32)
        return graph

    def _embedded(self, tokens: str, positions: str) -> str:
        op, stack = self._op, self._stack
        states = op("Gather", stack.embeddings, tokens)
        if stack.positions is not None:
            states = op("Add", states, op("Gather", stack.positions, positions))
        return self._norm(states, stack.embedding_norm)

    def _distance_bias(self, queries: str, keys: str) -> str | None:
        if (table := self._stack.distances) is None:
            return None
        op, furthest = self._op, table.shape[1] // 2
        places = op("Sub", op("Add", keys, np.array(furthest)), op("Unsqueeze", queries, np.array([1])))
        return op("Gather", table, op("Clip", places, np.array(0), np.array(2 * furthest)), axis=1)

    def _block(self, states: str, norm: Any, body: Callable[[str], str]) -> str:
        if self._stack.norms_first:
            return self._op("Add", states, body(self._norm(states, norm)))
        return self._norm(self._op("Add", states, body(states)), norm)

    def _attended(self, attention: Attention, keys: str, values: str, bias: str, states: str) -> str:
        mixed = self._mixed(self._by_head(states, attention.query, attention, attention.scale), keys, values, bias)
        joined = self._op("Reshape", self._op("Transpose", mixed, perm=SWAP_HEADS), np.array([0, 0, -1]))
        return self._linear(joined, attention.out)

    def _mixed(self, queries: str, keys: str, values: str, bias: str | None) -> str:
        op = self._op
        scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2]))
        return op("MatMul", op("Softmax", op("Add", scores, bias) if bias else scores), values)

    def _by_head(self, states: str, linear: Any, attention: Attention, scale: float = 1) -> str:
        shape = np.array([0, 0, attention.heads, attention.width])
        return self._op("Transpose", self._op("Reshape", self._linear(states, linear, scale), shape), perm=SWAP_HEADS)

    def _fed_forward(self, block: FeedForward, states: str) -> str:
        op, activation, inner = self._op, self._stack.activation, self._linear(states, block.inner)
        if activation in GELUS:
            inner = op("Gelu", inner, approximate=GELUS[activation])
        else:
            inner = op("Relu", inner) if activation == "relu" else op("Mul", inner, op("Sigmoid", inner))
        return self._linear(op("Mul", inner, self._linear(states, block.gate)) if block.gate else inner, block.out)

    def _linear(self, value: str, linear: Any, scale: float = 1) -> str:
        if (scales := getattr(linear, "input_scales", None)) is not None:
            # Layers that share their input also share its quantised form.
            if (key := (value, id(scales))) not in self._scaled:
                self._scaled[key] = self._op("Mul", value, scales)
            value = self._scaled[key]
        bias = None if linear.bias is None else _array(linear.bias) * scale
        return self._graph.linear(value, _array(linear.weight) * scale, bias)

    def _norm(self, value: str, norm: Any) -> str:
        if norm is None:
            return value
        if hasattr(norm, "variance_epsilon"):
            return self._op("SimplifiedLayerNormalization", value, _array(norm.weight), epsilon=norm.variance_epsilon)
        return self._op("LayerNormalization", value, _array(norm.weight), _array(norm.bias), epsilon=norm.eps)


def _array(parameter: Any) -> Any:
    return parameter.detach().numpy()


def _shape(rows: str, positions: str, attention: Attention) -> list[int | str]:
    return [rows, attention.heads, positions, attention.width]
