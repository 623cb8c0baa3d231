"""What a task can own: its options, its files, several graphs, its scores."""

import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml

import pipeline
from pipeline import Encoded, Predictor, RequestError, RunError, Scorer, Task, read_model
from pipeline.config import BUNDLED
from pipeline.config.composer import Composer
from pipeline.models import named
from pipeline.tasks.table import bundled_tasks, make_task
from tests.makers import BRIEF, WEIGHT, affine_onnx, bert_folder, predict, save_onnx, write

MANUAL = Path(pipeline.__file__).parents[1] / "docs/extending.md"
STEP = np.random.default_rng(0).standard_normal((3, 3), np.float32)


def task_of(*overrides, **options):
    with Composer(overrides, **options) as composer:
        return make_task(composer.config()["task"])


@pytest.mark.slow
def test_the_manuals_task_matches_the_transformers_pipeline(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path, "my_conf"])
    for name, code in re.findall(r"```\w+\n# (my_conf/\S*fill_mask\S*)\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        write(name, code)
    model = bert_folder(Path("model"), "BertForMaskedLM")
    texts = ["a [MASK] sat", "[MASK] b c d e f", "no gap", "x " * 70 + "[MASK]"]
    expected = [row[0] for row in transformers.pipeline("fill-mask", "model", device="cpu")(texts[:2])]
    overrides = ["model=files", f"model.path={model}", "task=fill_mask", "job.on_error=skip"]
    with Predictor.open([*overrides, f"data.path={write('in.txt', chr(10).join(texts))}"], "my_conf") as predictor:
        table = predictor.predict(texts).to_pydict()
        assert predictor.predict([]).column_names == list(table)
    assert table["prediction"] == [*(row["token_str"] for row in expected), None, None]
    assert table["score"][:2] == pytest.approx([row["score"] for row in expected], abs=1e-5)
    record = pipeline.run([*overrides, "job=predict", "data.path=in.txt", "tracking=none"], "my_conf")
    assert (record.metrics.rows_failed, record.build.parity.agreement) == (2, 1)


@pytest.mark.parametrize("kind", bundled_tasks())
def test_a_tasks_yaml_lists_its_options_and_their_defaults(kind):
    listed = yaml.safe_load((BUNDLED / f"task/{kind.name}.yaml").read_text())
    assert listed == {"_target_": f"{kind.__module__}.{kind.__name__}", **{f.name: f.default for f in fields(kind)}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task=embed", "task.top_k=2"], "task.top_k is not a key of this task. It belongs to task=classify_image or"),
        (["task=generate", "+task.normalize=true"], "It belongs to task=embed"),
        (["task=embed", "task.max_lenght=2"], "Did you mean 'task.max_length'"),
        (["task.max_lenght=null"], "Did you mean 'task.max_length'"),
        (["task=classify_text", "task.top_k=0"], "task.top_k cannot be '0'"),
        (["task.max_length=many"], "Bad value for task.max_length"),
        (["task.normalize=perhaps"], "Bad value for task.normalize"),
    ],
)
def test_a_wrong_option_is_refused_before_any_model_is_loaded(overrides, message):
    with pytest.raises(RequestError, match=message):
        task_of(*overrides)


def test_options_take_their_types_and_unset_ones_of_other_tasks_pass():
    task = task_of("task=embed", "task.prompt=12", "task.max_length='8'", "task.top_k=1", "task.outputs=null")
    assert (task.prompt, task.max_length) == ("12", 8)
    assert task_of("task=generate", "task.prompt='\\${kept}'").prompt == "${kept}"


class Borrower:
    def __init__(self, top_k=3, max_length=None, prompt=None, prompt_name=None, normalize=None, outputs=None):
        self.top_k = top_k


@pytest.mark.parametrize("start", ["auto", "classify_text", "/schema/task@_here_"])
def test_a_users_yaml_can_start_from_a_bundled_one(start):
    write("mine/task/own.yaml", f"defaults: [{start}, _self_]\n_target_: {__name__}.Borrower")
    write("mine/task/old.yaml", f"defaults: [{start}, _self_]\n_target_: pipeline.tasks.classify.ClassifyText")
    assert [task_of(f"task={name}", config_dir="mine").top_k for name in ("own", "old")] == [1, 1]


class Distance(Scorer):
    def __init__(self):
        self.errors = []

    def add(self, labels, results):
        self.errors += [abs(float(label) - y[0]) for label, y in zip(labels, results["y"].to_pylist(), strict=True)]

    def metrics(self):
        return {"mean_error": float(np.mean(self.errors))}


