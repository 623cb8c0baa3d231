"""A server's reply, and what its status or an error inside it means."""

import json
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from pipeline.engines.endpoint.connection import Received
from pipeline.engines.endpoint.failures import EndpointError, EndpointSetupError, Fault
from pipeline.engines.endpoint.key import Key

#: What reading JSON of the wrong shape raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
#: text-embeddings-inference answers 424 when its model fails on an input.
ROW_STATUSES = (400, 413, 415, 422, 424)
#: The type or code of OpenAI's 429 for an account with no credit, which no wait mends.
NO_CREDIT = "insufficient_quota"
CHECK_KEY = "Put a valid key in an environment variable, and name that with engine.options.key_env."
CHECK_URL = "Check engine.options.url and engine.options.model."


class Reply:
    def __init__(self, received: Received, key: Key) -> None:
        self.status, self.headers, self.pieces = received.status, received.headers, received.pieces
        self.body = b"".join(piece for _, piece in received.pieces)
        self.quote = key.quote

    def json(self) -> Any:
        return self.parse(self.body)

    def parse(self, text: bytes) -> Any:
        """JSON from the body. Some servers report an error there under the status 200, and in a stream all do."""
        try:
            found = json.loads(text)
        except ValueError:
            raise ValueError("it is not JSON") from None
        if not isinstance(found, dict):
            raise ValueError("it is not a JSON object")
        if found.get("error"):
            raise self.error_inside(text)
        return found

    def error_inside(self, text: bytes) -> EndpointError | EndpointSetupError:
        message, code = _error_in(text)
        status = code if type(code) is int and 400 <= code < 600 else 500
        return self._failure(status, f"The server reported an error: {self.quote(message)}.", code)

    def check_status(self) -> None:
        if self.status == 200:
            return
        if 300 <= self.status < 400:
            place = self.quote(self.headers.get("Location", "another URL").partition("?")[0])
            raise EndpointSetupError(f"The server redirects to {place}, which is not followed. {CHECK_URL}")
        message, code = _error_in(self.body)
        raise self._failure(self.status, f"The server answered {self.status}: {self.quote(message)}.", code)

    def _failure(self, status: int, message: str, code: Any) -> EndpointError | EndpointSetupError:
        if status in (401, 403):
            return EndpointSetupError(f"{message} {CHECK_KEY}")
        # llama.cpp answers 501 when it was started without the flag for this protocol.
        if code == NO_CREDIT or status in (402, 501):
            return EndpointSetupError(message)
        if status in ROW_STATUSES:
            return EndpointError(message, Fault.ROWS, status)
        if status in (408, 409, 429) or status >= 500:
            fault = {408: Fault.TIMEOUT, 429: Fault.BUSY}.get(status, Fault.SERVER)
            return EndpointError(message, fault, status, _seconds(self.headers.get("Retry-After", "").strip()))
        return EndpointSetupError(f"{message} {CHECK_URL}")


def whole_text(text: str) -> str:
    """The text with JSON's surrogate pairs joined, which two chunks may share, and a lone one replaced."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _error_in(body: bytes) -> tuple[str, Any]:
    """The message and the code of an error, in any of the servers' shapes."""
    with suppress(*MALFORMED):
        found = json.loads(body)
        error = found["error"] if isinstance(found.get("error"), dict) else found
        message = str(error.get("message") or error.get("error") or error["detail"])
        # MLflow's message for a model that raised says nothing, and the last line of its trace is the cause.
        cause = str(error.get("stack_trace") or "").strip().rpartition("\n")[2]
        return f"{message} {cause}", NO_CREDIT if error.get("type") == NO_CREDIT else error.get("code")
    return body.decode(errors="replace"), None


def _seconds(retry_after: str) -> float | None:
    """Retry-After is a number of seconds or a date."""
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return max(0.0, mktime_tz(date) - time.time())
        if (seconds := float(retry_after)) >= 0:
            return seconds
    return None
