"""Each protocol against a real server. The right answers come from transformers, or from the model's own arithmetic."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from pipeline import read_model
from pipeline.engines.endpoint import embeddings, generation, invocations, transcriptions
from pipeline.engines.endpoint.failures import EndpointError, EndpointSetupError, Fault
from tests import language, whispers
from tests.engines.speech import builder
from tests.language import PROMPTS
from tests.makers import WEIGHT, save_onnx, write
from tests.servers import client_of, gguf_of, llama_server, mlflow_server, whisper_server

pytestmark = pytest.mark.slow

KEY = "a-key-for-these-tests-only"
#: The GGUF file lacks the model's second end token.
GREEDY = {"max_tokens": 8, "temperature": 0, "stop": ["x"]}
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
#: It has no special tokens, after which llama.cpp and transformers split a text differently.
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }},{% endfor %}assistant:"


@pytest.fixture(scope="module")
def writer(llama):
    with llama_server(gguf_of(llama), "--alias", "tiny", "--api-key", KEY, "--chat-template", TEMPLATE, *EXACT) as url:
        yield url


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("TINY_KEY", KEY)


@pytest.mark.parametrize("chat", [False, True])
def test_llama_cpp_streams_transformers_text(chat, writer, llama):
    from transformers import AutoTokenizer

    def answer(prompt):
        if chat:
            return client.send(generation.chat(client, [{"role": "user", "content": prompt}], **GREEDY))
        return client.send(generation.completion(client, prompt, **GREEDY))

    url = f"{writer}/v1/{'chat/' * chat}completions"
    with client_of(url, key_env="TINY_KEY") as client, ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(answer, PROMPTS))
        assert client.model == "tiny"
    whole = [f"user: {prompt},assistant:" if chat else prompt for prompt in PROMPTS]
    assert [each.value.text for each in answers] == language.from_transformers(llama, whole, 8, chat=False)
    lengths = map(len, AutoTokenizer.from_pretrained(llama)(whole)["input_ids"])
    for each, length in zip(answers, lengths, strict=True):
        made = each.value
        assert (made.prompt_tokens, made.completion_tokens == 8) == (length, made.finish_reason == "length")
        assert each.sent_s < made.chunk_times[0] <= made.chunk_times[-1] <= each.received_s


def test_no_request_is_lost_though_llama_cpp_hangs_up_after_each_stream(writer):
    with client_of(f"{writer}/v1/completions", key_env="TINY_KEY") as client:
        request = generation.completion(client, "Hi", max_tokens=1, temperature=0)
        assert len({client.send(request).value.text for _ in range(300)}) == 1


def test_llama_cpps_refusals_are_the_rows_fault_or_the_jobs(writer):
    with client_of(f"{writer}/v1/completions", key_env="TINY_KEY") as client:
        with pytest.raises(EndpointError, match="exceeds the available context") as caught:
            client.send(generation.completion(client, "a " * language.CONTEXT))
        assert caught.value.fault is Fault.ROWS
    with client_of(f"{writer}/v1/completions") as client, pytest.raises(EndpointSetupError, match=r"401.*key_env"):
        client.send(generation.completion(client, "Hi"))
    client = client_of(f"{writer}/v1/embeddings", key_env="TINY_KEY")
    with client, pytest.raises(EndpointSetupError, match="--embeddings"):
        client.send(embeddings.request(client, ["Hi"]))


def test_llama_cpp_gives_transformers_vectors(llama):
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(llama), transformers.AutoModel.from_pretrained(llama)
    states = [model(**tokenizer(prompt, return_tensors="pt")).last_hidden_state[0].detach() for prompt in PROMPTS]
    means = np.stack([state.mean(0) for state in states])
    with llama_server(gguf_of(llama), "--embeddings", "--pooling", "mean", *EXACT) as url:
        for body in ({}, {"encoding_format": "base64"}):
            with client_of(f"{url}/v1/embeddings", body=body) as client:
                found = client.send(embeddings.request(client, PROMPTS)).value
            np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-4)


def test_whisper_cpp_gives_transformers_text(whisper):
    sounds = [whispers.wav_file(f"{seed}.wav", whispers.sound(seed)) for seed in (1, 2)]
    recordings = [Path(f"{seed}.wav").read_bytes() for seed in (1, 2)]
    # The server stops after half of the model's positions, less four.
    expected = whispers.from_transformers(whisper, sounds, language="en", max_new_tokens=16)
    with whisper_server(builder("whisper", precision="fp16").build(read_model(whisper)).model.path, "-nfa") as url:
        url, greedy = f"{url}/v1/audio/transcriptions", {"temperature_inc": 0, "best_of": 1}
        with client_of(url, body=greedy) as client:
            timed = client.send(transcriptions.request(client, recordings[0], language="de", timestamps=True)).value
            with pytest.raises(EndpointError, match="failed to read audio"):
                client.send(transcriptions.request(client, b"no sound"))
        with client_of(url, body={**greedy, "no_timestamps": True}) as client:
            found = [client.send(transcriptions.request(client, each, language="en")).value for each in recordings]
    assert [each.text.replace("\ufffd", "") for each in found] == expected
    assert timed.language == "german"
    assert " ".join(segment["text"] for segment in timed.segments).split() == timed.text.split() != []


COLUMNS_MODEL = """
import mlflow, pandas

