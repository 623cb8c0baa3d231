"""Which layers lose most to int8? Measured at the model's answer, on one graph that can round any range of them."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipeline.build.parity import compare
from pipeline.build.quantise.layers import load_graph, rounded_weight, weighted_layers
from pipeline.build.quantise.quantiser import Quantiser
from pipeline.build.quantise.smoothing import smooth

SWITCHES = "rounded_layers"
#: A convolution's error in one row is already a sum over thousands of positions.
RANKING_ROWS, RANKING_IMAGES = 8, 3
#: Halving a range of no more layers than this would take as many trials as trying each.
FEW_LAYERS = 4

#: How well the answers hold when these layers are rounded. Lower is worse.
Fidelity = Callable[[range], tuple[float, float]]


@contextmanager
def trials(quantiser: Quantiser, is_adjusted: bool) -> Iterator[tuple[list[str], Fidelity]]:
    """The layers' names in the graph's order, and a function that tries some of them.

    Without the adjustment, each layer's figure is the one by which the first release ranked it.
    """
    recipe = quantiser.recipe
    probe = quantiser.probe(RANKING_IMAGES if is_adjusted and recipe.is_calibrated else RANKING_ROWS)
    model = load_graph(probe.reference.model.path)
    if is_adjusted and not recipe.is_calibrated:
        smooth(model, quantiser.scales, ())
    biases = quantiser.biases if is_adjusted and recipe.is_calibrated else {}
    layers = weighted_layers(model, with_convolutions=recipe.is_calibrated)
    names = [layer.name for layer in layers]
    switches = [f"{SWITCHES}/{number}" for number in range(len(layers))]
    model.graph.input.extend(helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, []) for name in switches)
    for layer, switch in zip(layers, switches, strict=True):
        layer.CopyFrom(_switched(model, layer, switch, recipe.levels, biases))
    with probe.opened(model) as run:

        def answers(rounded: range) -> list[dict[str, np.ndarray]]:
            positions = {name: np.array(number in rounded) for number, name in enumerate(switches)}
            return probe.answers(lambda feeds: run(feeds | positions))

        def fidelity(rounded: range) -> tuple[float, float]:
            parity = compare(exact, answers(rounded), probe.samples.origin)
            return parity.cosine, -parity.max_error

        exact = answers(range(0))
        yield names, fidelity


def worst_first(count: int, fidelity: Fidelity) -> Iterator[int]:
    """The layers' positions, by bisection: no layer is worse than its range, so the worst range is split first."""
    known = [((0.0, 0.0), 0, count)] if count else []
    while known:
        _, start, stop = heapq.heappop(known)
        if stop - start == 1:
            yield start
            continue
        cuts = list(range(start, stop + 1)) if stop - start <= FEW_LAYERS else [start, (start + stop) // 2, stop]
        for part in map(range, cuts, cuts[1:]):
            heapq.heappush(known, (fidelity(part), part.start, part.stop))


def _switched(
    model: onnx.ModelProto, layer: onnx.NodeProto, switch: str, levels: int, biases: Mapping[str, np.ndarray]
) -> onnx.NodeProto:
    """An `If` that runs the layer in float or rounded, so that one which is not being tried costs no more."""
    own = {part: f"{layer.name}/{part}" for part in ("x8", "x_scale", "x_zero", "x", "bias")}
    weight, quantised = rounded_weight(model, layer, levels), [own["x8"], own["x_scale"], own["x_zero"]]
    rounding = [
        weight,
        helper.make_node("DynamicQuantizeLinear", [layer.input[0]], quantised),
        helper.make_node("DequantizeLinear", quantised, [own["x"]]),
    ]
    if layer.name in biases:
        model.graph.initializer.append(numpy_helper.from_array(biases[layer.name], own["bias"]))
    inputs = [own["x"], weight.output[0], *([own["bias"]] if layer.name in biases else layer.input[2:])]

    def branch(side: str, before: list[onnx.NodeProto], inputs: list[str]) -> onnx.GraphProto:
        node = helper.make_node(layer.op_type, inputs, [result := f"{layer.name}/{side}"])
        node.attribute.extend(layer.attribute)
        output = helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)
        return helper.make_graph([*before, node], result, [], [output])

    then, otherwise = branch("int8", rounding, inputs), branch("float", [], list(layer.input))
    return helper.make_node("If", [switch], layer.output, layer.name, then_branch=then, else_branch=otherwise)
