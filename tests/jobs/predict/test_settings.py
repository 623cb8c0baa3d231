import copy
import json
import shutil
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.config.schema import DataConfig
from pipeline.jobs.predict.settings import deciding_settings, why_not_reusable
from pipeline.tasks.scoring import ClassScorer
from pipeline.tasks.word_errors import WordScorer
from tests.makers import affine_onnx, save_onnx, write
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
    assert context.config.keys() - in_settings - of_no_result - {"steps", "step", "objective", "timeout_s"} == set()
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
    context.config.data.label = "truth"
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


def test_int8_says_when_it_followed_the_data(context, net):
    dynamic = settings(built(net, "rows.npy", "precision=int8"))
    np.save("more.npy", np.random.default_rng(1).normal(size=(30, 4)))
    grown = built(net, "more.npy", "precision=int8")
    assert settings(grown) == dynamic
    grown.build.notes["int8"]["float_layers"] = ["MatMul_0"]
    assert "keeps other layers" in why_not_reusable(dynamic, settings(grown))


@pytest.mark.slow
def test_a_calibrated_build_counts_by_its_rows_and_can_be_fixed(monkeypatch):
    weights = {"w": np.random.default_rng(0).normal(size=(3, 2, 1)).astype(np.float32)}
    save_onnx("conv.onnx", "net (float[N,2,4] x) => (float[N,3,4] y) { y = Conv(x, w) }", weights)
    for seed in (0, 1):
        np.save(f"{seed}.npy", np.random.default_rng(seed).normal(size=(64, 2, 4)))
    first, other = (built("conv.onnx", f"{seed}.npy", "precision=int8") for seed in (0, 1))
    why = why_not_reusable(settings(first), settings(other))
    assert "calibrated on other rows" in why and "build.int8.file" in why

    shutil.copytree(Path(first.record.build.int8.file).parent, "fixed")
    assert settings(built("fixed/model.onnx", "0.npy")) == settings(built("fixed/model.onnx", "1.npy"))

    before = settings(first)
    monkeypatch.setenv("PIPELINE_CACHE", str(Path("emptied").absolute()))
    np.savez("renamed.npz", x=np.load("0.npy"), id=np.arange(64))
    assert settings(built("conv.onnx", "renamed.npz", "precision=int8")) == before
