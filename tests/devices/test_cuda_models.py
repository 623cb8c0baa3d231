"""Published models on an NVIDIA GPU: each precision through the gate, and then against the reference library."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.data.audio import AudioFile
from pipeline.devices.nvidia import cards
from pipeline.sources.hub import HubSource
from pipeline.speech.built_in import built_in_speech
from tests import language, whispers
from tests.makers import cosines, write

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not cards(), reason="no NVIDIA GPU")]

SENTENCES = Path(pipeline.__file__).parent / "tasks/sentences.txt"
EXAMPLES = Path(__file__).parents[2] / "docs/examples"
GRAPHS = {
    "onnxruntime": "engine.providers=[{name:CUDAExecutionProvider,enable_cuda_graph:true}]",
    "torch": "engine.options.cuda_graphs=true",
}
LEAST_COSINE = {"fp32": 0.999999, "fp16": 0.9999, "bf16": 0.998}


def ways(*each):
    return pytest.mark.parametrize(("engine", "precision"), [way.split(":") for way in each])


def on_the_card(model, data, engine, precision, *overrides):
    """The columns of a predict job on CUDA."""
    job = ["job=predict", f"data.path={data}", "job.output=out.parquet", "device=cuda", "tracking=none", "threads=2"]
    record = pipeline.run([f"model={model}", *job, f"engine={engine}", f"precision={precision}", *overrides])
    assert (record.device.resolved, record.engine.precision) == ("cuda:0", precision)
    assert not [warning for warning in record.warnings if re.search("on the (CPU|host)|without CUDA", warning)]
    print(model, engine, precision, *overrides, record.build, record.engine)
    return pq.read_table("out.parquet").to_pydict()


def folder_of(repo):
    return str(HubSource(repo=repo).load().path)


@functools.cache
def embeddings():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder_of("sentence-transformers/all-MiniLM-L6-v2"), device="cpu")
    return model.encode(SENTENCES.read_text().splitlines())


@ways("onnxruntime:fp32", "onnxruntime:fp16", "torch:fp32", "torch:fp16", "torch:bf16")
@pytest.mark.parametrize("graphs", [False, True])
def test_minilm(engine, precision, graphs):
    found = on_the_card("minilm", SENTENCES, engine, precision, "batch_size=16", *[GRAPHS[engine]] * graphs)
    assert cosines(found["embedding"], embeddings()).min() > LEAST_COSINE[precision]


@ways("torch_compile:fp16", "torch_compile:bf16", "xla:fp32", "xla:fp16", "xla:bf16")
def test_minilm_compiled(engine, precision):
    found = on_the_card("minilm", SENTENCES, engine, precision)
    assert cosines(found["embedding"], embeddings()).min() > LEAST_COSINE[precision]


@ways("onnxruntime:fp32", "onnxruntime:fp16", "torch:fp32", "torch:fp16", "torch:bf16")
def test_resnet50(engine, precision):
    import transformers

    found = on_the_card("resnet50", EXAMPLES / "photos", engine, precision)
    classify = transformers.pipeline("image-classification", folder_of("microsoft/resnet-50"), device="cpu")
    expected = [each[0] for each in classify(sorted(map(str, (EXAMPLES / "photos").iterdir())))]
    assert found["prediction"] == [each["label"] for each in expected]
    tolerance = {"fp32": 0.005, "fp16": 0.02, "bf16": 0.1}[precision]
    np.testing.assert_allclose(found["score"], [each["score"] for each in expected], atol=tolerance)


@ways(
    *(f"torch:{precision}" for precision in ("fp32", "fp16", "bf16")),
    *(f"onnxruntime_genai:{precision}" for precision in ("fp32", "fp16", "bf16", "int8", "int4")),
)
def test_smollm2(engine, precision):
    prompts = ["What is the capital of France?", "What is the capital of Japan?", "Name three colours, briefly: 日本語"]
    rows = write("in.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    replies = on_the_card("smollm2", rows, engine, precision, "task.max_new_tokens=12")["prediction"]
    assert "Paris" in replies[0] and "Tokyo" in replies[1]
    if precision == "fp32":
        assert replies == language.from_transformers(folder_of("HuggingFaceTB/SmolLM2-135M-Instruct"), prompts, 12)


@ways(
    *(f"onnxruntime:{precision}" for precision in ("fp32", "fp16")),
    *(f"torch:{precision}" for precision in ("fp32", "fp16", "bf16")),
    *(f"ctranslate2:{precision}" for precision in ("fp32", "fp16", "bf16", "int8")),
)
def test_whisper_tiny(engine, precision):
    import jiwer

    clips = [path for path, _ in built_in_speech()][4:9]
    rows = write("in.jsonl", "".join(json.dumps({"audio": str(path)}) + "\n" for path in clips))
    texts = on_the_card("whisper_tiny", rows, engine, precision)["prediction"]
    sounds = [np.concatenate(list(AudioFile(path, "it").chunks(whispers.RATE))) for path in clips]
    expected = whispers.from_transformers(folder_of("openai/whisper-tiny"), sounds)
    assert jiwer.cer(expected, texts) <= (0 if precision == "fp32" else 0.04)


def test_piper():
    found = on_the_card("piper_ljspeech", EXAMPLES / "lines.txt", "piper", "fp32")
    assert all(
        0.03 < seconds / len(text) < 0.15 for text, seconds in zip(found["text"], found["duration_s"], strict=True)
    )
