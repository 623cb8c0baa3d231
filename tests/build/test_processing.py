"""Pixel scaling, pooling and the choice of classes run with the model. The reference libraries give the answers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

from pipeline import GraphBuilder, Predictor, RequestError, read_model
from pipeline.config.check import checked
from pipeline.engines.onnxruntime.session import OnnxRuntimeSession
from pipeline.engines.torch import TorchEngine
from pipeline.engines.torch.processing import TORCH
from pipeline.jobs.timing import TimingPlan, measure
from pipeline.predictor.context import context_with
from pipeline.predictor.opening import built_context
from pipeline.process.parent import quietly
from pipeline.runs.launch import Launch
from pipeline.tasks.embed import Embed
from pipeline.tasks.pooling import Pooling
from tests.makers import BRIEF, bert_folder, photo, save_onnx

TEXTS = ["a cat", "it rained, and the dog ran far", "", "no 1"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
CPU = ["device=cpu", "threads=1"]
WAYS = [
    pytest.param(["engine=torch", *CPU], id="torch"),
    pytest.param(["engine=onnxruntime", *CPU], id="onnxruntime", marks=pytest.mark.slow),
    pytest.param(["engine=onnxruntime", "engine.options.io_binding=true", *CPU], id="bound", marks=pytest.mark.slow),
    pytest.param(["engine=openvino", *CPU], id="openvino", marks=pytest.mark.slow),
    pytest.param(["engine=xla", *CPU], id="xla", marks=pytest.mark.slow),
    pytest.param(["device=vulkan", "device.allow_software=true"], id="vulkan", marks=pytest.mark.slow),
    pytest.param(["engine=torch_compile", *CPU], id="compiled", marks=[pytest.mark.slow, pytest.mark.thorough]),
]


@pytest.fixture(scope="session")
def embedder(bert, tmp_path_factory):
    """Every pooling mode, every kind of step, a prompt that is left out of the pooling, and a cut."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    steps = [modules.Transformer(str(bert)), modules.Pooling(32, MODES, include_prompt=False)]
    steps += [modules.Dense(32 * len(MODES), 24, activation_function=torch.nn.GELU(), use_residual=True)]
    steps += [modules.Dense(24, 24, activation_function=each()) for each in (torch.nn.ReLU, torch.nn.SiLU)]
    steps += [modules.Dense(24, 24), modules.LayerNorm(24), modules.Normalize()]
    settings = {"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 20}
    library = SentenceTransformer(modules=steps, device="cpu", **settings)
    library.save(str(folder := tmp_path_factory.mktemp("embedder")))
    return folder, library.encode(TEXTS)


@pytest.fixture(scope="session")
def classifier(resnet, tmp_path_factory):
    """Twenty classes, of which 0 and 1 are masked, and 3 and 7 tie as the best."""
    folder = shutil.copytree(resnet, tmp_path_factory.mktemp("many") / "model")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], num_labels=20)
    module = transformers.ResNetForImageClassification(config).eval()
    last = module.classifier[1]
    last.weight.data[[3, 7]], last.bias.data[[3, 7]] = 0, 3
    last.bias.data[[0, 1]] = torch.finfo().min
    module.save_pretrained(folder)
    for seed in range(3):
        photo(seed).save(folder.parent / f"{seed}.png")
    return folder, module, [str(folder.parent / f"{seed}.png") for seed in range(3)]


def on(folder, *overrides):
    return ["model=files", f"model.path={folder}", *overrides]


def crossings(overrides, rows):
    """A predictor's columns, and the type and shape of all that went to its session and came back."""
    with Predictor.open(overrides) as predictor:
        session, sent, fetched = predictor.graphs[0]._session, {}, {}
        fetch = session.fetch

        def watched(feeds, names):
            outputs = fetch(feeds, names)
            sent.update({name: array.dtype.name for name, array in feeds.items()})
            fetched.update({name: array.shape for name, array in outputs.items()})
            return outputs

        session.fetch = watched
        return predictor.predict(rows).to_pydict(), sent, fetched


