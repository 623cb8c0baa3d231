import re
from pathlib import Path

import pytest
import yaml
from hydra.types import RunMode

from pipeline import Predictor
from pipeline.cli.main import main
from pipeline.config.check import checked
from pipeline.config.composer import Composer
from pipeline.config.secrets import Secrets
from pipeline.config.settings import settings_of
from pipeline.config.steps import steps_of
from pipeline.errors import RequestError

SST2, MINILM = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sentence-transformers/all-MiniLM-L6-v2"
CALLS = """
steps:
  heard: {model: whisper_tiny}
  mood: {model: sst2, precision: int8, data: {column: heard_prediction}}
  vector: {model: minilm, data: {column: heard_prediction}, where: {mood_prediction: NEGATIVE}}
"""
CHAIN = ["experiment=chain", "job=predict"]


def save(name, text):
    (file := Path(f"mine/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def compose(*overrides, text=CALLS):
    save("experiment/chain", f"# @package _global_\n{text}")
    with Composer([*CHAIN, *overrides], "mine") as composer:
        return composer.config()


def by_name(config):
    return {step.name: step for step in steps_of(config)}


def alone(*overrides):
    with Composer(["job=predict", *overrides], "mine" if Path("mine").exists() else None) as composer:
        return composer.config()


def test_each_step_has_the_config_of_the_run_that_it_stands_for():
    shared = ["data.path=calls", "threads=3", "engine=onnxruntime", "engine.options.a=1", "parity.max_error=0.5"]
    own = ["engine=torch", "device=cuda:1", "model.revision=1.10", "task.max_length=64", "parity.min_cosine=0.9"]
    heard, mood, vector = steps_of(compose(*shared, *(f"steps.mood.{text}" for text in own)))
    assert heard.config == alone(*shared, "model=whisper_tiny")
    others = [text for text in shared if not text.startswith("engine")]
    assert mood.config == alone(*others, "model=sst2", "precision=int8", "data.column=heard_prediction", *own)
    assert (vector.name, vector.columns) == ("vector", ["heard_prediction"])
    assert (heard.where, vector.where) == ({}, {"mood_prediction": ["NEGATIVE"]})


def test_a_run_without_steps_has_no_trace_of_them():
    config = alone("+step=3")
    assert "steps" not in config
    assert steps_of(config) == []
    # The first release had no job.update, and its sweeps resume.
    assert "job.update" not in settings_of(config)


def test_every_way_to_write_a_group_gives_the_settings_that_it_means():
    save("model/own", "defaults: [files, _self_]\npath: here\nassets: ${model.path}/side")
    text = """
engine: {options: {a: 1}}
steps:
  repo: {model: {repo: org/name}, task: embed, device: {type: cpu}}
  named: {model: {name: hub, repo: org/name}, task: {name: generate, max_new_tokens: 8}}
  dotted: {model: cache, model.name: 007, data.column: no, data.inputs.input.1: x, batch_size: "8"}
  own: {model: own, engine: {name: torch, options: {b: 2}}}
  factory: {model: {factory: a.b}, engine: {options: {b: 2}}}
  uri: {model: {uri: "models:/a/1"}}
  target: {model: {_target_: my.Source, name: x}}
"""
    steps = {name: step.config for name, step in by_name(compose("device=cuda:1", text=text)).items()}
    assert list(steps) == ["repo", "named", "dotted", "own", "factory", "uri", "target"]
    assert steps["repo"]["model"] == steps["named"]["model"] == alone("model=hub", "model.repo=org/name")["model"]
    assert steps["repo"]["device"] == {"type": "cpu", "index": 0, "allow_software": False}
    assert settings_of(steps["named"]).items() >= {("task", "generate"), ("task.max_new_tokens", 8)}
    dotted = steps["dotted"]
    assert (dotted["model"]["name"], dotted["data"]["column"], dotted["batch_size"]) == ("007", "no", 8)
    assert dotted["data"]["inputs"] == {"input.1": "x"}
    assert (steps["own"]["model"]["assets"], steps["own"]["engine"]["options"]) == ("here/side", {"b": 2})
    assert steps["factory"]["engine"]["options"] == {"a": 1, "b": 2}
    assert [settings_of(steps[name])["model"] for name in ("factory", "uri")] == ["python", "mlflow"]
    assert steps["target"]["model"] == {"_target_": "my.Source", "name": "x"}


def test_another_option_does_not_get_the_settings_that_were_written_for_the_first():
    text = "steps: {a: {model: {repo: org/name, revision: v1}, task: {max_length: 9}}}"
    config = compose("steps.a.model.trust=true", "steps.a.model=sst2", "steps.a.task=embed", text=text)
    model, task = (config["steps"]["a"][group] for group in ("model", "task"))
    assert (model["repo"], model["revision"], model["trust"], task["max_length"]) == (SST2, None, True, 9)


def test_a_chain_can_be_typed_extended_and_cut_on_the_command_line():
    typed = ["steps.b.model=sst2", "+steps.a={model:minilm}", "steps.a.task.template=Dear {name}, {{x}} {b_score}"]
    steps = by_name(alone(*typed, "data.column=text", "steps.b.data.inputs.x:0=[text,more]"))
    assert [(name, step.columns) for name, step in steps.items()] == [
        ("b", ["text", "more"]),
        ("a", ["name", "b_score"]),
    ]
    steps = by_name(compose("~steps.heard", "~steps.vector.where", "+steps.mood2.model=sst2", "steps.mood=null"))
    assert [(name, step.where) for name, step in steps.items()] == [("vector", {}), ("mood2", {})]


def test_the_values_and_columns_of_where_stay_as_they_were_typed():
    text = "steps: {a: {model: tiny, where: {answer: no, 007: [007, 1.10, 5, 0.5, true, null], a.b: x}}}"
    (step,) = steps_of(compose("steps.a.where.c.d=[010,1e3,7,False]", text=text))
    assert repr(step.where) == repr(
        {"answer": ["no"], "007": ["007", "1.10", 5, 0.5, True, None], "a.b": ["x"], "c.d": ["010", "1e3", 7, False]}
    )


def test_a_recorded_config_composes_to_itself_whatever_became_of_its_options():
    recorded = compose("steps.mood.engine=torch", "steps.mood.device=cpu", "steps.mood.task=classify_text")
    save("model/sst2", "defaults: [hub, _self_]\nrepo: some/other")
    assert compose(text=yaml.safe_dump(recorded, sort_keys=False)) == recorded


def test_the_jobs_of_a_sweep_differ_in_the_step_alone_and_know_their_overrides():
    save("experiment/chain", f"# @package _global_\n{CALLS}")
    with Composer([*CHAIN, "steps.mood.model=sst2,minilm"], "mine", sweeping=True) as composer:
        master = composer.compose(RunMode.MULTIRUN)
        jobs = [
            composer.loader.load_sweep_config(master, [*CHAIN, f"steps.mood.model={m}"]) for m in ("sst2", "minilm")
        ]
        first, second = (settings_of(checked(job)) for job in jobs)
    assert jobs[1].hydra.overrides.task == [*CHAIN, "steps.mood.model=minilm"]
    assert {key: value for key, value in second.items() if first[key] != value} == {"steps.mood.model.repo": MINILM}
    assert "model.repo" not in first


def test_a_steps_secret_reaches_it_and_is_never_shown(capsys):
    text = "steps: {a: {model: sst2, model.token: in-the-file}, b: {model: sst2}}"
    config = compose(typed := "steps.b.model.token=on-the-line", text=text)
    assert [step.config["model"]["token"] for step in steps_of(config)] == ["in-the-file", "on-the-line"]
    assert main(["--config-dir", "mine", *CHAIN, typed, "--cfg", "job"]) == 0
    shown = capsys.readouterr().out
    assert yaml.safe_load(shown)["steps"]["b"]["model"].items() >= {("repo", SST2), ("token", "***")}
    assert "model" not in yaml.safe_load(shown)
    assert not re.search("in-the-file|on-the-line", f"{shown}{Secrets.found_in(config).mask_config(config)}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps.mod.model=minilm", "There is no step 'mod'. Did you mean 'mood'?"),
        ("+steps.mod.precision=int8", "Step 'mod': It names no model. Did you mean the step 'mood'?"),
        ("steps.mood.model=sst", "Step 'mood': Unknown model 'sst'. Did you mean 'sst2'?"),
        ("steps.mood.model=org/name", "Use 'steps.mood.model=hub steps.mood.model.repo=org/name'"),
        ("steps.mood.model=hub", "steps.mood.model.repo is required"),
        ("steps.mood.model.revison=x", "Did you mean 'model.revision'?"),
        ("steps.mood.precision=int9", "Step 'mood': precision cannot be 'int9'."),
        ("steps.mood.precision=fp32,int8", "To sweep over them add -m."),
        ("steps.mood.column=x", "Did you mean 'data.column'?"),
        ("steps.mood.data.limit=3", "data.limit says how the input is read"),
        ("steps.mood.job.output=x.csv", "`job` is the same for the whole chain"),
        ("steps.mood.where=x", "`where` is a mapping"),
        ("steps.mood.where.x=[]", "where.x cannot be '[]'"),
        ("+steps.Mood.model=tiny", "differ only by case"),
        ("steps={a/b:{model:tiny}}", "A step cannot be called 'a/b'"),
        ("steps.token.model=tiny", "that key marks a secret"),
        ("steps.mood.model=null", "Step 'mood': It names no model."),
        ("~steps.mood", "'mood' is the only step left."),
        ("model=minilm", "model has no effect beside `steps`"),
        ("task.max_length=8", "task.max_length has no effect beside `steps`"),
        ("data.label=x", "data.label has no effect beside `steps`"),
        ("job=benchmark", "Add job=predict."),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(override, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        compose(override, text="steps: {mood: {model: sst2}}")


def test_a_step_that_was_left_blank_is_refused():
    with pytest.raises(RequestError, match="Step 'vector': It names no model"):
        compose(text="steps:\n  mood: {model: sst2}\n  vector:\n")


def test_a_predictor_refuses_steps():
    with pytest.raises(RequestError, match="A Predictor runs one model"):
        Predictor.open(["steps.a.model=tiny"])


@pytest.mark.parametrize(("typed", "value"), [("100", 100), ("[1,2]", [1, 2])])
def test_a_number_of_steps_is_still_the_user_s_own_key(typed, value):
    with Composer([f"+steps={typed}", "+copy=${steps}"]) as composer:
        config = composer.config()
    assert config["steps"] == config["copy"] == value and not steps_of(config)
