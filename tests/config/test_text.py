"""A path, a name or a revision is the text that was typed."""

import pkgutil
from dataclasses import fields
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from hypothesis import given, strategies as st
from omegaconf import OmegaConf

from pipeline import RequestError
from pipeline.config.bundled import bundled_target, task_keys
from pipeline.config.composer import Composer
from pipeline.config.overrides import prepare_override
from pipeline.config.quoting import literal
from pipeline.config.secrets import Vault
from pipeline.config.settings import leaves
from pipeline.config.text_keys import is_one_text
from tests.makers import write

SPELLINGS = {
    "data.path": "1.10",
    "data.label": "no",
    "data.column": "010",
    "data.inputs.x": "1e3",
    "model.revision": "1234e56",
    "model.file": "2026_01_15",
    "task.prompt": "TRUE",
    "task.stop": "1.",
    "tracking.run_name": "12:30",
    "tracking.tags.version": "1.20",
    "output_dir": "0.50",
}


def flat(*overrides, **options):
    with Composer(overrides, **options) as composer:
        return dict(leaves(composer.config()))


def parsed(override, sweeping=False):
    return OverridesParser.create().parse_override(prepare_override(override, Vault(), sweeping))


def test_on_the_command_line():
    config = flat(*(f"{key}={text}" for key, text in SPELLINGS.items()), "engine.options.x=1.10", "data.limit=1_000")
    assert SPELLINGS.items() <= config.items()
    assert (config["engine.options.x"], config["data.limit"]) == (1.1, 1000)


def test_in_yaml():
    tree = OmegaConf.create()
    for key, text in SPELLINGS.items():
        OmegaConf.update(tree, key, text)
    body = OmegaConf.to_yaml(tree).replace("'", "")
    write("mine/experiment/2026_01.yaml", f"# @package _global_\n{body}engine: {{options: {{x: 1.10, y: no}}}}\n")
    config = flat("experiment=2026_01", config_dir="mine")
    assert SPELLINGS.items() <= config.items()
    assert (config["engine.options.x"], config["engine.options.y"]) == (1.1, False)


def test_wherever_a_file_is_found_and_put():
    write("far/model/1.10.yaml", "defaults: [files, _self_]\npath: [&v 1.10, 7]\nassets: *v\n")
    write("far/sets/day.yaml", "path: 2026_01_15\nshapes: {1.10: [1, 3]}\n")
    defaults = "defaults: [config, sets/day@data, {override model: 1.10}, _self_]"
    write("mine/own.yaml", f"{defaults}\nhydra: {{searchpath: ['file://{Path('far').absolute()}']}}\n")
    config = flat(config_dir="mine", config_name="own")
    assert (config["model.path"], config["model.assets"], config["data.path"]) == (["1.10", "7"], "1.10", "2026_01_15")
    assert config["data.shapes.1.10"] == [1, 3]


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("data.column=[1.10, 2,b]", ["1.10", "2", "b"]),
        ("data={path:1.10,limit:5}", {"path": "1.10", "limit": 5}),
        ("data.inputs.input.1=1.10", {"input.1": "1.10"}),
        ("data.sheet=1.10", "1.10"),
        ("data.path=null", None),
        ("data.path='1.10'", "1.10"),
        ("data.path=[é]", "[é]"),
        ("task.prompt=[INST]", "[INST]"),
        ("task.prompt= Represent this ", " Represent this "),
    ],
)
def test_in_any_form(override, value):
    assert parsed(override).value() == value


@pytest.mark.parametrize("sweeping", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "{subject}: {body}",
        "{text}",
        "it is, {}",
        "{a:b}",
        "[{a}] [{b}]",
        "Hi, {name}, it's {a} = '{b}'",
        "{a}\\n{{b}}\\",
        "{é}\n",
    ],
)
def test_a_template_is_what_the_shell_passes_on(text, sweeping):
    assert parsed(f"task.template={text}", sweeping).value() == text


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("[yes,no,1.10]", ["yes", "no", "1.10"]),
        ("[true, Null, 1_0, inf]", ["true", "Null", "1_0", "inf"]),
        ("[can't log in, sport (live), C#, null]", ["can't log in", "sport (live)", "C#", "null"]),
        ("""['a, b',café, "it's, so", [c]]""", ["a, b", "café", "it's, so", "[c]"]),
        ("[café]", ["café"]),
        ("null", None),
    ],
)
def test_labels_and_choices_are_words(typed, words):
    for key, sweeping in (("task.labels", False), ("task.choices", True)):
        assert parsed(f"{key}={typed}", sweeping).value() == words


def test_templates_in_a_grid():
    choices = parsed("task.template='a, {}', 'b {}'", True).sweep_string_iterator()
    assert [parsed(f"task.template={choice}").value() for choice in choices] == ["a, {}", "b {}"]


def test_lists_of_words_in_a_grid():
    choices = parsed("task.labels=[é,1.10],[no,d]", True).sweep_string_iterator()
    assert [parsed(f"task.labels={choice}").value() for choice in choices] == [["é", "1.10"], ["no", "d"]]


def test_words_in_yaml():
    task = "{_target_: own.Task, labels: [yes, no, 1.10, null, 010], choices: null, template: '{a}: {b}'}"
    write("mine/task/own.yaml", task)
    write("mine/experiment/empty.yaml", "# @package _global_\n---\n")
    config = flat("task=own", "experiment=empty", config_dir="mine")
    assert config["task.labels"] == ["yes", "no", "1.10", "null", "010"]
    assert (config["task.choices"], config["task.template"]) == (None, "{a}: {b}")


@pytest.mark.parametrize("values", ["1.10,2026_01", "choice(1.10, 2026_01)", "sort(2026_01,1.10,reverse=false)"])
def test_in_a_grid(values):
    with Composer([f"data.path={values}"], sweeping=True) as composer:
        master, choices = composer.compose(RunMode.MULTIRUN), parsed(f"data.path={values}", True)
        jobs = ([f"data.path={choice}"] for choice in choices.sweep_string_iterator())
        assert [composer.loader.load_sweep_config(master, job).data.path for job in jobs] == ["1.10", "2026_01"]


def test_a_range_is_still_numbers():
    assert list(parsed("data.path=range(2020,2022)", True).sweep_iterator()) == [2020, 2021]


def test_every_text_option_of_a_task_is_known():
    for name in task_keys().keys() - {"auto"}:
        kind = pkgutil.resolve_name(bundled_target("task", name))
        for option in fields(kind):
            if option.type in (str, str | None) and option.name in task_keys()[name]:
                assert is_one_text(f"task.{option.name}"), "Add it to TASK_TEXTS."


@given(st.text("${}\\:a'"))
def test_a_literal_resolves_to_itself(text):
    assert OmegaConf.create({"a": literal(text)}).a == text


def test_a_name_with_braces_is_told_how_to_escape():
    with pytest.raises(RequestError, match=r"write \\\$\{"):
        flat("model=files", "model.path=${x}.onnx")
