"""How a request to a server fails, and whose fault that is."""

from enum import StrEnum

from pipeline.errors import RequestError, RunError


class Fault(StrEnum):
    #: No connection, or one that broke before the reply was whole.
    CONNECTION = "connection"
    TIMEOUT = "timeout"
    #: 429.
    BUSY = "busy"
    #: 5xx, or an error inside a stream.
    SERVER = "server"
    #: The server refuses what this request holds, as with 400, 413 and 422. Other rows may pass.
    ROWS = "rows"
    #: A reply that breaks the protocol.
    REPLY = "reply"

    @property
    def transient(self) -> bool:
        """Whether the same request may pass later."""
        return self not in (Fault.ROWS, Fault.REPLY)


class EndpointError(RunError):
    """One request failed."""

    def __init__(
        self, message: str, fault: Fault = Fault.REPLY, status: int | None = None, retry_after_s: float | None = None
    ) -> None:
        super().__init__(message)
        self.fault, self.status, self.retry_after_s = fault, status, retry_after_s

    def adding(self, sentence: str) -> "EndpointError":
        return EndpointError(f"{self} {sentence}", self.fault, self.status, self.retry_after_s)


class EndpointSetupError(RequestError):
    """No request can pass: the URL, the key, the model's name or the certificate is wrong. It ends the job."""