def crossings_on(way, overrides, rows):
    # torchax changes torch for the whole process, and a process has one Vulkan adapter.
    if {"engine=xla", "device=vulkan"} & set(way):
        return quietly(crossings, [*overrides, *way], rows, timeout_s=600)
    return crossings([*overrides, *way], rows)


@pytest.mark.parametrize("way", WAYS)
def test_one_vector_a_row_leaves_the_device(embedder, way):
    folder, expected = embedder
    columns, _, fetched = crossings_on(way, on(folder), TEXTS)
    assert fetched == {"answer.embedding": (len(TEXTS), 20)}
    np.testing.assert_allclose(columns["embedding"], expected, atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_images_cross_as_bytes_and_only_the_best_classes_come_back(classifier, way):
    folder, module, files = classifier
    columns, sent, fetched = crossings_on(way, on(folder, "task.top_k=4"), files)
    assert sent == {"pixel_values.bytes": "uint8"}
    assert max(shape[1] for shape in fetched.values()) == 4
    pixels = transformers.ConvNextImageProcessorPil.from_pretrained(folder)([photo(n) for n in range(3)])
    scores, classes = module(torch.tensor(np.array(pixels["pixel_values"]))).logits.softmax(1).detach().topk(4)
    np.testing.assert_allclose(columns["top_scores"], scores, atol=1e-5)
    expected = [["LABEL_3", "LABEL_7", *(f"LABEL_{n}" for n in row[2:])] for row in classes.tolist()]
    assert columns["top_predictions"] == expected


def test_a_builds_graph_still_gives_the_models_own_outputs_for_any_input(classifier):
    folder, module, _ = classifier
    build = built_context(on(folder, "engine=torch", *CPU), None, "config").build
    assert build.notes["processing"] == {"on_device": ["pixel scaling", "postprocessing"]}
    noise = torch.randn(2, 3, 32, 32) * 9
    for graph in (build.open(), GraphBuilder("torch").use_cpu().build_from_files(folder)):
        with graph:
            outputs = graph.run({"pixel_values": noise.numpy()})
        assert list(outputs) == ["logits"]
        np.testing.assert_allclose(outputs["logits"], module(noise).logits.detach(), atol=1e-4)
    with build.as_one_model().open() as graph, pytest.raises(RequestError, match="takes images of 8 bits"):
        graph.run({"pixel_values": noise.numpy()})


def test_a_model_that_a_stage_puts_in_its_place_is_the_one_that_runs(bert):
    build = built_context(on(bert, "engine=torch", *CPU), None, "config").build
    other = read_model(bert_folder("other", hidden_size=16))
    for model in (other, replace(build.model, path=other.path)):
        with replace(build, model=model).open() as graph:
            assert (graph.postprocess_key, graph.outputs[0].shape[-1]) == (None, 16)
    with replace(build, engine=type("OwnEngine", (TorchEngine,), {"__module__": "own"})()).open() as graph:
        assert graph.postprocess_key is None


def test_the_gate_keeps_a_formula_that_the_engine_gets_wrong_on_the_host(embedder, empty_cache, monkeypatch):
    folder, expected = embedder
    monkeypatch.setitem(TORCH, "largest", lambda x, axis: x.amin(axis, keepdim=True))
    overrides = on(folder, "engine=torch", "stages.build.reference=false", *CPU)
    note = built_context(overrides, None, "config").build.notes["processing"]
    assert note == {"on_device": [], "reason": "Its 'embedding' is not what NumPy makes of the same outputs"}
    with Predictor.open(overrides) as predictor:
        np.testing.assert_allclose(predictor.predict(TEXTS)["embedding"].to_pylist(), expected, atol=1e-5)


def test_the_gate_checks_the_choice_of_classes_though_some_are_masked(classifier, empty_cache, monkeypatch):
    monkeypatch.setitem(TORCH, "joined", lambda *parts: torch.cat(parts[::-1], 1))
    build = built_context(on(classifier[0], "engine=torch", "task.top_k=2", *CPU), None, "config").build
    assert "'classes' is not what NumPy makes" in build.notes["processing"]["reason"]


class FirstToken(Embed):
    def prepare(self, model, data):
        super().prepare(model, data)
        self.pooling, self.normalize = Pooling(("cls",)), True


def test_a_users_subclass_decides_its_own_pooling(bert):
    ids = transformers.AutoTokenizer.from_pretrained(bert)("a cat", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(bert)(**ids).last_hidden_state[:, 0].detach()
    expected /= expected.norm()
    own = ["task=embed", f"task._target_={__name__}.FirstToken", "engine=torch", *CPU]
    with Predictor.open(on(bert, *own)) as predictor:
        np.testing.assert_allclose(predictor.predict(["a cat"])["embedding"].to_pylist(), expected, atol=1e-5)


def looked_up(bert, output, opset=18):
    """An ONNX file whose output is a row of a table for each token. That of the letter z holds NaN."""
    folder = shutil.copytree(bert, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    table = np.random.default_rng(0).normal(size=(81, 12)).astype(np.float32)
    table[5 + 25, 11] = np.nan
    body = {
        "last_hidden_state": "(float[N,T,12] last_hidden_state) { last_hidden_state = Gather(w, input_ids) }",
        "logits": '(float[N,12] logits) { each = Gather(w, input_ids) logits = Einsum<equation="ntc->nc">(each) }',
    }[output]
    text = f"net (int64[N,T] input_ids) => {body}"
    model = onnx.load(path := save_onnx(f"{folder}/model.onnx", text, {"w": table}))
    model.opset_import[0].version = opset
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return Path(folder), table


@pytest.mark.parametrize("opset", [10, 11, 13, 18])
def test_a_users_onnx_file_of_any_age_with_no_mask(bert, opset):
    folder, table = looked_up(bert, "last_hidden_state", opset)
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text(json.dumps({"pooling_mode": ["max", "cls"]}))
    kinds = {"": "Transformer", "pooling": "Pooling"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    with Predictor.open(on(folder, "job.on_error=skip", *CPU)) as predictor:
        columns = predictor.predict(["a b", "a z"]).to_pydict()
        assert bool(predictor.graphs[0].postprocess_key) == (opset > 10)
    np.testing.assert_allclose(columns["embedding"][0], [*table[[2, 5, 6, 3]].max(0), *table[2]], atol=1e-6)
    assert "NaN" in columns["error"][1]


def test_nan_in_a_class_that_is_not_the_best_fails_its_row(bert):
    folder, table = looked_up(bert, "logits")
    config = {"architectures": ["BertForSequenceClassification"], "problem_type": "multi_label_classification"}
    config |= {"model_type": "bert", "id2label": {n: f"c{n}" for n in range(12)}}
    (folder / "config.json").write_text(json.dumps(config))
    columns, _, fetched = crossings(on(folder, "job.on_error=skip", *CPU), ["a b", "a z"])
    assert "answer.classes" in fetched
    assert columns["prediction"] == [f"c{table[[2, 5, 6, 3]].sum(0).argmax()}", None]
    assert "NaN" in columns["error"][1]


def test_a_benchmark_times_the_answers_and_keeps_a_sample_of_the_models_own_outputs(bert, monkeypatch):

    folder, _ = looked_up(bert, "last_hidden_state")
    with Launch(on(folder, "data.sequence_length=2", "tracking=none", *CPU, *BRIEF)) as launch:
        context = context_with("build", checked(launch.compose()))
    fetch, fetched = OnnxRuntimeSession.fetch, []
    monkeypatch.setattr(OnnxRuntimeSession, "fetch", lambda *call: fetched.append(call[2]) or fetch(*call))
    repeat = measure(context.build, context.workload(1, under_load=False), TimingPlan(0, 0, 3, 3))
    assert fetched == [("last_hidden_state",), *[("answer.embedding",)] * 3]
    assert list(repeat.answers) == ["last_hidden_state"]
