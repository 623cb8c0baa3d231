"""These need an NVIDIA GPU, and each engine's CUDA build."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import pipeline
from pipeline import CUDAExecutionProvider, Device, GraphBuilder, PipelineError, RunError, read_model
from pipeline.devices.nvidia import cards
from pipeline.sources.python import PythonSource
from tests.makers import BRIEF, predict, records, save_onnx

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not cards(), reason="no NVIDIA GPU")]

SENTENCES = Path(pipeline.__file__).parent / "tasks/sentences.txt"
ORT_GRAPHS = "engine.providers=[{name:CUDAExecutionProvider,enable_cuda_graph:true}]"


@pytest.mark.parametrize("engine", ["torch", "onnxruntime", "xla"])
def test_the_record_names_the_card_and_what_it_took(command, bert, engine):
    model = ["model=files", f"model.path={bert}", f"engine={engine}"]
    done = command(*model, "job.repeats=1", "job.duration_s=1", "tracking=none")
    (record,) = records()
    assert (record.device.resolved, record.device.name) == ("cuda:0", torch.cuda.get_device_name(0))
    assert record.device.uuid == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert (record.engine.tf32, record.engine.copies_timed) == (False, True)
    assert f"driver {record.device.driver}, TF32 off, copies" in done.stdout
    assert record.metrics.peak_device_mb > 0
    watts = record.metrics.energy_per_row_mj * record.metrics.throughput_per_s / 1000
    assert 5 < watts < 2000


@pytest.mark.parametrize(
    "way",
    [
        ["engine=torch", "streams=2", "threads=2"],
        ["engine=torch", "engine.options.cuda_graphs=true", "streams=2", "threads=2"],
        ["engine=torch", "engine.options.pin_memory=false"],
        ["engine=torch_compile", "engine.options.mode=reduce-overhead"],
        ["engine=onnxruntime", "streams=2", "threads=2"],
        ["engine=onnxruntime", ORT_GRAPHS],
        ["engine=xla"],
    ],
    ids=" ".join,
)
def test_predictions_equal_the_cpus(bert, way):
    job = ["model=files", f"model.path={bert}", "job=predict", f"data.path={SENTENCES}", "batch_size=5"]
    record = pipeline.run([*job, "device=cuda", "tracking=none", *way])
    expected = predict(bert, SENTENCES, "engine=torch")[0]["embedding"]
    np.testing.assert_allclose(pq.read_table(record.data.output)["embedding"].to_pylist(), expected, atol=1e-4)


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
def test_tf32_is_what_the_record_says(engine):
    on = {
        "torch": "engine.options.tf32=true",
        "onnxruntime": "engine.providers=[{name:CUDAExecutionProvider,use_tf32:true}]",
    }
    probe = ["model=python", "model.factory=pipeline.conformance.probe.Probe", "parity.max_error=0.1", "batch_size=8"]
    common = [*probe, f"engine={engine}", "device=cuda", "tracking=none", *BRIEF]
    exact, rounded = pipeline.run(common), pipeline.run([*common, on[engine]])
    assert (exact.engine.tf32, rounded.engine.tf32) == (False, True)
    assert exact.build.parity.max_error < 1e-5
    assert rounded.build.parity.max_error > 1e-4 or torch.cuda.get_device_capability(0) < (8, 0)


def test_an_id_beyond_the_table_leaves_the_gpu_usable(bert):
    ids = np.ones((1, 4), np.int64)
    feeds = {"input_ids": ids, "attention_mask": ids, "token_type_ids": ids}
    with GraphBuilder("torch").use_gpu().build(read_model(bert)).open() as graph:
        with pytest.raises(RunError, match="holds 5000"):
            graph.run(feeds | {"input_ids": ids * 5000})
        assert np.isfinite(graph.run(feeds)["last_hidden_state"]).all()


class ReadsAValue(torch.nn.Module):
    def forward(self, input):
        return input + 1 if input.sum() > 0 else input - 1


def test_a_model_that_cannot_be_captured_says_so():
    model = PythonSource(factory=f"{__name__}.ReadsAValue").load()
    builder = GraphBuilder("torch").use_device(Device.cuda())
    with pytest.raises(RunError, match="cannot be captured as a CUDA graph"):
        builder.with_config({"shapes": {"input": [1, 4]}, "options": {"cuda_graphs": True}}).build(model)
    assert builder.with_config({"shapes": {"input": [1, 4]}}).build(model).parity.max_error == 0


def test_the_memory_limit_holds(net):
    provider = CUDAExecutionProvider(gpu_mem_limit=2**24, arena_extend_strategy="kSameAsRequested")
    graph = GraphBuilder("onnxruntime").with_providers([provider.build()]).build_from_files(net)
    assert graph.placement == {"CUDAExecutionProvider": 1}
    with pytest.raises(PipelineError, match="memory"):
        graph.run({"x": np.ones((2**22, 4), np.float32)})


def test_onnxruntime_replays_a_graph_with_new_inputs():
    save_onnx("net.onnx", "net (float[N,4] x) => (float[N,4] y) { twice = Add(x, x) y = Relu(twice) }")
    providers = [CUDAExecutionProvider(enable_cuda_graph=True)]
    graph = GraphBuilder("onnxruntime").with_providers(providers).build_from_files("net.onnx")
    for value, rows in enumerate([2, 2, 2, 5, 2, 5, 7]):
        np.testing.assert_array_equal(graph.run({"x": np.full((rows, 4), value)})["y"], np.full((rows, 4), 2 * value))
