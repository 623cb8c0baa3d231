"""The keys of `engine.options`, checked."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Self
from urllib.parse import urlsplit

from pipeline.config.secrets import replace_secrets
from pipeline.errors import RequestError, not_one_of, suggest

LONGEST_TIMEOUT_S = 86_400
MOST_RETRIES = 100
MOVE_THE_KEY = "Remove it, put the key in an environment variable, and name that with engine.options.key_env."


class Protocol(StrEnum):
    EMBEDDINGS = "embeddings"
    CHAT = "chat"
    COMPLETIONS = "completions"
    TRANSCRIPTIONS = "transcriptions"
    MLFLOW = "mlflow"


#: How each protocol's path ends. Chat's ends in that of completions, so it comes first.
PATHS = {
    Protocol.EMBEDDINGS: "/embeddings",
    Protocol.CHAT: "/chat/completions",
    Protocol.COMPLETIONS: "/completions",
    Protocol.TRANSCRIPTIONS: "/audio/transcriptions",
    Protocol.MLFLOW: "/invocations",
}


@dataclass(frozen=True)
class Options:
    """Where a server is and how to call it. It holds no key, so it may be stored."""

    url: str
    #: As given, or as the URL's path says. None for a base URL such as /v1, which the task completes.
    protocol: Protocol | None = None
    #: The model's name on the server. None takes the only one that it lists.
    model: str | None = None
    #: Further fields of each request. MLflow gets them as `params`.
    body: Mapping[str, Any] = field(default_factory=dict)
    #: The name of the environment variable that holds the key.
    key_env: str | None = None
    connect_timeout_s: float = 10
    #: From the first byte of a request to the last of its reply.
    timeout_s: float = 300
    retries: int = 5

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Raise `RequestError` on a bad option. Nothing is sent."""
        for key in options:
            if key not in OPTION_NAMES:
                hint = "A key comes from the variable that key_env names. " if "key" in key.lower() else ""
                raise RequestError(f"endpoint has no option '{key}'. {hint}{suggest(key, OPTION_NAMES)}")
        given = {key: value for key, value in options.items() if value is not None}
        given["url"] = _url(given.get("url"))
        given["protocol"] = _protocol(given["url"], given.get("protocol"))
        given["body"] = _body(given.get("body", {}))
        if not isinstance(given.get("model", ""), str):
            raise RequestError("engine.options.model is a name. Put it in quotes.")
        # The value is not shown, since it may be the key itself.
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(given.get("key_env", "_"))):
            raise RequestError("engine.options.key_env is the name of a variable, in capitals, and not the key.")
        for key in ("connect_timeout_s", "timeout_s"):
            if type(value := given.get(key, 1)) not in (int, float) or not 0 < value <= LONGEST_TIMEOUT_S:
                raise RequestError(
                    f"engine.options.{key} cannot be '{value}'. Use seconds, above 0 and up to {LONGEST_TIMEOUT_S}."
                )
        if type(value := given.get("retries", 0)) is not int or not 0 <= value <= MOST_RETRIES:
            raise RequestError(f"engine.options.retries cannot be '{value}'. Use a count from 0 to {MOST_RETRIES}.")
        return cls(**given)

    def url_for(self, protocol: Protocol) -> str:
        """The URL, with the protocol's path added if it is only a base."""
        parts = urlsplit(self.url)
        if not _is_base(path := parts.path.rstrip("/")):
            return self.url
        base = path if path or protocol is Protocol.MLFLOW else "/v1"
        return parts._replace(path=base + PATHS[protocol]).geturl()


OPTION_NAMES = tuple(option.name for option in fields(Options))


def _is_base(path: str) -> bool:
    return not path or path.endswith("/v1")


def _url(url: Any) -> str:
    """The messages never show the URL, which may hold a secret."""
    example = "such as engine.options.url=http://127.0.0.1:8080/v1/embeddings"
    if not url:
        raise RequestError(f"engine=endpoint needs the server's URL, {example}.")
    if not isinstance(url, str) or not re.fullmatch(r"(?i)https?://[!-~]+", url):
        raise RequestError(f"engine.options.url starts with http:// or https:// and is ASCII with no space, {example}.")
    try:
        parts = urlsplit(url)
        if "@" in parts.netloc or replace_secrets(url, lambda _: "") != url:
            raise RequestError(f"engine.options.url holds a user, a password or a key. {MOVE_THE_KEY}")
        valid = parts.hostname and parts.hostname.encode("idna") and parts.port != 0 and not parts.fragment
    except ValueError:
        valid = False
    if not valid:
        raise RequestError(f"engine.options.url needs a valid host and port and no '#', {example}.")
    return url


def _protocol(url: str, given: Any) -> Protocol | None:
    path = urlsplit(url).path.rstrip("/")
    named = next((protocol for protocol, end in PATHS.items() if path.endswith(end)), None)
    if given is not None:
        if given not in list(Protocol):
            raise not_one_of("engine.options.protocol", given, Protocol)
        return Protocol(given)
    if named is None and not _is_base(path):
        raise RequestError(
            f"The path of engine.options.url ends in none of /v1, {', '.join(PATHS.values())}. Correct it, or set "
            f"engine.options.protocol to one of {', '.join(Protocol)}."
        )
    return named


def _body(body: Any) -> dict[str, Any]:
    try:
        copy = json.loads(json.dumps(body, allow_nan=False))
    except (TypeError, ValueError):
        copy = None
    if not isinstance(copy, dict):
        raise RequestError("engine.options.body holds JSON fields, such as +engine.options.body.dimensions=256.")
    if replace_secrets(copy, lambda _: "") != copy:
        raise RequestError(f"engine.options.body holds a password or a key. {MOVE_THE_KEY}")
    return copy
