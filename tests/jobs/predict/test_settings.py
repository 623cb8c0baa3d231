import copy
import json
import shutil
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from pipeline import GraphBuilder, read_model
from pipeline.config.schema import DataConfig
from pipeline.jobs.predict.settings import deciding_settings, why_not_reusable
from pipeline.tasks.scoring import ClassScorer
from pipeline.tasks.word_errors import WordScorer
from tests.makers import affine_onnx, predict, save_onnx, write
from tests.task_cases import built

OWN_TASK = """
from pipeline.tasks.tensors import Tensors

class Mine(Tensors):
    def __init__(self, note=None, api_key=None):
        self.note, self.api_key = note, api_key
"""


def settings(context, scorer=None):
    return deciding_settings(context, context.prepared_task, scorer)


@pytest.fixture
def context(net):
    np.save("rows.npy", np.random.default_rng(0).normal(size=(20, 4)))
    return built(net, "rows.npy")


def test_every_key_of_the_config_has_its_place(context):
    """A new key must go into `deciding_settings`, or into a row's key, or be shown here to decide nothing."""
    in_settings = {"model", "task", "engine", "engine_options", "precision", "device", "seed", "data", "stages"}
    of_no_result = {"threads", "streams", "batch_size", "parity", "job", "tracking", "sweep", "tune", "output_dir"}
    of_no_result |= {"steps", "step", "objective", "timeout_s", "price_per_hour"}
    assert context.config.keys() - in_settings - of_no_result == set()
    in_keys = {"path", "column", "limit", "inputs", "format", "encoding", "delimiter", "header_line", "quoted", "sheet"}
    in_keys |= {"decimal", "max_cell_bytes", "group"}
    in_settings = {"label", "max_pixels", "shapes", "dtypes", "gaps_as_nan"}
    assert {key.name for key in fields(DataConfig)} == in_keys | in_settings | {"sequence_length"}


def test_the_input_and_the_speed_decide_nothing(context, net, empty_cache):
    write("other.csv", 'id;x\n1;"[1,2,3,4]"\n')
    shutil.copytree(net.parent, moved := net.parent.with_name(f"{net.parent.name}-moved"))
    other = built(moved / net.name, "other.csv", "threads=1", "batch_size=3", "seed=4", "data.max_cell_bytes=99")
    assert settings(other) == settings(context)
    assert why_not_reusable(settings(context), json.loads(json.dumps(settings(other)))) is None


def test_each_difference_is_named(context, net):
    before = settings(context)

    def why(**changes):
        other = copy.copy(context)
        other.build = replace(context.build, **changes)
        return why_not_reusable(before, settings(other))

    assert why(target=replace(context.build.target, precision="int8")) == "precision was fp32, and is int8"
    engine = type(context.build.engine)({"fusion": "on"})
    assert why(engine=engine) == "engine.options.fusion was unset, and is on"
    engine.options, engine.version = {}, lambda: "9.9.9"
    assert why(engine=engine).endswith("and is 9.9.9")
    assert why(notes={"fusion": {"used": True}}, model=replace(context.model, sha256="fused")) is None

    context.config.data.gaps_as_nan = True
    assert why_not_reusable(settings(context), before) == "data.gaps_as_nan was true, and is unset"
    affine_onnx(net, weight=np.ones((4, 3), np.float32))
    assert why_not_reusable(before, settings(built(net, "rows.npy"))).startswith("model was net.onnx (")


def test_a_label_counts_only_if_its_scorer_saves_a_column(context):
    before = settings(context)
    assert settings(context, WordScorer({}, True)) == before
    assert (
        why_not_reusable(before, settings(context, object.__new__(ClassScorer))) == "data.label was unset, and is set"
    )


def test_a_limit_may_rise():
    low, high = {"data.max_pixels": "99"}, {"data.max_pixels": "100"}
    assert why_not_reusable(low, high) is None
    assert why_not_reusable(high, low) == "data.max_pixels was 100, and is 99"


