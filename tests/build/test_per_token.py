import numpy as np
import onnx
import onnxruntime

from pipeline.build.quantise.per_token import scale_per_token
from pipeline.build.quantise.quantiser import quantise
from pipeline.build.quantise.recipe import Int8Recipe


def test_one_large_token_does_not_round_the_others_away(tmp_path):
    random = np.random.default_rng(0)
    weight, tokens = random.normal(size=(32, 32)).astype("f"), random.normal(size=(2, 4, 32)).astype("f")
    tokens[0, 0] *= 1000
    tokens[1, 3] = 0
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> net (float[N, T, 32] x) => (float[N, T, 32] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    quantise(model, path := tmp_path / "int8.onnx", Int8Recipe("dynamic", True), [])

    def error():
        (found,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": tokens})
        return np.linalg.norm((found - tokens @ weight)[1]) / np.linalg.norm((tokens @ weight)[1])

    assert error() > 0.5
    scale_per_token(path)
    assert error() < 0.03
