"""An exported model as a run's `model`."""

import re
from pathlib import Path

import numpy as np
import pytest

from pipeline import GraphBuilder, Predictor
from pipeline.errors import RequestError, RunError, UnsupportedError
from tests.chains import chain
from tests.frozen_builds import frozen, resealed
from tests.makers import WEIGHT, affine_onnx, predict, write

EXPORT = Path("export")


def exported(model, *overrides):
    frozen(model, *overrides, to=EXPORT / "data")
    write(EXPORT / "MLmodel", "flavors: {python_function: {data: data}}")


def opened(*overrides):
    return Predictor.open(["model=files", f"model.path={EXPORT}", *overrides])


def test_the_exports_columns_are_the_defaults(net):
    exported(net, "data.inputs.x=[d,c,b,a]", "data.gaps_as_nan=true")
    data = write("in.csv", "a,b,c,d\n1,0,0,0\n,0,0,0\n")
    found, record = predict(EXPORT, data)
    assert np.allclose(found["y"], [WEIGHT[3], [np.nan] * 3], equal_nan=True)
    assert (record.model.name, record.engine.name, record.build.cache_hit) == ("export", "onnxruntime", True)
    assert np.allclose(predict(EXPORT, data, "data.inputs.x=[a,b,c,d]")[0]["y"][0], WEIGHT[0])


def test_what_the_build_fixes_is_refused_by_name(net):
    exported(net)
    opened("engine=onnxruntime", "precision=fp32", "device=cpu", "task=tensors", "threads=1").close()
    fixed = ("engine=torch", "precision=int8", "task=embed", "parity.max_error=1e-09", "engine.options.fusion=auto")
    for override in fixed:
        with pytest.raises(UnsupportedError, match=f"so {re.escape(override)} cannot be obeyed"):
            opened(override)
    with pytest.raises(RequestError, match=r"task\.threshold does not apply"):
        opened("task.threshold=0.1")
    with pytest.raises(UnsupportedError, match="is an exported model"):
        GraphBuilder().build_from_files(EXPORT)


def test_its_examples_are_checked(net):
    exported(net)
    affine_onnx(EXPORT / "data/build/net.onnx", weight=-WEIGHT)
    with pytest.raises(RequestError, match="is damaged"):
        opened()
    resealed(EXPORT / "data")
    with pytest.raises(RunError, match="other answers"):
        opened()


@pytest.mark.slow
def test_it_can_be_a_step(net):
    exported(net, "data.inputs.x=[d,c,b,a]")
    found, *_ = chain({"one": {"model": {"path": EXPORT}}}, write("in.csv", "a,b,c,d\n1,0,0,0\n"))
    assert np.allclose(found["one_y"], WEIGHT[3:])


def test_a_chain_is_refused():
    write(EXPORT / "MLmodel", "flavors: {}")
    write(EXPORT / "data/chain.json", "{}")
    with pytest.raises(UnsupportedError, match="exported chain"):
        opened()


@pytest.mark.slow
def test_task_options_can_be_changed(sentiment):
    exported(sentiment, "engine=torch", "task.top_k=3")
    for overrides, count in [((), 3), (("task=classify_text",), 3), (("task.top_k=2",), 2), (("task.top_k=1",), 0)]:
        with opened(*overrides) as predictor:
            assert len(predictor.predict(["a cat"]).to_pylist()[0].get("top_scores", ())) == count


@pytest.mark.slow
def test_a_benchmark_converts_nothing(command, empty_cache):
    exported(affine_onnx(Path("net.onnx")), "precision=int8")
    brief = ("job.duration_s=0.02", "job.repeats=1", "tracking=none", "batch_size=4")
    done = command("model=files", f"model.path={EXPORT}", *brief, env={"PIPELINE_CACHE": str(empty_cache / "new")})
    assert "int8" in done.stdout and not list((empty_cache / "new").glob("builds/*"))
