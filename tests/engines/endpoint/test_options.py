import pytest

from pipeline import RequestError
from pipeline.engines.endpoint.options import Options, Protocol

HOST = "http://127.0.0.1:8080"


@pytest.mark.parametrize(
    ("path", "protocol"),
    [
        ("/v1/embeddings", "embeddings"),
        ("/openai/deployments/a/embeddings?api-version=1", "embeddings"),
        ("/v1/completions", "completions"),
        ("/v1/chat/completions/", "chat"),
        ("/v1/audio/transcriptions", "transcriptions"),
        ("/invocations", "mlflow"),
    ],
)
def test_the_path_names_the_protocol(path, protocol):
    options = Options.parse({"url": HOST + path})
    assert (options.protocol, options.url_for(options.protocol)) == (protocol, HOST + path)


@pytest.mark.parametrize(
    ("base", "protocol", "path"),
    [
        ("", Protocol.CHAT, "/v1/chat/completions"),
        ("/", Protocol.MLFLOW, "/invocations"),
        ("/team/v1/?version=2", Protocol.EMBEDDINGS, "/team/v1/embeddings?version=2"),
    ],
)
def test_a_base_is_completed(base, protocol, path):
    options = Options.parse({"url": HOST + base})
    assert (options.protocol, options.url_for(protocol)) == (None, HOST + path)


def test_any_path_serves_once_the_protocol_is_named():
    options = Options.parse({"url": f"{HOST}/inference", "protocol": "transcriptions", "model": None})
    assert options.url_for(options.protocol) == f"{HOST}/inference"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": None}, "needs the server's URL"),
        ({"url": "127.0.0.1:8080/v1"}, "starts with http"),
        ({"url": "file:///v1"}, "starts with http"),
        ({"url": f"{HOST}/v1\n"}, "no space"),
        ({"url": "http://127.0.0.1:99999/v1"}, "valid host and port"),
        ({"url": "http://127.0.0.1:0/v1"}, "valid host and port"),
        ({"url": "http:///v1"}, "valid host and port"),
        ({"url": "http://a..b/v1"}, "valid host and port"),
        ({"url": "http://[::1/v1"}, "valid host and port"),
        ({"url": f"{HOST}/predict"}, "engine.options.protocol"),
        ({"url": "http://me:hunter2@127.0.0.1/v1"}, "key_env"),
        ({"url": "http://me:12/hunter2@127.0.0.1/v1"}, "key_env"),
        ({"url": "http://hunter2@127.0.0.1/v1"}, "key_env"),
        ({"url": f"{HOST}/v1?api_key=hunter2"}, "key_env"),
        ({"api_key": "hunter2"}, "the variable that key_env names"),
        ({"key_env": "sk-hunter2"}, "not the key"),
        ({"body": {"api_key": "hunter2"}}, "key_env"),
        ({"protocol": "embedding"}, "Did you mean 'embeddings'"),
        ({"timeout": 3}, "Did you mean 'timeout_s'"),
        ({"timeout_s": 0}, "timeout_s cannot"),
        ({"timeout_s": float("nan")}, "timeout_s cannot"),
        ({"connect_timeout_s": True}, "connect_timeout_s cannot"),
        ({"retries": -1}, "retries cannot"),
        ({"retries": 1.5}, "retries cannot"),
        ({"model": 7}, "in quotes"),
        ({"body": [1]}, "JSON fields"),
        ({"body": {"top_p": float("inf")}}, "JSON fields"),
    ],
)
def test_a_bad_option_is_refused_and_no_secret_is_shown(options, message):
    with pytest.raises(RequestError, match=message) as caught:
        Options.parse({"url": f"{HOST}/v1", **options})
    assert "hunter2" not in str(caught.value)
