"""Find the secrets in a config, and keep them out of everything that is stored or shown."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote

from pipeline.errors import printable

MASK = "***"
# The last word decides, which keeps max_new_tokens and token_type_ids readable.
SECRET_KEY = re.compile(
    r"(?<![a-z])(?<!pad_)(?<!bos_)(?<!eos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)"
    r"(token|password|passwd|passphrase|secret|credentials?|authorization|(api|access|secret|private)[_-]?key)$"
)
SECRET_IN_TEXT = re.compile(
    # What looks like a port and a path may be a password, such as 12/abc. Only a model's alias is let through.
    r"(?P<lead>://[^\s/:]*:)(?!\d+/models/[^\s/@]+@[\w-]+(?![\w.:/@-]))(?P<secret>\S+)(?=@)"
    # A user with no password is, on the web, mostly a token.
    r"|(?P<web>https?://)(?P<user>[^\s/:@?#]+)(?=@)"
    r"|(?P<query>[?&](?:[\w-]*(?:token|password|secret|signature|key)|sig)=)(?P<value>[^\s&'\"]+)"
    r"|\bhf_[A-Za-z0-9]{20,}",
    re.IGNORECASE,
)
#: Under a key that holds one URI and nothing else, the password may also hold spaces.
PASSWORD_IN_URI = re.compile(r"(\A[\w+]+://[^/:]*:)(.+)(?=@)", re.DOTALL)
SECRET_VARIABLES = (
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
)
# Shorter secrets are masked where they stand, but not hunted elsewhere: they match ordinary words.
SHORTEST_IN_LOGS = 4
SHORTEST_IN_VALUES = 8


def is_secret(key: str, value: Any) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    # What is no variable's name is the key itself, put there by mistake.
    if name.endswith("key_env") and isinstance(value, str):
        return not re.fullmatch(r"[A-Z0-9_]*", value)
    if not SECRET_KEY.search(name) or value in (None, "") or isinstance(value, bool):
        return False
    # A number under `start_token` is an id.
    return isinstance(value, str) or (isinstance(value, int | float) and not name.endswith("token"))


def replace_in_text(text: str, replace: Callable[[str], str]) -> str:
    def substitute(match: re.Match[str]) -> str:
        secret = match["secret"] or match["user"] or match["value"] or match[0]
        return (match["lead"] or match["web"] or match["query"] or "") + replace(secret)

    return SECRET_IN_TEXT.sub(substitute, text)


def replace_secrets(value: Any, replace: Callable[[Any], str], key: str = "") -> Any:
    """A copy of the tree with `replace(secret)` in place of each secret."""
    if isinstance(value, Mapping):
        # Everything under `credentials` is as secret as its parent.
        inherits = is_secret(key, "text")
        return {k: replace_secrets(child, replace, key if inherits else str(k)) for k, child in value.items()}
    if isinstance(value, list | tuple):
        return [replace_secrets(child, replace, key) for child in value]
    if is_secret(key, value):
        return replace(value)
    if isinstance(value, str) and key.lower().endswith("uri") and (found := PASSWORD_IN_URI.match(value)):
        return found[1] + replace(found[2]) + replace_in_text(value[found.end() :], replace)
    return replace_in_text(value, replace) if isinstance(value, str) else value


@dataclass(frozen=True)
class Secrets:
    values: tuple[str, ...] = ()

    @classmethod
    def found_in(cls, config: Mapping[str, Any]) -> Self:
        found: set[str] = set()

        def collect(secret: Any) -> str:
            found.update({str(secret), unquote(str(secret)), printable(str(secret))})
            return MASK

        replace_secrets([config, {name: os.environ.get(name) for name in SECRET_VARIABLES}], collect)
        return cls(tuple(sorted(found - {MASK}, key=len, reverse=True)))

    def mask_text(self, text: str) -> str:
        return _hide(replace_in_text(text, lambda _: MASK), self.values, SHORTEST_IN_LOGS)

    def mask_config(self, config: Any) -> Any:
        return self._hide_copies(replace_secrets(config, lambda _: MASK))

    def _hide_copies(self, value: Any) -> Any:
        """Mask the known secrets under any key, since an interpolation can copy one under a harmless key."""
        if isinstance(value, Mapping):
            return {key: child if key == "_target_" else self._hide_copies(child) for key, child in value.items()}
        if isinstance(value, list):
            return [self._hide_copies(child) for child in value]
        return _hide(value, self.values, SHORTEST_IN_VALUES) if isinstance(value, str) else value


def _hide(text: str, secrets: Iterable[str], shortest: int) -> str:
    for secret in secrets:
        if len(secret) >= shortest:
            text = text.replace(secret, MASK)
    return text


class Vault(AbstractContextManager["Vault"]):
    """Keeps secrets in environment variables, so that Hydra, which stores and logs overrides, gets only references."""

    def __init__(self) -> None:
        # Only names, since a launcher may pickle this to a file.
        self.names: list[str] = []

    def reference(self, secret: Any) -> str:
        if "${" in str(secret) or secret == "???":
            return str(secret)
        if (name := next((known for known in self.names if os.environ.get(known) == str(secret)), None)) is None:
            self.names.append(name := f"PIPELINE_SECRET_{len(self.names)}")
            os.environ[name] = str(secret)
        return f"${{oc.env:{name}}}" if isinstance(secret, str) else f"${{oc.decode:${{oc.env:{name}}}}}"

    @property
    def secrets(self) -> Secrets:
        return Secrets.found_in({"secret": [os.environ.get(name) for name in self.names]})

    def __exit__(self, *_: object) -> None:
        for name in self.names:
            os.environ.pop(name, None)
