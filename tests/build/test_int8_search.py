"""What is done when plain int8 misses the gate. The right answers are NumPy's, or the float graph's in ONNX Runtime."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, strategies as st

from pipeline import GraphBuilder, RequestError, read_model
from pipeline.build.quantise import search
from pipeline.build.quantise.layers import load_graph
from pipeline.build.quantise.sensitivity import worst_first
from pipeline.build.quantise.smoothing import smooth
from pipeline.models.onnx_file import describe_onnx
from tests.makers import cosines, predict, save_onnx, write

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((32, 128), dtype=np.float32)
WEIGHTS = {f"w{n}": RANDOM.standard_normal((128, 128), dtype=np.float32) / 11 for n in range(4)}
SIGNATURE = "n (float[N,128] x) => (float[N,128] y)"


def build(path, engine="onnxruntime", **settings):
    return GraphBuilder(engine).use_cpu().with_config({"precision": "int8", **settings}).build(read_model(path))


def answer(built, x=X):
    with built.open() as graph:
        return graph.run({"x": x})["y"]


def bare(model, x):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


def with_an_outlier():
    """The third layer is fed one huge channel, which it scales down again."""
    boost = np.where(np.arange(128), 1, 1000).astype(np.float32)
    weights = {**WEIGHTS, "w2": WEIGHTS["w2"] / boost[:, None], "boost": boost}
    body = "a = MatMul(x, w0) b = MatMul(a, w1) c = Mul(b, boost) d = MatMul(c, w2) y = MatMul(d, w3)"
    return save_onnx(Path("outlier.onnx"), f"{SIGNATURE} {{ {body} }}", weights)


def with_an_offset():
    """All of the third layer's channels carry a large offset, which its weights cancel. No scaling can help."""
    weights = {**WEIGHTS, "w2": WEIGHTS["w2"] - WEIGHTS["w2"].mean(axis=0), "offset": np.full(128, 300, np.float32)}
    body = "a = MatMul(x, w0) b = MatMul(a, w1) c = Add(b, offset) d = MatMul(c, w2) y = MatMul(d, w3)"
    return save_onnx(Path("offset.onnx"), f"{SIGNATURE} {{ {body} }}", weights)


def test_an_outlier_channel_is_smoothed_and_every_layer_stays_int8():
    path = with_an_outlier()
    plain, smoothed = build(path, parity={"min_cosine": -1}), build(path)
    assert "adjustment" not in plain.notes["int8"] and plain.parity.cosine < 0.9
    assert (smoothed.notes["int8"]["adjustment"], smoothed.notes["int8"]["float_layers"]) == ("smoothing", [])
    assert describe_onnx(smoothed.model.path).operators["MatMulInteger"] == 4
    assert cosines(answer(smoothed), bare(path, X)).mean() > 0.99
    assert build(path).cache_hit


def test_the_layer_that_smoothing_cannot_save_is_kept_in_float():
    rescued = build(path := with_an_offset())
    assert rescued.notes["int8"]["float_layers"] == ["MatMul_3"]
    operators = describe_onnx(rescued.model.path).operators
    assert (operators["MatMulInteger"], operators["MatMul"]) == (3, 1)
    assert cosines(answer(rescued), bare(path, X)).mean() > 0.99
    assert build(path).cache_hit


@pytest.mark.parametrize("kept", [(), ("Gemm_1",)])
def test_smoothing_changes_no_answer(kept):
    """With a transposed weight, one that two layers share, and one that a branch reads too."""
    body = """a = MatMul(x, w0) b = Gemm<transB=1>(x, w1) c = MatMul(x, w2) d = MatMul(c, w2) e = MatMul(x, w3)
        on = Constant<value=bool {1}>()
        f = If(on) <then_branch = t () => (float[N,128] p) { p = MatMul(a, w3) },
                    else_branch = u () => (float[N,128] q) { q = Identity(a) }>
        y = Sum(b, d, e, f)"""
    model = load_graph(path := save_onnx(Path("mixed.onnx"), f"{SIGNATURE} {{ {body} }}", WEIGHTS))
    smooth(model, dict.fromkeys("xc", RANDOM.uniform(1, 50, 128).astype(np.float32)), kept)
    assert sum(node.input[0] == "x/smoothed" for node in model.graph.node if node.input) == 2 - len(kept)
    np.testing.assert_allclose(bare(model.SerializeToString(), X), bare(path, X), atol=1e-4)


