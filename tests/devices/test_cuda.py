"""These need an NVIDIA GPU, and each engine's CUDA build."""

import copy
import ctypes.util
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import pipeline
from pipeline import CUDAExecutionProvider, Device, GraphBuilder, PipelineError, RunError, read_model
from pipeline.devices.nvidia import cards
from pipeline.devices.pinned import Staging
from pipeline.engines.torch.captured_steps import CapturedSteps
from pipeline.engines.torch.cuda import CudaRecorder
from pipeline.engines.torch.slots import ARCHITECTURES, MIXTURES, TorchSlots
from pipeline.sources.python import PythonSource
from tests.engines.test_slots import SETTINGS, assert_as_generate, tiny
from tests.language import PROMPTS, from_transformers
from tests.makers import BRIEF, photo, predict, records, save_onnx, write

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not cards(), reason="no NVIDIA GPU")]

SENTENCES = Path(pipeline.__file__).parent / "tasks/sentences.txt"
ORT_GRAPHS = "engine.providers=[{name:CUDAExecutionProvider,enable_cuda_graph:true}]"
TENSORRT = "engine.providers=[TensorrtExecutionProvider,CUDAExecutionProvider]"
HAS_TENSORRT = bool(ctypes.util.find_library("nvinfer"))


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
        ["engine=onnxruntime", "engine.options.io_binding=false"],
        ["engine=onnxruntime", "engine.options.pin_memory=false"],
        ["engine=onnxruntime", "engine.options.fusion=on"],
        ["engine=onnxruntime", ORT_GRAPHS],
        ["engine=onnxruntime", ORT_GRAPHS, "engine.options.buckets=false"],
        pytest.param(
            ["engine=onnxruntime", TENSORRT], marks=pytest.mark.skipif(not HAS_TENSORRT, reason="no TensorRT")
        ),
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


@pytest.mark.parametrize(
    "option",
    [
        *(f"cudnn_conv_algo_search:{search}" for search in ("EXHAUSTIVE", "HEURISTIC", "DEFAULT")),
        *(f"arena_extend_strategy:{strategy}" for strategy in ("kNextPowerOfTwo", "kSameAsRequested")),
        "enable_cuda_graph:true",
    ],
)
def test_no_provider_option_changes_a_convolutions_answers(resnet, option):
    Path("photos").mkdir()
    for seed in range(7):
        photo(seed).save(f"photos/{seed}.png")
    expected = predict(resnet, "photos", "engine=torch")[0]
    provider = f"engine.providers=[{{name:CUDAExecutionProvider,{option}}}]"
    found, record = predict(resnet, "photos", "device=cuda", "engine=onnxruntime", provider, "batch_size=3")
    assert found["prediction"] == expected["prediction"]
    np.testing.assert_allclose(found["score"], expected["score"], atol=1e-5)
    assert record.engine.placement["CUDAExecutionProvider"] > 10


def test_the_runtime_takes_each_provider_option(net):
    asked = CUDAExecutionProvider(0, 2**30, "kSameAsRequested", "HEURISTIC", True, True).build()
    with GraphBuilder("onnxruntime").with_providers([asked]).build_from_files(net) as graph:
        taken = graph._session._runtime.get_provider_options()[asked.name]
    assert {key: taken[key] for key in asked.options} == asked.options


@pytest.mark.skipif(HAS_TENSORRT, reason="TensorRT is installed")
def test_without_its_libraries_tensorrt_is_refused_and_cuda_does_not_stand_in(command, quick):
    assert "TensorRT" in command(*quick, "engine=onnxruntime", TENSORRT, "tracking=none", expect=2).stderr


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
def test_a_ray_worker_runs_on_the_card(command, bert, engine):
    job = ["model=files", f"model.path={bert}", "job=predict", f"data.path={SENTENCES}", "job.output=ray.parquet"]
    command(*job, "device=cuda", f"engine={engine}", "job.executor=ray", "tracking=none")
    (record,) = records()
    assert len(record.workers) == len(cards())
    assert engine == "torch" or record.engine.placement["CUDAExecutionProvider"] > 10
    expected = predict(bert, SENTENCES, "engine=torch")[0]["embedding"]
    np.testing.assert_allclose(pq.read_table("ray.parquet")["embedding"].to_pylist(), expected, atol=1e-4)