def test_a_users_task_counts_by_its_code_and_its_attributes(context, net, monkeypatch):
    write("my_task.py", OWN_TASK)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "my_task", raising=False)
    context.prepared_task = task = __import__("my_task").Mine("x" * 500, "hunter2-hunter2")
    task.prepare(context.model, context.data)
    before = settings(context)
    assert "hunter" not in str(before) and max(map(len, before.values())) <= 60
    for name, value in [("note", "x" * 501), ("api_key", "hunter3-hunter3")]:
        context.prepared_task = changed = copy.copy(task)
        setattr(changed, name, value)
        assert why_not_reusable(before, settings(context)).startswith(f"task.{name} was ")
    context.prepared_task = task
    assert settings(context) == before
    write("my_task.py", OWN_TASK + "    gain = 2\n")
    assert why_not_reusable(before, settings(context)).startswith("the code in my_task was ")


def test_texts_and_numbers_differ(context):
    found = set()
    for context.task.outputs in (1, "1", '"1"', [1], "[1]", True, "true", "", " ", "a\nb", "a\\nb", None, "unset"):
        found.add(settings(context).get("task.outputs"))
    assert len(found) == 13


def updated(model, rows, *overrides):
    np.save("rows.npy", rows)
    return predict(Path(model), "rows.npy", "precision=int8", "job.update=true", *overrides)[1]


@pytest.mark.slow
def test_an_update_keeps_its_layers_in_float_while_they_pass(caplog):
    """A huge row ruins the first layer's int8 scale. That layer ignores what makes it huge."""
    generator = np.random.default_rng(0)
    weights = {name: generator.normal(size=(32, 32)).astype(np.float32) for name in "vw"}
    weights["v"] -= weights["v"].mean(axis=0)
    save_onnx("two.onnx", "n (float[N,32] x) => (float[N,32] y) { a = MatMul(x, v) y = MatMul(a, w) }", weights)
    plain, huge = generator.normal(size=(20, 32)), generator.normal(size=(20, 32)) + 1000

    assert updated("two.onnx", plain).build.int8.float_layers == []
    grown = updated("two.onnx", np.vstack([plain, huge]))
    assert (len(grown.build.int8.float_layers), grown.metrics.rows_reused) == (1, 20)
    assert caplog.text.count("misses the gate on today's rows") == 1
    shrunk = updated("two.onnx", plain)
    assert (shrunk.build.int8, shrunk.metrics.rows_reused) == (grown.build.int8, 20)
    assert caplog.text.count("The earlier int8 build") == 1
    for limit, reused in [(0.98, 20), (0.985, 0)]:
        assert updated("two.onnx", plain, f"parity.min_cosine={limit}").metrics.rows_reused == reused
    assert updated("two.onnx", plain, "job.update=false").build.int8.float_layers == []


@pytest.mark.slow
def test_an_update_keeps_its_calibration_while_it_passes(empty_cache, caplog):
    generator = np.random.default_rng(0)
    weights = {"w": generator.normal(size=(3, 2, 1)).astype(np.float32)}
    save_onnx("conv.onnx", "net (float[N,2,4] x) => (float[N,3,4] y) { y = Conv(x, w) }", weights)
    rows = generator.normal(size=(80, 2, 4))
    first = updated("conv.onnx", rows[:64])
    shutil.rmtree(empty_cache)
    assert updated("conv.onnx", rows[:64]).metrics.rows_reused == 64
    grown = updated("conv.onnx", rows)
    assert (grown.build.int8, grown.metrics.rows_reused, grown.build.parity.rows) == (first.build.int8, 64, 48)
    assert "The earlier int8 build" not in caplog.text

    wider = updated("conv.onnx", np.vstack([rows[:4], rows * 50]))
    assert wider.build.int8.key != first.build.int8.key and "misses the gate" in caplog.text
    shutil.rmtree(empty_cache)
    assert updated("conv.onnx", rows * 50).metrics.rows_reused == 80 and "has left the cache" in caplog.text


@pytest.mark.parametrize(
    "damage", [{"float_layers": ["MatMul_0"]}, {"float_layers": 1}, {"key": "../x"}, {"recipe": ""}]
)
def test_a_damaged_note_on_int8_is_ignored(net, damage):
    def notes(earlier):
        settings = {"precision": "int8", "earlier_int8": earlier}
        return GraphBuilder("onnxruntime").use_cpu().with_config(settings).build(read_model(net)).notes["int8"]

    assert notes(notes(None) | damage) == notes(None)