@given(st.lists(st.integers(0, 10**6), max_size=70))
def test_bisection_gives_every_layer_once_and_the_worst_first(harms):
    order = list(worst_first(len(harms), lambda layers: (-sum(harms[n] for n in layers), 0)))
    assert sorted(order) == list(range(len(harms)))
    assert [harms[n] for n in order] == sorted(harms, reverse=True)


def test_one_bad_layer_among_many_takes_few_trials():
    tried = []
    first = next(worst_first(256, lambda layers: tried.append(layers) or (-len(layers) - 999 * (77 in layers), 0)))
    assert first == 77 and len(tried) == 16


@pytest.fixture
def convolutions(monkeypatch):
    """Five in a row, one of them in groups, on inputs that are far from 0. And rows for them."""
    monkeypatch.setattr(search, "int8_overflows", lambda _: True)
    random, weights, body = np.random.default_rng(1), {}, ""
    for n, (read, made) in enumerate(zip("xabcd", "abcdy", strict=True)):
        filters = random.standard_normal((16, 4 if n == 2 else 16, 3, 3), dtype=np.float32)
        # One large weight leaves the others few levels.
        filters[:, 0, 0, 0] = 30
        weights |= {f"w{n}": filters / 30, f"b{n}": np.full(16, 0.1, np.float32)}
        body += f"{made} = Conv<group={4 if n == 2 else 1}>({read}, w{n}, b{n}) "
    path = save_onnx(Path("conv.onnx"), f"n (float[N,16,12,12] x) => (float[N,16,2,2] y) {{ {body} }}", weights)
    return path, random.normal(3, 1, (40, 1, 16, 12, 12)).astype(np.float32)


def test_bias_correction_cuts_the_error_with_the_same_operators(convolutions):
    path, rows = convolutions
    settings, unseen = {"samples": [{"x": row} for row in rows[:32]]}, rows[32:, 0]
    plain = build(path, **settings, parity={"min_cosine": -1})
    corrected = build(path, **settings, parity={"min_cosine": plain.parity.cosine + 1e-9})
    assert (corrected.notes["int8"]["adjustment"], corrected.notes["int8"]["float_layers"]) == ("bias correction", [])
    assert describe_onnx(corrected.model.path).operators == describe_onnx(plain.model.path).operators
    before, after = (np.square(answer(each, unseen) - bare(path, unseen)).mean() for each in (plain, corrected))
    assert after < before / 3


def test_a_convolution_that_is_kept_in_float_runs_in_float(convolutions, monkeypatch):
    """Left to itself, ONNX Runtime rounds one that lies between two int8 layers."""
    path, rows = convolutions
    monkeypatch.setattr(search._Search, "afresh", lambda self: self._made(["Conv_1", "Conv_3"], is_adjusted=True))
    built = build(path, samples=[{"x": row} for row in rows], parity={"min_cosine": -1})
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimised.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(built.model.path, options, providers=["CPUExecutionProvider"])
    ran = Counter(node.op_type for node in onnx.load("optimised.onnx", load_external_data=False).graph.node)
    assert (ran["QLinearConv"], ran["Conv"]) == (3, 2)


def test_a_job_that_was_interrupted_on_an_unadjusted_build_goes_on_with_it(monkeypatch, empty_cache):
    """The first release kept the outlier's layer in float."""
    path, lines = with_an_outlier(), [",".join(map(str, row)) for row in X]
    write("rows.csv", "\n".join([",".join(f"c{n}" for n in range(128)), *lines, "x" + lines[0]]))
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", 16)
    job = (path, "rows.csv", "precision=int8")
    with monkeypatch.context() as released, pytest.raises(RequestError, match="Row 33"):
        released.setattr(search._Search, "afresh", lambda self: self._made(["MatMul_3"], is_adjusted=False))
        predict(*job)
    shutil.rmtree(empty_cache)
    _, resumed = predict(*job, "job.on_error=skip")
    assert (resumed.metrics.rows_resumed, resumed.build.int8.float_layers) == (32, ["MatMul_3"])
    assert predict(*job, "job.on_error=skip")[1].build.int8.float_layers == []
