import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.config.composer import Composer
from pipeline.config.schema import DataConfig
from pipeline.config.steps import steps_of
from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError
from pipeline.jobs.chain.check import check_chain
from pipeline.sources.local import FilesSource
from pipeline.tasks.embed import Embed
from tests import makers, whispers


class OwnTask(Embed):
    """A user's task, whose columns nobody knows before it runs."""


def chain(*overrides, path="rows.csv"):
    with Composer(["job=predict", "device=cpu", f"data.path={path}", *overrides]) as composer:
        return steps_of(composer.config())


def check(*overrides, path="rows.csv"):
    check_chain(chain(*overrides, path=path), Dataset(DataConfig(path=path)))


@pytest.fixture(autouse=True)
def _rows():
    makers.write("rows.csv", "text,stars,mood_label\ngood,5,POSITIVE\nbad,1,NEGATIVE\n")


@pytest.fixture
def two(sentiment, bert):
    return [f"steps.mood.model.path={sentiment}", f"steps.vector.model.path={bert}"]


@pytest.fixture
def _no_weights(monkeypatch):
    monkeypatch.setattr(FilesSource, "load", lambda _: pytest.fail("A model was loaded before the refusal."))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps.b.data.column=txet", "rows.csv nor an earlier step has a column 'txet'. Did you mean 'text'?"),
        ("steps.b.where.aa_prediction=x", "mean 'a_prediction'? Choose from: text, stars, mood_label, a_COLUMN."),
        ("steps.b.data.label=b_prediction", "Step 'b': It names 'b_prediction', a result of its own."),
        ("steps.a.task.template={b_prediction}", "Step 'a': It names 'b_prediction', a result of the later step 'b'."),
        ("steps.b.device=cpu:7", "Step 'b': "),
        ("steps.b.stages.more=no.such", "Step 'b': Cannot import stages.more._target_"),
    ],
)
def test_what_the_request_shows_is_refused_before_any_model_is_looked_for(override, message):
    with pytest.raises(RequestError, match=re.escape(message)) as refusal:
        check("steps.a.model.path=absent", "steps.b.model.path=absent", override)
    assert "absent" not in str(refusal.value)


def test_the_columns_of_named_tasks_clash_before_any_model_is_looked_for():
    steps = ["steps.a={model:{path:absent},task:{name:classify_text,top_k:2}}"]
    steps += ["+steps.A_top={model:{path:absent},task:{name:tensors,outputs:[scores]}}"]
    with pytest.raises(RequestError, match="Step 'A_top': It gives the column 'A_top_scores', and the step 'a' has"):
        check(*steps)


@pytest.mark.slow
@pytest.mark.usefixtures("_no_weights")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["steps.vector.data.column=mood_predicton"], "(classify_text) gives no column 'mood_predicton'. Did you mean"),
        (["steps.vector.where.mood_prediction=[NEUTRAL,negative]"], "never predicts. Did you mean 'NEGATIVE'?"),
        (["steps.vector.where.mood_score=high"], "where.mood_score asks for 'high', but the column holds float"),
        (["steps.mood.task.top_k=2", "steps.vector.data.column=mood_top_predictions"], "embed reads text, and"),
        (["steps.mood.task.top_k=2", "steps.vector.where.mood_top_scores=1"], "names a column of lists"),
        (["steps.vector.task.max_new_tokens=3"], "Step 'vector': task.max_new_tokens does not apply to the task embed"),
        (["steps.vector.model.path=absent"], "absent"),
    ],
)
def test_what_the_config_files_show_is_refused_before_any_weights_are_read(two, overrides, message):
    with pytest.raises(RequestError, match=re.escape(message)) as refusal:
        check(*two, *overrides)
    assert str(refusal.value).startswith("Step 'vector': ")


@pytest.mark.usefixtures("_no_weights")
def test_a_result_may_not_have_the_name_of_an_input_column_in_any_case(two):
    makers.write("rows.csv", "text,Mood_Score\ngood,5\n")
    with pytest.raises(RequestError, match=r"Step 'mood': It gives the column 'mood_score', and .* has 'Mood_Score'"):
        check(*two)


def test_a_sound_chain_passes_and_builds_nothing(two, monkeypatch):
    monkeypatch.setattr("pipeline.build.builder.GraphBuilder.build", lambda *_: pytest.fail("A model was built."))
    where = "steps.vector.where={Mood_Prediction:[NEGATIVE,null],stars:1}"
    check(*two, "steps.mood.data.label=mood_label", "steps.vector.data.column=mood_prediction", where)


@pytest.mark.slow
def test_labels_are_checked_now_only_where_the_step_scores_every_row(two):
    makers.write("rows.csv", "text,stars,truth\ngood,5,POSITIVE\nbad,1,unrated\n")
    check(*two, "steps.mood.data.label=truth", "steps.mood.where.stars=5")
    with pytest.raises(RequestError, match=r"(?s)Step 'mood': .*unrated"):
        check(*two, "steps.mood.data.label=truth")


@pytest.mark.slow
def test_a_step_after_a_transcript_is_told_how_to_read_it(whisper, sentiment):
    Path("calls").mkdir()
    whispers.wav_file(Path("calls/one.wav"), whispers.sound(0, 0.2))
    steps = [f"steps.heard.model.path={whisper}", f"steps.mood.model.path={sentiment}"]
    with pytest.raises(RequestError, match=r"set steps\.mood\.data\.column=heard_prediction\."):
        check(*steps, path="calls")
    check(*steps, "steps.mood.data.column=heard_prediction", path="calls")


@pytest.mark.slow
def test_an_onnx_graph_shows_its_columns_once_it_is_loaded(net):
    pq.write_table(pa.table({"x": [[1.0, 2.0, 3.0, 4.0]]}), "rows.parquet")
    steps = [f"steps.a.model.path={net}", f"steps.b.model.path={net}"]
    check(*steps, "steps.b.data.column=a_y", path="rows.parquet")
    with pytest.raises(RequestError, match=r"The step 'a' \(tensors\) gives no column 'a_z'.*Choose from: a_y\."):
        check(*steps, "steps.b.data.column=a_z", path="rows.parquet")


def test_damaged_weights_of_the_last_step_are_found(two, net):
    Path("cut.onnx").write_bytes(net.read_bytes()[:40])
    with pytest.raises(RequestError, match=r"Step 'last': .*cut\.onnx"):
        check(*two, "steps.last.model.path=cut.onnx")


def test_any_column_of_a_task_of_the_users_passes(two):
    check(*two, f"steps.mood.task._target_={__name__}.OwnTask", "steps.vector.data.column=mood_anything")


def test_a_model_that_predicts_a_number_has_no_labels_to_hold_where_against(two, sentiment):
    config = json.loads((shutil.copytree(sentiment, Path("number")) / "config.json").read_text())
    Path("number/config.json").write_text(json.dumps(config | {"problem_type": "regression"}))
    check(*two, "steps.mood.model.path=number", "steps.vector.where.mood_prediction=anything")


@pytest.mark.slow
def test_a_warm_check_imports_neither_torch_nor_transformers(two):
    check(*two)
    code = (
        "import json, sys; from pipeline.config.steps import Step; from pipeline.jobs.chain.check import *;"
        "from pipeline.config.schema import DataConfig;"
        "check_chain([Step(**step) for step in json.load(sys.stdin)], Dataset(DataConfig(path='rows.csv')));"
        "print([name for name in ('torch', 'transformers') if name in sys.modules])"
    )
    steps = json.dumps([vars(step) for step in chain(*two)])
    done = subprocess.run([sys.executable, "-c", code], input=steps, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