@pytest.mark.parametrize("engine", ["torch", "onnxruntime_genai"])
def test_generation_gives_transformers_text_and_a_seed_gives_the_cpus(llama, engine):
    prompts = write("in.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    on_cuda, sampled = ["device=cuda", f"engine={engine}"], ["task.temperature=0.9", "task.max_new_tokens=24"]
    columns, record = predict(llama, prompts, *on_cuda, "task.max_new_tokens=24")
    assert record.device.resolved == "cuda:0"
    assert engine != "torch" or record.metrics.compile_s > 0
    assert columns["prediction"] == from_transformers(llama, PROMPTS, 24)
    assert predict(llama, prompts, *on_cuda, *sampled)[0] == predict(llama, prompts, "engine=torch", *sampled)[0]


def test_with_nothing_chosen_a_run_takes_the_card(quick):
    record = pipeline.run([*quick, "tracking=none"])
    assert (record.device.resolved, record.engine.name) == ("cuda:0", "onnxruntime")


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
def test_processing_is_on_the_card_and_the_summary_names_the_limit(command, resnet, bert, engine):
    Path("photos").mkdir()
    photo(0).save("photos/0.png")
    for model, data in ((resnet, "photos"), (bert, SENTENCES)):
        job = ["model=files", f"model.path={model}", "job=predict", f"data.path={data}", "precision=fp16"]
        assert "Limit: the " in command(*job, f"engine={engine}", "device=cuda", "tracking=none").stdout
    assert {each.build.processing.on_device[0] for each in records()} == {"pixel scaling", "postprocessing"}


def test_staged_inputs_are_pinned():
    staging, torch_is_up = Staging(0), torch.ones(1).cuda()
    for size in (1 << 16, 1 << 20, 1 << 17):
        staged = staging.holding(array := np.arange(size, dtype=np.float32))
        assert torch.from_numpy(staged).is_pinned()
        assert torch.equal(torch.from_numpy(staged).to(torch_is_up.device).cpu(), torch.from_numpy(array))


def test_a_job_that_outgrows_the_memory_limit_loses_no_row(bert):
    rows = write("in.txt", "\n".join(f"{number} {'a ' * 50}" for number in range(2000)))
    limit = f"engine.providers=[{{name:CUDAExecutionProvider,gpu_mem_limit:{2**23}}}]"
    job = ["model=files", f"model.path={bert}", "job=predict", f"data.path={rows}", "tracking=none"]
    record = pipeline.run([*job, "device=cuda", "engine=onnxruntime", "engine.options.fusion=off", limit])
    assert any("ran out of memory" in warning for warning in record.warnings)
    expected = predict(bert, rows, "engine=torch")[0]["embedding"]
    np.testing.assert_allclose(pq.read_table(record.data.output)["embedding"].to_pylist(), expected, atol=1e-4)


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind not in MIXTURES])
def test_each_architecture_decodes_in_a_cuda_graph(kind):
    model = tiny(kind, **SETTINGS.get(kind, {}))
    on_card = copy.deepcopy(model).cuda()
    steps = CapturedSteps(CudaRecorder(on_card.device), is_required=True)
    (slots := TorchSlots(on_card, False, steps)).steps_between_joins = 2
    assert_as_generate(model, slots)
    assert steps.capture_s > 0
    steps.close()


@pytest.mark.skipif(len(cards()) < 2, reason="one card")
@pytest.mark.parametrize("way", [["engine=torch"], ["engine=onnxruntime"], ["engine=onnxruntime", ORT_GRAPHS]])
def test_one_job_runs_on_two_cards(bert, way):
    columns, record = predict(bert, SENTENCES, "device=cuda", "streams=2", "batch_size=2", *way)
    assert record.device["count"] == 2
    expected = predict(bert, SENTENCES, "engine=torch")[0]["embedding"]
    np.testing.assert_allclose(columns["embedding"], expected, atol=1e-4)
