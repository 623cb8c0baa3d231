import json
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline import GraphBuilder, read_model
from pipeline.build import fusion
from pipeline.engines.onnxruntime.session import CudaGraphSession
from pipeline.models.onnx_file import describe_onnx
from tests.makers import BRIEF, WEIGHT, records


def test_bound_outputs_survive_later_calls_and_new_shapes(net):
    graph = GraphBuilder("onnxruntime").with_config({"options": {"io_binding": True}}).build_from_files(net)
    batches = [np.full((rows, 4), value, np.float32) for rows, value in ((2, 1), (2, 2), (5, 3))]
    for batch, result in zip(batches, [graph.run({"x": batch}) for batch in batches], strict=True):
        np.testing.assert_allclose(result["y"], batch @ WEIGHT, rtol=1e-6)


@pytest.mark.slow
def test_the_buffers_of_a_cuda_graph_take_new_inputs_and_shapes(bert):
    """The CPU provider binds them alike, and ignores the capture."""
    build = GraphBuilder("onnxruntime").use_cpu().build(read_model(bert))
    plain = build.open()
    session = CudaGraphSession(build.engine._start(build.model, build.target), build.model, build.target, buckets=True)
    batches = [
        np.random.default_rng(seed).integers(1, 70, shape)
        for seed, shape in enumerate([(3, 9), (4, 14), (1, 20), (3, 9)])
    ]
    feeds = [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in batches]
    for each, outputs in zip(feeds, list(map(session.run, feeds)), strict=True):
        np.testing.assert_allclose(outputs["last_hidden_state"], plain.run(each)["last_hidden_state"], atol=1e-5)
    assert len(session._graphs) == 2


@pytest.mark.parametrize(("threshold", "used"), [(0, True), (1000, False)])
def test_fusion_is_kept_only_if_it_wins_its_race(bert, monkeypatch, threshold, used):
    monkeypatch.setattr(fusion, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(fusion, "WORTHWHILE_SPEED_UP", threshold)
    # A verdict is cached for each set of options.
    options = {"use_deterministic_compute": used}
    built = GraphBuilder("onnxruntime").use_cpu().with_config({"options": options}).build(read_model(bert))
    operators = describe_onnx(built.model.path).operators
    assert (built.notes["fusion"]["used"], "Softmax" not in operators) == (used, used)
    assert built.notes["fusion"]["speed_up"] > 0
    assert built.parity.max_error < 1e-5


@pytest.mark.parametrize(("options", "fuses"), [([], False), (["engine.options.disabled_optimizers=[]"], True)])
@pytest.mark.slow
def test_the_slow_layer_norm_fusion_is_off_on_the_cpu(bert, options, fuses):
    model = ["model=files", f"model.path={bert}", "engine=onnxruntime", "device=cpu"]
    record = pipeline.run([*model, *options, "job.profile=true", "tracking=none", *BRIEF])
    trace = json.loads((record.folder / "trace.json").read_text())
    assert any(event["args"].get("op_name") == "SkipLayerNormalization" for event in trace) == fuses


@pytest.mark.slow
def test_a_profile_is_printed_and_traced(command):
    done = command("-m", "model=tiny", "engine=onnxruntime,torch", "job.profile=true", "tracking=none", *BRIEF)
    for record, product in zip(records(), ("MatMul", "addmm"), strict=True):
        assert any(product in row.operator and row.operator in done.stdout for row in record.profile.operators)
        trace = json.loads((record.folder / "trace.json").read_text())
        events = trace["traceEvents"] if isinstance(trace, dict) else trace
        assert any(event.get("ph") == "X" and event["dur"] > 0 for event in events)


def test_with_no_data_the_gate_uses_natural_text():
    record = pipeline.run(["model=tiny", "precision=int8", "batch_size=4", "tracking=none", *BRIEF])
    sentences = (Path(pipeline.__file__).parent / "tasks/sentences.txt").read_text().splitlines()
    assert (record.build.parity.samples, record.build.parity.rows) == ("built-in", len(sentences))
    assert 0.99 <= record.build.parity.cosine < 1
