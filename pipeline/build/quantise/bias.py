"""Bias correction: rounding a filter moves its mean output, and its bias can take that back at no cost."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.build.quantise.activations import Probe
from pipeline.build.quantise.layers import attribute, rounded, unshared_weights, weighted_layers


def corrected_biases(model: onnx.ModelProto, levels: int, probe: Probe) -> dict[str, np.ndarray]:
    """For each convolution that has a bias, by the layer's name, the one that suits its rounded weights."""
    weights, unshared = {tensor.name: tensor for tensor in model.graph.initializer}, unshared_weights(model)
    every = weighted_layers(model, with_convolutions=True)
    layers = [layer for layer in every if layer.op_type == "Conv" and unshared.intersection(layer.input[2:])]
    means = probe.summaries(model, [layer.input[0] for layer in layers], lambda x: x.mean((0, *range(2, x.ndim))))
    biases = {}
    for layer in (layer for layer in layers if layer.input[0] in means):
        weight, bias = (numpy_helper.to_array(weights[name]) for name in layer.input[1:])
        steps, scale = rounded(weight, 0, levels)
        groups, channels = attribute(layer, "group", 1), weight.shape[1]
        errors = (steps * scale - weight).reshape(groups, len(weight) // groups, channels, -1).sum(axis=3)
        shifts = errors @ np.mean(means[layer.input[0]], axis=0).reshape(groups, channels, 1)
        biases[layer.name] = (bias - shifts.ravel()).astype(np.float32)
    return biases


def set_biases(model: onnx.ModelProto, biases: Mapping[str, np.ndarray], kept: Collection[str]) -> None:
    """Change `model` in place. The layers in `kept` are not rounded, and so keep theirs."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for layer in model.graph.node:
        if layer.name in biases and layer.name not in kept:
            weights[layer.input[2]].CopyFrom(numpy_helper.from_array(biases[layer.name], layer.input[2]))
