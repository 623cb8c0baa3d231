import shutil

import mlflow
import numpy as np
import onnx
import pytest
import torch
import transformers

from pipeline import GraphBuilder, Predictor, RequestError
from pipeline.sources.mlflow import MlflowSource
from tests.frozen_builds import frozen
from tests.makers import WEIGHT, affine_onnx, mlp, write

X = np.ones((2, 4), np.float32)
# Left to itself, MLflow works out the requirements by loading the model in a subprocess.
QUICKLY = {"pip_requirements": []}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    mlflow.set_tracking_uri(uri := f"sqlite:///{folder}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("models", folder.as_uri()))
    yield uri
    mlflow.set_tracking_uri(None)


def answer(store, uri, trust=False):
    model = MlflowSource(uri=uri, tracking_uri=store, trust=trust).load()
    with GraphBuilder("onnxruntime" if model.format == "onnx" else "torch").use_cpu().build(model).open() as graph:
        return next(iter(graph.run({graph.inputs[0].name: X}).values()))


@pytest.mark.slow
def test_onnx_by_run_version_and_moving_alias(store):
    for factor in (1, 2):
        with mlflow.start_run() as run:
            model = onnx.load(affine_onnx("net.onnx", weight=WEIGHT * factor))
            mlflow.onnx.log_model(model, name="net", registered_model_name="net", **QUICKLY)
        mlflow.MlflowClient().set_registered_model_alias("net", "best", factor)
        for uri in (f"runs:/{run.info.run_id}/net", f"models:/net/{factor}", "models:/net@best", "models:/net/latest"):
            np.testing.assert_allclose(answer(store, uri), X @ WEIGHT * factor, rtol=1e-6)
    with pytest.raises(RequestError, match="Cannot fetch models:/net/9"):
        answer(store, "models:/net/9")


def test_the_pytorch_flavour(store):
    module = mlp()
    with mlflow.start_run():
        exported = mlflow.pytorch.log_model(module, name="a", input_example=X, serialization_format="pt2", **QUICKLY)
        pickled = mlflow.pytorch.log_model(module, name="b", serialization_format="pickle", **QUICKLY)
    with pytest.raises(RequestError, match=r"model.trust=true"):
        answer(store, pickled.model_uri)
    for got in (answer(store, exported.model_uri), answer(store, pickled.model_uri, trust=True)):
        np.testing.assert_allclose(got, module(torch.from_numpy(X)).detach(), atol=1e-6)


def registered(folder, name):
    with mlflow.start_run() as run:
        mlflow.log_artifacts(folder, "model")
    (client := mlflow.MlflowClient()).create_registered_model(name)
    client.create_model_version(name, f"{run.info.artifact_uri}/model", run.info.run_id)
    return ["model=mlflow", f"model.uri=models:/{name}/1", "device=cpu", "stages.build.reference=false"]


def test_an_export_runs_from_the_registry(store, net):
    frozen(net, to="export/data")
    write("export/MLmodel", "flavors: {python_function: {data: data}}")
    with Predictor.open([*registered("export", "export"), f"tracking.uri={store}"]) as predictor:
        np.testing.assert_allclose(predictor.predict(X)["y"].to_pylist(), X @ WEIGHT, rtol=1e-6)


def test_what_the_first_release_registered_still_loads(store, sentiment):
    """It stored a model's own files beside a manifest, where it did not use the onnx flavour."""
    manifest = mlflow.models.Model(metadata={"engine": "torch"})
    manifest.add_flavor("inference_pipeline", data=".").save(shutil.copytree(sentiment, "old") + "/MLmodel")
    with Predictor.open([*registered("old", "old"), f"tracking.uri={store}", "engine=torch"]) as predictor:
        (ours,) = predictor.predict(["a cat"]).to_pylist()
    (theirs,) = transformers.pipeline("text-classification", str(sentiment), device="cpu")("a cat")
    assert (ours["prediction"], ours["score"]) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-5))
