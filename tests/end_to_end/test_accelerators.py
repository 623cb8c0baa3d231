"""MiniLM through the two paths that run without the hardware."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.makers import BRIEF, predict, write

pytestmark = pytest.mark.slow

SENTENCES = Path(pipeline.__file__).parent / "tasks/sentences.txt"


@pytest.mark.parametrize(
    ("overrides", "ran"),
    [
        (["device=vulkan", "device.allow_software=true"], ("onnxruntime", "vulkan:0")),
        pytest.param(["engine=xla", "device=cpu"], ("xla", "cpu"), marks=pytest.mark.thorough),
    ],
)
def test_minilm_passes_the_gate_for_both_jobs(overrides, ran):
    # Racing a fused graph takes a minute in software, and the conformance suite does it with its own model.
    common = ["model=minilm", "tracking=none", "engine_options.onnxruntime.fusion=off", *overrides]
    texts = write("in.txt", "\n".join(SENTENCES.read_text().splitlines()[:6]))
    timed = pipeline.run([*common, *BRIEF, "data.sequence_length=16"])
    job = pipeline.run([*common, "job=predict", f"data.path={texts}"])
    for record in (timed, job):
        assert (record.engine.name, record.device.resolved) == ran
        assert record.build.parity.max_error < 1e-4
    assert timed.metrics.latency_p50_ms > 0
    expected = predict("minilm", texts, "engine=torch")[0]["embedding"]
    np.testing.assert_allclose(pq.read_table(job.data.output)["embedding"].to_pylist(), expected, atol=1e-5)
