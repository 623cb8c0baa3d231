from pathlib import Path

import numpy as np
import pytest

from pipeline import GraphBuilder, RequestError, RunError, read_model
from pipeline.build import convert
from pipeline.build.quantise import search
from pipeline.errors import UnsupportedError
from pipeline.tasks.samples import TaskSamples
from tests.makers import affine_onnx, cosines, photo, predict, save_onnx

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((32, 128), dtype=np.float32)
WEIGHTS = {f"w{n}": RANDOM.standard_normal((128, 128), dtype=np.float32) / 11 for n in range(4)}


@pytest.fixture
def touchy():
    """Four layers. The third is fed one huge channel that it ignores, which ruins its int8 scale."""
    boost = np.ones(128, np.float32)
    boost[0] = 1000
    weights = {**WEIGHTS, "w2": WEIGHTS["w2"] * (boost == 1)[:, None], "boost": boost}
    body = "a = MatMul(x, w0) b = MatMul(a, w1) c = Mul(b, boost) d = MatMul(c, w2) y = MatMul(d, w3)"
    return save_onnx(Path("touchy.onnx"), f"n (float[N,128] x) => (float[N,128] y) {{ {body} }}", weights)


def build(path, engine="onnxruntime", **settings):
    return GraphBuilder(engine).use_cpu().with_config(settings).build(read_model(path))


def answer(built):
    with built.open() as graph:
        return graph.run({"x": X})["y"]


def test_a_miss_fails_with_the_figures(touchy):
    with pytest.raises(RunError, match=r"2 layers in float.*mean cosine is 0.99\d+, and parity.min_cosine is 1"):
        build(touchy, precision="int8", parity={"min_cosine": 1})


@pytest.mark.parametrize(("flags", "largest"), [(["avx2"], 64), (["avx512_vnni"], 127)])
def test_the_range_is_reduced_without_vnni(monkeypatch, touchy, flags, largest):
    import onnx

    monkeypatch.setattr(search, "cpu_flags", lambda: flags)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    model = onnx.load(build(touchy, precision="int8", parity={"min_cosine": -1}).model.path)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    # Each channel has a scale of its own, so each reaches the end of the range.
    assert set(np.abs(stored["w0_quantized"]).max(axis=0)) == {largest}


@pytest.mark.slow
def test_a_convolutional_net_is_calibrated_on_other_rows_than_it_is_checked_on(resnet, monkeypatch):
    with pytest.raises(RequestError, match=r"calibrate.*data.path"):
        build(resnet, precision="int8")
    Path("photos").mkdir()
    for seed in range(20):
        photo(seed).save(f"photos/{seed}.png")
    seen = {"calibration": set(), "checks": set()}

    def spied(method):
        real = getattr(TaskSamples, method)

        def spy(*args, **kwargs):
            batches = real(*args, **kwargs)
            seen[method].update(row.tobytes() for feeds in batches for row in feeds["pixel_values"])
            return batches

        return spy

    for method in seen:
        monkeypatch.setattr(TaskSamples, method, spied(method))
    _, record = predict(resnet, "photos", "precision=int8")
    assert (record.build.int8.recipe, record.engine.precision) == ("static", "int8")
    assert (record.build.parity.rows, record.build.parity.agreement) == (10, 1)
    assert (len(seen["calibration"]), seen["calibration"] & seen["checks"]) == (10, set())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_torch_in_half_precision(bert, precision):
    feeds = {name: np.full((2, 9), 1) for name in ("input_ids", "attention_mask", "token_type_ids")}
    half, full = (build(bert, "torch", precision=p).open().run(feeds)["pooler_output"] for p in (precision, "fp32"))
    assert half.dtype == np.float32
    assert 1e-5 < np.abs(half - full).max() < 0.1


def test_the_fp16_graph_for_gpus_keeps_its_interface(touchy):
    convert._to_fp16(touchy, Path("half.onnx"))
    half = build("half.onnx")
    assert (half.target.precision, half.inputs[0].dtype) == ("fp16", "float32")
    assert cosines(answer(half), answer(build(touchy))).min() > 0.9999


@pytest.mark.parametrize(("engine", "precision"), [("onnxruntime", "fp16"), ("onnxruntime", "bf16"), ("torch", "int8")])
def test_what_an_engine_lacks_is_refused(bert, engine, precision):
    with pytest.raises(UnsupportedError, match=f"{engine} cannot run at {precision}.*It has fp32"):
        build(bert, engine, precision=precision)


def test_a_quantised_file_is_never_labelled_fp32(net):
    quantised = build(affine_onnx(net, weight=WEIGHTS["w0"][:4, :3]), precision="int8").model.path
    assert build(quantised).target.precision == "int8"
    with pytest.raises(UnsupportedError, match="already int8"):
        build(quantised, precision="fp32")