class Unroll(Task):
    """The main graph once, and then a second one as often as a file beside the model says."""

    name = "unroll"
    files = ("{model}.json", "step.*")

    def graphs(self, model):
        return {"step": read_model(next(file for name, file in model.task_files.items() if name.startswith("step")))}

    def prepare(self, model, data):
        self.steps = json.loads(model.task_files[f"{model.files[0].name}.json"].read_text())

    def encode(self, rows):
        values = np.array([[len(text), 1, 2, 3] for text in rows.texts("text", 99)], np.float32)
        return Encoded(np.ones(len(rows), int), lambda positions: {"x": values[positions]})

    def infer(self, graph, feeds):
        state = graph.run(feeds)["y"]
        for _ in range(self.steps):
            (state,) = graph.parts["step"].run({"input": state}).values()
        return self.answer(feeds, {"y": state})

    def answer(self, feeds, outputs):
        return outputs

    def scorer(self, data, skip_unknown):
        return Distance()


@pytest.fixture
def unrolled():
    affine_onnx(Path("model/net.onnx"))
    save_onnx("model/step.onnx", "n (float[N,3] input) => (float[N,3] y) { y = MatMul(input, w) }", {"w": STEP})
    write("model/net.onnx.json", "2")
    write("mine/task/unroll.yaml", f"_target_: {__name__}.Unroll")
    write("in.csv", "text,label\n" + "".join(f"{'a' * n},0\n" for n in range(1, 7)))
    return [Path("model/net.onnx"), "in.csv", "hydra.searchpath=[file://mine]", "task=unroll"]


def unrolled_by_hand(steps=2):
    return np.array([[n, 1, 2, 3] for n in range(1, 7)]) @ WEIGHT @ np.linalg.matrix_power(STEP, steps)


def test_a_task_loops_over_several_graphs_and_scores_itself(unrolled):
    columns, record = predict(*unrolled, "data.label=label", "streams=2", "threads=2")
    np.testing.assert_allclose(columns["y"], unrolled_by_hand(), rtol=1e-5)
    assert record.metrics.mean_error == pytest.approx(np.abs(unrolled_by_hand()[:, 0]).mean(), rel=1e-5)
    write("model/net.onnx.json", "3")
    columns, changed = predict(*unrolled)
    np.testing.assert_allclose(columns["y"], unrolled_by_hand(3), rtol=1e-5)
    assert changed.model.sha256 != record.model.sha256


def test_every_graph_is_converted_and_the_gate_sees_the_whole_loop(unrolled):
    columns, record = predict(*unrolled, "precision=int8")
    error = np.abs(columns["y"] - unrolled_by_hand()).max() / np.abs(unrolled_by_hand()).max()
    assert 1e-4 < error == pytest.approx(record.build.parity.max_error, rel=0.01)
    with pytest.raises(RunError, match=r"step.onnx on onnxruntime at int8"):
        predict(*unrolled, "precision=int8", "parity.min_cosine=1")


@pytest.mark.slow
def test_several_graphs_of_two_formats_are_timed_together(unrolled):
    Path("model/step.onnx").unlink()
    layer = torch.nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.from_numpy(STEP.T.copy())
    dynamic = {"input": {0: torch.export.Dim("batch")}}
    torch.export.save(torch.export.export(layer, (torch.ones(2, 3),), dynamic_shapes=dynamic), "model/step.pt2")
    overrides = ["model=files", "model.path=model/net.onnx", "task=unroll", "tracking=none", "batch_size=6", *BRIEF]
    record = pipeline.run([*overrides, "data.path=in.csv"], "mine")
    answers = json.loads((record.folder / "answers.json").read_text())["outputs"]
    np.testing.assert_allclose(answers["y"], unrolled_by_hand(), rtol=1e-4)
    with pytest.raises(RequestError, match=r"several graphs.*data.path"):
        pipeline.run(overrides, "mine")


def test_the_cache_keeps_the_files_that_tasks_ask_for(command, unrolled, empty_cache):
    model = bert_folder(Path("bert"))
    before = read_model(model).sha256
    for name in ("source.spm", "normalizer.json", "notes.json"):
        write(model / name, "{}")
    command("cache", "add", "bert", model)
    kept = {file.name for file in named.get("bert").folder.iterdir()}
    assert {"source.spm", "normalizer.json"} <= kept and "notes.json" not in kept
    assert predict(model, "in.csv", "engine=torch")[1].model.sha256 != before == read_model(model).sha256
    command("cache", "add", "net", "model/net.onnx", "--also", "step.*")
    columns, _ = predict("cache", *unrolled[1:], "model.name=net")
    np.testing.assert_allclose(columns["y"], unrolled_by_hand(), rtol=1e-5)
