"""The gate's verdicts, and the gate against real servers."""

import subprocess
import sys

import numpy as np
import pytest

from pipeline import Predictor, RunError
from pipeline.build.endpoint_parity import judge_columns, judge_replies
from pipeline.config.schema import ParityConfig
from tests.endpoint.scripts import at
from tests.makers import write
from tests.servers import llama_server, mlflow_server, scripted

VECTORS = np.random.default_rng(0).normal(size=(20, 16))
ENTITY = {"label": "PER", "start": 0, "end": 3, "score": 0.9}


@pytest.mark.parametrize(
    ("local", "served", "limits", "cause"),
    [
        ({"embedding": VECTORS}, {"embedding": VECTORS.round(1)}, {}, None),
        ({"embedding": VECTORS}, {"embedding": VECTORS.round(1)}, {"min_cosine": 0.99999}, "min_cosine"),
        ({"embedding": VECTORS}, {"embedding": VECTORS.round(1)}, {"max_error": 1e-4}, "max_error"),
        ({"embedding": VECTORS}, {"embedding": VECTORS[::-1]}, {}, "pooling"),
        ({"embedding": VECTORS}, {"embedding": VECTORS * 1.2}, {}, "normalisation"),
        ({"embedding": VECTORS}, {"embedding": VECTORS[:, :8]}, {}, "shape"),
        ({"embedding": VECTORS}, {"vector": VECTORS}, {}, "no column 'embedding'"),
        ({"prediction": ["a", "b"], "score": [0.9, 0.8]}, {"prediction": ["a", "b"]}, {}, None),
        ({"prediction": ["a", "b"], "score": [0.9, 0.8]}, {"prediction": ["a", "b"], "score": [4.0, 3.0]}, {}, "cos"),
        ({"prediction": ["a", "b"]}, {"prediction": ["a", "a"]}, {}, "is 0.500"),
        ({"prediction": ["a", "b"]}, {"prediction": ["a", "a"]}, {"min_agreement": 0.5}, None),
        ({"entities": [[ENTITY], []]}, {"entities": [[ENTITY | {"score": 0.8}], []]}, {}, None),
        ({"entities": [[ENTITY], []]}, {"entities": [[ENTITY | {"end": 4}], []]}, {}, "entities"),
        ({"entities": [[ENTITY]] + [[]] * 99}, {"entities": [[]] * 100}, {}, "is 0.000"),
        ({"entities": [[], []]}, {"entities": [[], []]}, {}, None),
    ],
)
def test_columns(local, served, limits, cause):
    shortfall = judge_columns(local, served, ParityConfig(**limits)).shortfall
    assert cause in shortfall if cause else shortfall is None


@pytest.mark.parametrize(
    ("replies", "counts", "agreement", "cause"),
    [
        (["abcd", " efgh"], [5, 6], 1, None),
        (["abcd", "efXh"], [None, None], 6 / 7, None),
        (["aXcd", "e"], [5, 6], 2 / 4, "min_agreement"),
        (["abcd", "efgh"], [5, 9], 1, "chat template"),
    ],
)
def test_replies(replies, counts, agreement, cause):
    local = {"prediction": ["abcd", "efgh"], "prompt_tokens": [5, 6]}
    verdict = judge_replies(local, {"prediction": replies, "prompt_tokens": counts}, ParityConfig(), list)
    assert verdict.figures["agreement"] == pytest.approx(agreement)
    assert cause in verdict.shortfall if cause else verdict.shortfall is None


def test_one_long_reply_that_is_right_does_not_outweigh_the_wrong_ones():
    local, served = ({"prediction": ["a" * 50, *rest]} for rest in ("bc", "xy"))
    assert "only 1 of 3 replies" in judge_replies(local, served, ParityConfig(), list).shortfall


def gate(url, *overrides):
    Predictor.open([*at(url), *overrides]).close()


def q8_gguf(repo):
    from huggingface_hub import snapshot_download

    from pipeline.engines.ggml.convert import find_converter

    folder = snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    command = [sys.executable, find_converter(None), folder, "--outfile", "q8.gguf", "--outtype", "q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    return "q8.gguf"


@pytest.mark.slow
def test_llama_cpp_with_the_wrong_pooling_is_refused_and_a_quantised_one_is_not():
    gguf = q8_gguf("sentence-transformers/all-MiniLM-L6-v2")
    with llama_server(gguf, "--embeddings", "--pooling", "mean") as url:
        gate(f"{url}/v1", "model=minilm")
        with pytest.raises(RunError, match="normalisation"):
            gate(f"{url}/v1", "model=minilm", "engine.options.body.embd_normalize=-1")
    with llama_server(gguf, "--embeddings", "--pooling", "cls") as url, pytest.raises(RunError, match="pooling"):
        gate(f"{url}/v1", "model=minilm")


@pytest.mark.slow
@pytest.mark.thorough
def test_llama_cpp_with_the_wrong_template_is_refused_and_a_quantised_one_is_not():
    gguf = q8_gguf("HuggingFaceTB/SmolLM2-135M-Instruct")
    with llama_server(gguf) as url:
        gate(f"{url}/v1", "model=smollm2")
        gate(f"{url}/v1/completions", "model=smollm2")
    with llama_server(gguf, "--chat-template", "chatml") as url, pytest.raises(RunError, match="chat template"):
        gate(f"{url}/v1", "model=smollm2")


@pytest.mark.slow
def test_mlflow_serving_other_pooling_is_refused(bert):
    import mlflow.pyfunc

    script = f"""
import mlflow, transformers

class Pooled(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        options = dict(return_tensors=True, tokenize_kwargs=dict(truncation=True))
        self.embed = transformers.pipeline("feature-extraction", {str(bert)!r}, **options)

    def predict(self, context, model_input, params=None):
        states = [self.embed(text)[0] for text in model_input["text"]]
        return model_input.assign(embedding=[(s[0] if params["first"] else s.mean(0)).tolist() for s in states])

mlflow.models.set_model(Pooled())
"""
    signature = mlflow.models.infer_signature({"text": "a"}, params={"first": False})
    mlflow.pyfunc.save_model(
        "served", python_model=str(write("pooled.py", script)), signature=signature, pip_requirements=[]
    )
    with mlflow_server("served") as url:
        gate(f"{url}/invocations", "model=files", f"model.path={bert}")
        with pytest.raises(RunError, match="pooling"):
            gate(f"{url}/invocations", "model=files", f"model.path={bert}", "engine.options.body.first=true")


@pytest.mark.slow
@pytest.mark.thorough
def test_other_transcripts_are_refused(whisper):
    model = ["model=files", f"model.path={whisper}", "task.language=en"]
    with Predictor.open([*model, "engine=torch", "stages.build.reference=false"]) as local:

        def heard(seen):
            clip = seen.body[seen.body.index(b"RIFF") : seen.body.rindex(b"\r\n--")]
            return {"text": local.predict([clip])["prediction"][0].as_py()}

        with scripted(heard) as server:
            gate(f"{server.url}/v1", *model)
            server.script = [{"text": "Thanks for watching."}]
            with pytest.raises(RunError, match="character error rate"):
                gate(f"{server.url}/v1", *model)
