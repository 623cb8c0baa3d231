"""The server's key, which is sent to the server and shown nowhere."""

import json
import os
import re
from urllib.parse import quote

from pipeline.config.secrets import MASK
from pipeline.engines.endpoint.failures import EndpointSetupError
from pipeline.errors import printable

#: How much of the start and of the end of a server's text goes into a message.
QUOTED = 200
#: A shorter key, such as vLLM's customary EMPTY, may be in an answer by chance.
UNMISTAKABLE = 16


class Key:
    def __init__(self, variable: str | None) -> None:
        self._value = os.environ.get(variable, "").strip() if variable else ""
        if variable and not re.fullmatch("[ -~]+", self._value):
            problem = "holds more than one line of ASCII" if self._value else "is not set"
            raise EndpointSetupError(f"The variable {variable} {problem}. It is to hold the server's key.")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._value}"} if self._value else {}

    def is_in(self, body: bytes) -> bool:
        return len(self._value) >= UNMISTAKABLE and self._value.encode() in body

    def quote(self, text: str) -> str:
        """A server's text as one short printable line, without the key."""
        if key := self._value:
            escaped = json.dumps(key)[1:-1]
            for spelling in (escaped.replace("/", "\\/"), escaped, quote(key, safe=""), quote(key), key):
                text = text.replace(spelling, MASK)
        text = text.strip()
        if len(text) > 2 * QUOTED:
            text = f"{text[:QUOTED]} ... {text[-QUOTED:]}"
        return printable(" ".join(text.split())).rstrip(".") or "(nothing)"
