"""SmoothQuant for an ONNX graph's matrix products: it computes the same, and loses less at int8.

All channels of an activation share one scale, so a few large ones leave the rest almost no levels. Those are divided
before a layer reads them, and multiplied again in that layer's weights.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipeline.build.quantise.activations import Probe
from pipeline.build.quantise.layers import attribute, insert_before, unshared_weights, weighted_layers

#: Channels are cut down to this quantile of their peaks. None is raised, as SmoothQuant's own formula would do: one
#: that these rows leave quiet may be busy on others.
USUAL_PEAK = 0.9
#: Dividing takes an operator of its own, which is spent only on a peak of so many times the usual one.
WORTHWHILE_PEAK = 2.5


def smoothing_scales(model: onnx.ModelProto, probe: Probe) -> dict[str, np.ndarray]:
    """What to divide each channel by, for the activations that have outliers."""
    found = probe.summaries(model, list(_readers(model)), lambda x: np.abs(x).reshape(-1, x.shape[-1]).max(axis=0))
    scales = {}
    for name, each in found.items():
        peaks = np.max(each, axis=0)
        if peaks.max() > WORTHWHILE_PEAK * (usual := np.quantile(peaks, USUAL_PEAK, method="lower")) > 0:
            scales[name] = np.maximum(peaks / usual, 1).astype(np.float32)
    return scales


def smooth(model: onnx.ModelProto, scales: Mapping[str, np.ndarray], kept: Collection[str]) -> None:
    """Change `model` in place. The layers in `kept` stay in float, and so have no use for it."""
    weights, added = {tensor.name: tensor for tensor in model.graph.initializer}, {}
    for name, layers in _readers(model).items():
        if name not in scales or not (readers := [layer for layer in layers if layer.name not in kept]):
            continue
        smoothed, factors = f"{name}/smoothed", f"{name}/factors"
        model.graph.initializer.append(numpy_helper.from_array(1 / scales[name], factors))
        added[readers[0].name] = [helper.make_node("Mul", [name, factors], [smoothed], name=smoothed)]
        for layer in readers:
            weight = weights[layer.input[1]]
            by_input = scales[name] if attribute(layer, "transB", 0) else scales[name][:, None]
            weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * by_input, weight.name))
            layer.input[0] = smoothed
    insert_before(model, added)


def _readers(model: onnx.ModelProto) -> dict[str, list[onnx.NodeProto]]:
    """The layers that read each activation, as far as their weights can be changed."""
    readers, unshared = defaultdict(list), unshared_weights(model)
    for layer in weighted_layers(model, with_convolutions=False):
        if layer.input[1] in unshared and not attribute(layer, "transA", 0):
            readers[layer.input[0]].append(layer)
    return readers
