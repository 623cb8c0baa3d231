"""One job on several devices. XLA's host devices stand in for cards, and a software adapter for an accelerator."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from sentence_transformers import SentenceTransformer

import pipeline
from pipeline import Predictor
from pipeline.config.device_index import named_device_index
from pipeline.engines.onnxruntime import OnnxRuntimeEngine
from pipeline.process.parent import quietly
from tests.makers import records, write

TWO_DEVICES = ("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
TEXTS = [f"row {number} {'a' * (number % 5)}" for number in range(200)]


@pytest.mark.parametrize(
    ("overrides", "index", "named"),
    [
        (["device=cuda", "data.path=device=a:b"], 0, None),
        (["device=cuda:0"], 0, 0),
        (["device=cuda\\:0"], 0, 0),
        (["steps.a.device='cuda:0'"], 0, 0),
        (["++device.index=0"], 0, 0),
        ([], 2, 2),
    ],
)
def test_what_names_a_card(overrides, index, named):
    assert named_device_index({"engine": {}, "device": {"index": index}}, overrides) == named


def test_a_users_providers_follow_the_stream_to_its_card():
    engine = OnnxRuntimeEngine(providers=[{"name": "CUDAExecutionProvider", "use_tf32": True}, "CPUExecutionProvider"])
    options = [dict(each.options) for each in engine._given_providers(pipeline.Device.cuda(1))]
    assert options == [{"device_id": "1", "use_tf32": "1"}, {}]


def where_streams_run(folder):
    """For each request: the device of each stream's weights."""
    import jax

    found = []
    for request in (["device=cpu", "streams=2"], ["device=cpu:0", "streams=2"], ["device=cpu", "streams=3"]):
        with Predictor.open(["model=files", f"model.path={folder}", "engine=xla", "threads=2", *request]) as predictor:
            sessions = [graph._session for graph in predictor.graphs]
            found.append([jax.tree.leaves(session._weights)[0].device.id for session in sessions])
    return found


@pytest.mark.slow
@pytest.mark.thorough
def test_streams_are_dealt_to_the_devices_unless_one_is_named(bert, monkeypatch):
    monkeypatch.setenv(*TWO_DEVICES)
    assert quietly(where_streams_run, bert, timeout_s=600) == [[0, 1], [0, 0], [0, 0, 1]]


@pytest.mark.slow
def test_one_job_runs_on_both_devices_in_row_order(command, bert):
    job = ["model=files", f"model.path={bert}", "job=predict", f"data.path={write('in.txt', chr(10).join(TEXTS))}"]
    settings = ["engine=xla", "device=cpu", "threads=2", "streams=2", "batch_size=4", "tracking=none"]
    done = command(*job, *settings, env=dict([TWO_DEVICES]))
    (record,) = records()
    assert (record.device["count"], record.engine.streams, record.engine.threads) == (2, 2, 2)
    assert "one of 2 that share the streams" in done.stdout
    assert f"calls of the model filled {record.metrics.device_busy:.0%} of the time" in done.stdout
    table = pq.read_table(record.data.output).to_pydict()
    assert table["text"] == TEXTS
    np.testing.assert_allclose(table["embedding"], SentenceTransformer(str(bert)).encode(TEXTS), atol=1e-5)


@pytest.mark.slow
def test_on_an_accelerator_a_large_job_sizes_its_batches_once_and_names_its_limit(command, bert):
    texts = [f"{number:x}" for number in range(0x1000, 0x1000 + 24_000)]
    job = ["model=files", f"model.path={bert}", "job=predict", f"data.path={write('in.txt', chr(10).join(texts))}"]
    done = command(*job, "device=vulkan", "device.allow_software=true", "threads=1", "tracking=none")
    (record,) = records()
    assert "finding the batch size" in done.stdout + done.stderr
    assert ("Limit: the device" if record.metrics.device_busy >= 0.8 else "Limit: the host") in done.stdout
    table = pq.read_table(record.data.output).take(list(range(0, len(texts), 997))).to_pydict()
    assert table["text"] == texts[::997]
    np.testing.assert_allclose(table["embedding"], SentenceTransformer(str(bert)).encode(texts[::997]), atol=1e-4)
