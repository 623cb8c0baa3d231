import json
from pathlib import Path

import pytest

import pipeline
from pipeline import RequestError, RunRecord
from pipeline.records.run import sections
from pipeline.records.steps import digests_of, step_records
from pipeline.replay.agreement import on_outputs
from pipeline.replay.guard import require_harmless
from pipeline.replay.restore import _without_places, pinned
from pipeline.replay.unchanged import require_same_models
from pipeline.runs.worker import digests
from tests.makers import WEIGHT, affine_onnx, records, write
from tests.two_steps import second_model, stored_chain, two_steps


@pytest.mark.slow
def test_an_updated_chain_is_reproduced_afresh_and_its_output_is_left_alone(command):
    update = [*two_steps(), "tracking=none", "job.output=mine/out.jsonl", "job.update=true"]
    _, old = pipeline.run(update), pipeline.run(update)
    assert old.metrics.rows_reused == 10

    def mine():
        return {file: file.stat().st_mtime_ns for file in Path("mine").rglob("*")}

    before = mine()
    done = command("reproduce", old.id, "tracking=none")
    (new,) = (run for run in records() if run.reproduces)
    assert mine() == before
    assert [step.metrics.rows_computed for step in new.steps] == [9, 5]
    assert (new.reproduces.outputs.verdict, new.reproduces.timings.verdict) == ("identical", "unknown")
    assert "reused earlier results" in done.stdout

    assert "Add --live" in command("compare", new.id, old.id, expect=2).stderr
    # Without a threshold, chance would now and then make one side slower.
    untimed = ["--live", "--budget=0", "--threshold=10000%", "--json", "tracking=none"]
    live = json.loads(command("compare", new.id, old.id, *untimed).stdout)
    assert live["cases"][0]["processes"] == [2, 2]
    assert [run.steps[0].metrics.rows_computed for run in records() if run.sweep_id] == [9] * 4
    assert mine() == before


@pytest.mark.slow
@pytest.mark.thorough
def test_each_steps_model_must_be_the_same_and_a_step_is_not_run_alone(command):
    old = pipeline.run([*two_steps(), "tracking=none"])
    assert f"Name the chain: {old.id}." in command("reproduce", old.folder / "steps/b", expect=2).stderr
    Path("first.onnx").rename("a.onnx")
    Path("second.onnx").rename("b.onnx")
    affine_onnx("first.onnx", weight=2 * WEIGHT)
    second_model(gain=2)
    moved = ["steps.a.model.path=a.onnx", "steps.b.model.path=b.onnx"]
    assert "The model first.onnx has changed" in command("reproduce", old.id, "tracking=none", expect=2).stderr
    assert len(records()) == 1
    assert "steps.b.model.path=PATH" in command("reproduce", old.id, "tracking=none", moved[0], expect=2).stderr
    assert "are identical" in command("reproduce", old.id, "tracking=none", *moved).stdout


@pytest.mark.slow
@pytest.mark.thorough
def test_the_digests_of_text_models_are_known_before_a_step_runs(sentiment, bert):
    write("rows.csv", "text\ngood\nbad\nso so\n")
    steps = [f"steps.mood.model.path={sentiment}", f"steps.vector.model.path={bert}", "tracking=none"]
    old = pipeline.run(["job=predict", "data.path=rows.csv", *steps, "steps.vector.data.column=mood_prediction"])
    assert digests(old.to_dict()["config"]) == digests_of(old)
    assert list(digests_of(old)) == ["data", "steps.mood.model", "steps.vector.model"]


def test_a_model_that_could_not_be_checked_beforehand_is_checked_afterwards():
    old, new = (stored_chain(name, {"a": {}, "b": {}}) for name in ("old", "new"))
    require_same_models(old, new)
    step = step_records(new)["b"]
    step.model["sha256"] = "0" * 64
    step.save()
    with pytest.raises(RequestError, match=r"has changed .* steps.b.model.path=PATH"):
        require_same_models(old, new)


@pytest.mark.parametrize(
    ("precision", "value", "verdict"), [("fp32", 1.00001, "agree"), ("fp32", 1.05, "differ"), ("int8", 1.05, "agree")]
)
def test_each_steps_answers_are_held_to_its_own_precision(precision, value, verdict):
    chains = [stored_chain(name, {"a": {}, "b": {"config": {"precision": precision}}}) for name in ("old", "new")]
    for chain, last in zip(chains, (1.0, value), strict=True):
        for name, row in (("a", [1.0, 2.0]), ("b", [3.0, last])):
            write(chain.folder / f"steps/{name}/answers.json", json.dumps({"outputs": {"y": [row]}}))
    found = on_outputs(*chains)
    assert (found["verdict"], found["steps"]["a"]["verdict"]) == (verdict, "agree")
    assert "Step 'b': The answer" in found["detail"]


@pytest.mark.parametrize(
    ("step", "risk"),
    [
        ({"model": {"trust": True}}, "model.trust is set"),
        ({"model": {"factory": "mine.make"}}, "model.factory is mine.make"),
        ({"task": {"_target_": "mine.Task"}}, "task._target_ is mine.Task"),
        ({"stages": {"more": "mine.stage"}}, "stages.more is mine.stage"),
        ({"engine_options": {"torch": {"converter": "mine.to"}}}, "engine_options.torch.converter is mine.to"),
    ],
)
def test_a_step_is_guarded_as_a_run_is(step, risk):
    ours = {"model": {"_target_": "pipeline.sources.local.FilesSource"}}
    with pytest.raises(RequestError, match=f"environment: steps.b.{risk}. If"):
        require_harmless({"steps": {"a": ours, "b": step}})


def test_each_step_is_pinned_and_chooses_no_places():
    options = {"onnxruntime": {"optimized_model_filepath": "mine.onnx", "enable_mem_pattern": False}}
    steps = {"a": {"model": {"repo": "org/name", "token": "***"}, "engine_options": options}, "b": {"model": {}}}
    run = RunRecord(steps=sections([{"name": "a", "model": {"source": "hub", "revision": "abc"}}]))
    config = _without_places(pinned({"model": {}, "job": {"update": True, "output": "x.csv"}, "steps": steps}, run))
    first = {"model": {"repo": "org/name", "revision": "abc"}}
    first["engine_options"] = {"onnxruntime": {"enable_mem_pattern": False}}
    assert config == {"model": {}, "job": {}, "steps": {"a": first, "b": {"model": {}}}}