class Model(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params):
        texts, files = model_input["text"], model_input["file"]
        if "poison" in list(texts):
            raise ValueError("no poison here")
        sizes = [len(text) / 2 or None for text in texts]
        return pandas.DataFrame({"text": texts + params["end"], "bytes": files.map(list), "size": sizes})

mlflow.models.set_model(Model())
"""


def test_mlflow_takes_raw_rows_and_gives_columns():
    import mlflow
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    inputs = Schema([ColSpec("string", "text"), ColSpec("binary", "file")])
    signature = mlflow.models.ModelSignature(inputs, params=ParamSchema([ParamSpec("end", "string", ".")]))
    code = str(write("columns.py", COLUMNS_MODEL))
    mlflow.pyfunc.save_model("model", python_model=code, signature=signature, pip_requirements=[])
    rows = pa.table({"file": [b"\xff\x00", b"", bytes(range(99))], "text": ["007", "", "東京\n"]})
    with mlflow_server("model") as url, client_of(f"{url}/invocations", body={"end": "!"}) as client:
        found = client.send(invocations.request(client, rows)).value.to_pydict()
        assert found == {
            "text": ["007!", "!", "東京\n!"],
            "bytes": [[255, 0], [], [*range(99)]],
            "size": [1.5, None, 1.5],
        }
        poison = pa.table({"file": [b""], "text": ["poison"]})
        for bad, message in ((poison, "no poison here"), (rows.select(["text"]), r"missing inputs \['file'\]")):
            with pytest.raises(EndpointError, match=message) as caught:
                client.send(invocations.request(client, bad))
            assert caught.value.fault is Fault.ROWS


@pytest.mark.thorough
@pytest.mark.parametrize("names", [["x"], ["x", "b"]])
def test_mlflow_takes_and_gives_tensors(names):
    import mlflow
    import onnx

    arrays = {name: np.arange(8, dtype=np.float32).reshape(2, 4) * (n + 1) for n, name in enumerate(names)}
    inputs = ", ".join(f"float[N,4] {name}" for name in names)
    text = f"net ({inputs}) => (float[N,3] y) {{ s = Sum({', '.join(names)}) y = MatMul(s, w) }}"
    graph = onnx.load(save_onnx("net.onnx", text, {"w": WEIGHT}))
    mlflow.onnx.save_model(graph, "model", signature=mlflow.models.infer_signature(arrays), pip_requirements=[])
    with mlflow_server("model") as url, client_of(f"{url}/invocations") as client:
        found = client.send(invocations.tensor_request(client, arrays)).value
    np.testing.assert_allclose(found["y"].to_pylist(), sum(arrays.values()) @ WEIGHT, rtol=1e-5)


@pytest.mark.thorough
def test_mlflows_sentence_transformers_flavour_gives_one_unnamed_column(bert):
    import mlflow
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(bert), device="cpu")
    mlflow.sentence_transformers.save_model(model, "model", pip_requirements=[])
    with mlflow_server("model") as url, client_of(f"{url}/invocations") as client:
        for texts in (PROMPTS, PROMPTS[:1]):
            found = client.send(invocations.request(client, pa.table({"text": texts}))).value
            np.testing.assert_allclose(found[invocations.UNNAMED].to_pylist(), model.encode(texts), atol=1e-5)
