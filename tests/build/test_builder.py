import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import (
    CPUExecutionProvider,
    CUDAExecutionProvider,
    Device,
    EngineType,
    GraphBuilder,
    RequestError,
    RunError,
)
from pipeline.models import named
from pipeline.sources.python import PythonSource
from tests.makers import WEIGHT, save_onnx

X = np.ones((2, 4), np.float32)


@dataclass
class Settings:
    model_name: str
    threads: int = 1
    owner: str = "search team"


def test_files_buffer_and_cache_agree(net, empty_cache):
    named.add("net", [net])
    builder = GraphBuilder(EngineType.ONNXRUNTIME).with_config(Settings("net")).use_cpu()
    graphs = [
        builder.build_from_files([net]),
        builder.build_from_buffer([net.read_bytes()]),
        builder.build_from_cache(),
    ]
    for graph in graphs:
        with graph:
            np.testing.assert_allclose(graph.run({"x": X})["y"], X @ WEIGHT, rtol=1e-6)
            assert (graph.device, graph.threads, graph.metadata) == (Device.cpu(), 1, Settings("net"))
            assert list(map(str, graph.inputs + graph.outputs)) == ["x: float32[N, 4]", "y: float32[N, 3]"]
        with pytest.raises(RequestError, match="closed"):
            graph.run({"x": X})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"idz": [[1, 2]]}, "Did you mean 'ids'"),
        ({}, "missing: ids"),
        ({"ids": [1, 2]}, r"Got shape \[2\]"),
        ({"ids": [[2**40, 1]]}, "1099511627776 does not fit"),
        ({"ids": [[0.5, 1]]}, "0.5 does not fit"),
        ({"ids": [["1", "2"]]}, "Got str"),
    ],
)
def test_inputs_are_checked(feeds, message):
    graph = GraphBuilder().build_from_files(
        save_onnx("i.onnx", "n (int32[N,2] ids) => (int32[N,2] y) { y = Neg(ids) }")
    )
    assert graph.run({"ids": np.arange(4).reshape(2, 2).T})["y"].tolist() == [[0, -2], [-1, -3]]
    with pytest.raises(RequestError, match=message):
        graph.run(feeds)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GraphBuilder("torch"), r"net.onnx.*engine=onnxruntime"),
        (lambda: GraphBuilder("onxruntime"), "Did you mean 'onnxruntime'"),
        (lambda: GraphBuilder().with_config({"thread": 2}), "Did you mean 'threads'"),
        (lambda: GraphBuilder().with_config({"threads": 0}), "threads cannot be"),
        (lambda: GraphBuilder().with_config({"precision": "int4"}), "at int4"),
        (lambda: GraphBuilder().with_config({"options": {"execution_mod": 1}}), "Did you mean 'execution_mode'"),
        (lambda: GraphBuilder().with_providers([CUDAExecutionProvider(99).build()]), "Cannot open device cuda:99"),
        (lambda: GraphBuilder().use_cpu().with_providers([CUDAExecutionProvider()]), "Drop one"),
        (lambda: CUDAExecutionProvider(cudnn_conv_algo_search="heuristic"), "Did you mean 'HEURISTIC'"),
    ],
)
def test_wrong_requests(make, message, net):
    with pytest.raises(RequestError, match=message):
        make().build_from_files([net])


def test_providers_and_options_reach_the_runtime(net):
    assert CUDAExecutionProvider(1, 2**30).build().options == {
        "device_id": "1",
        "gpu_mem_limit": "1073741824",
        "use_tf32": "0",
    }
    builder = GraphBuilder("onnxruntime").with_providers([CPUExecutionProvider().build()])
    graph = builder.with_config({"options": {"enable_mem_pattern": False}}).build_from_files(net)
    assert graph.placement == {"CPUExecutionProvider": 1}
    assert graph._session._runtime.get_session_options().enable_mem_pattern is False


class ExportsWrong(torch.nn.Module):
    def forward(self, input):
        return input * (2 if torch.compiler.is_exporting() else 3)


class Unexportable(torch.nn.Module):
    def forward(self, input):
        return input + 1 if input.sum().item() > 0 else input[:, :1]


class FixedBatch(torch.nn.Module):
    def forward(self, input):
        return input.view(7, 2, 2).sum(-1)


def build(engine, factory, batch=1, **settings):
    model = PythonSource(factory=factory).load()
    return GraphBuilder(engine).use_cpu().with_config({"shapes": {"input": [batch, 4]}, **settings}).build(model)


def test_a_wrong_export_fails_even_from_the_cache():
    for _ in range(2):
        with pytest.raises(RunError, match=r"largest error is 0.33"):
            build("onnxruntime", f"{__name__}.ExportsWrong")
    assert build("onnxruntime", f"{__name__}.ExportsWrong", parity={"max_error": 0.5}).cache_hit


def test_only_auto_falls_back_when_the_export_fails():
    with pytest.raises(RunError, match=r"cannot be exported.*engine=torch"):
        build("onnxruntime", f"{__name__}.Unexportable")
    built = build("auto", f"{__name__}.Unexportable")
    assert built.engine.name == "torch"
    assert "cannot be exported" in built.engine_reason


def test_a_module_with_one_shape_is_exported_with_it():
    assert build("onnxruntime", f"{__name__}.FixedBatch", batch=7).inputs[0].shape == (7, 4)


@pytest.mark.slow
def test_editing_a_factorys_helper_makes_a_new_build(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("own_net.py").write_text(
        "import torch, own_helper\nclass Net(torch.nn.Module):\n def forward(self, input): return own_helper.f(input)\n"
    )
    for factor in (2, 3):
        Path("own_helper.py").write_text(f"def f(x): return x * {factor}\n")
        assert build("onnxruntime", "own_net.Net").open().run({"input": X})["output"][0, 0] == factor
        del sys.modules["own_net"], sys.modules["own_helper"]
