import os

import pytest

from pipeline.cli.main import main
from pipeline.config.check import checked
from pipeline.config.secrets import Secrets
from pipeline.runs.launch import Launch
from tests.makers import write


@pytest.mark.parametrize(
    "key", ["token", "hf_token", "apiKey", "DB_PASSWORD", "aws_secret_access_key", "Authorization"]
)
def test_secret_keys_are_masked(key):
    assert Secrets().mask_config({"a": {key: "x"}}) == {"a": {key: "***"}}


def test_ordinary_keys_stay_readable():
    config = {"max_new_tokens": 8, "pad_token": "[PAD]", "start_token": 1, "tokenizer": "t", "token": None}
    assert Secrets.found_in(config).mask_config(config) == config


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://me:p@ss/w0rd@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("http://me:12/abc@host:5000", "http://me:***@host:5000"),
        ("postgresql://me@corp.com:5432/x@db/runs", "postgresql://me@corp.com:***@db/runs"),
        ("https://host/model?token=abc&v=1", "https://host/model?token=***&v=1"),
        ("http://host:5000/models/a@champion", "http://host:5000/models/a@champion"),
        ("models:/name@alias", "models:/name@alias"),
    ],
)
def test_passwords_in_uris(text, masked):
    assert Secrets().mask_text(text) == masked


def test_a_copy_under_another_key_is_masked():
    config = {"token": "long-secret", "name": "run long-secret"}
    assert Secrets.found_in(config).mask_config(config)["name"] == "run ***"


def test_hydra_gets_references_and_the_run_gets_values():
    given = ["model.token=s#cret1", "tracking.uri=http://me:s3cret2@127.0.0.1:1", "tracking.tags={password:123456}"]
    with Launch(given) as launch:
        assert not any(secret in str(launch.overrides) for secret in ("s#cret1", "s3cret2", "123456"))
        config = checked(launch.compose())
    assert (config["model"]["token"], config["tracking"]["tags"]) == ("s#cret1", {"password": 123456})
    assert config["tracking"]["uri"] == "http://me:s3cret2@127.0.0.1:1"
    assert not [name for name in os.environ if name.startswith("PIPELINE_SECRET")]


@pytest.mark.parametrize("flags", [["--cfg", "job"], ["--cfg", "all", "--resolve"]])
def test_a_shown_config_holds_no_secret(flags, capsys):
    tags = "{copy: '${model.token}', uri: 'postgresql://me:two words@db/x'}"
    write("mine/experiment/x.yaml", f"# @package _global_\nmodel: {{token: from-the-file}}\ntracking: {{tags: {tags}}}")
    assert main([*flags, "--config-dir=mine", "experiment=x", "tracking.uri=http://me:12/abc@127.0.0.1:1"]) == 0
    shown = capsys.readouterr().out
    assert "uri: http://me:***@127.0.0.1:1" in shown
    assert not [secret for secret in ("12/abc", "from-the-file", "two words") if secret in shown]


def test_a_key_put_in_a_url_or_in_place_of_its_variable_is_masked():
    options = {"url": "https://sk-abc@127.0.0.1/v1/a@b", "key_env": "sk-def"}
    config = {"wrong": options, "right": {"key_env": "MY_KEY"}}
    masked = {"url": "https://***@127.0.0.1/v1/a@b", "key_env": "***"}
    assert Secrets.found_in(config).mask_config(config) == {**config, "wrong": masked}
