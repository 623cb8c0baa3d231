"""Send requests to one server. The modules of the protocols make the requests and read the replies."""

import json
import random
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from http.client import IncompleteRead
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

from pipeline.engines.endpoint.connection import BROKEN, Connection, Received
from pipeline.engines.endpoint.failures import EndpointError, EndpointSetupError, Fault
from pipeline.engines.endpoint.key import Key
from pipeline.engines.endpoint.options import PATHS, Options, Protocol
from pipeline.engines.endpoint.replies import MALFORMED, Reply

T = TypeVar("T")
FIRST_WAIT_S = 0.5
LONGEST_BACKOFF_S = 16
#: A server that asks for a longer wait is not tried again.
LONGEST_RETRY_AFTER_S = 120


@dataclass(frozen=True)
class Request(Generic[T]):
    """An encoded request, which may be sent many times and from any thread."""

    body: bytes
    read: Callable[[Reply], T]
    content_type: str = "application/json"


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T
    #: The `perf_counter` times around the exchange that gave the value. Decoding comes after them.
    sent_s: float
    received_s: float


class Client(AbstractContextManager["Client"]):
    """Many threads may use it at once, each on a connection of its own. With `retry` off, nothing is sent twice."""

    def __init__(self, options: Options, protocol: Protocol, retry: bool = True) -> None:
        self.options, self.protocol, self.retry = options, protocol, retry
        self.url = options.url_for(protocol)
        #: How many requests were sent again.
        self.retried = 0
        self._parts = urlsplit(self.url)
        self._target = self._target_of(self._parts.path)
        self._key = Key(options.key_env)
        self._headers = {"User-Agent": "inference-pipeline", **self._key.headers}
        self._tls = ssl.create_default_context() if self._parts.scheme == "https" else None
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options, self.protocol, self.retry)

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def model(self) -> str | None:
        """The model's name: the option, or the only one that the server lists. None if it has no list."""
        path, end = self._parts.path.rstrip("/"), PATHS[self.protocol]
        if self.options.model or self.protocol is Protocol.MLFLOW or not path.endswith(end):
            return self.options.model
        names = self._retrying(partial(self._list_models, self._target_of(f"{path.removesuffix(end)}/models")))
        if len(names) > 1:
            listed = self._key.quote(", ".join(names))
            raise EndpointSetupError(f"The server has {len(names)} models. Set engine.options.model to one: {listed}.")
        return names[0] if names else None

    def fields(self, own: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A request's fields: the model's name, `own`, and the option `body`, which may change only `defaults`."""
        own = {name: value for name, value in {"model": self.model, **own}.items() if value is not None}
        for name in own.keys() & self.options.body.keys():
            if json.loads(json.dumps(own[name])) != self.options.body[name]:
                raise EndpointSetupError(f"The job sets '{name}' itself. Remove it from engine.options.body.")
        merged = {**(defaults or {}), **self.options.body, **own}
        return {name: value for name, value in merged.items() if value is not None}

    def connect(self, count: int = 1) -> None:
        """Have `count` connections open, so that the first requests need not wait for them."""
        with ExitStack() as held:
            for _ in range(count):
                held.enter_context(self._connection()).open()

    def send(self, request: Request[T]) -> Answer[T]:
        return self._retrying(partial(self._send_once, request))

    def close(self) -> None:
        """Close the connections. Requests in flight on other threads fail at once."""
        with self._lock:
            self._closed.set()
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                self._idle.pop().close()

    def _target_of(self, path: str) -> str:
        return f"{path}?{self._parts.query}" if self._parts.query else path

    def _send_once(self, request: Request[T]) -> Answer[T]:
        headers = {**self._headers, "Content-Type": request.content_type}
        with self._connection() as connection:
            received = connection.exchange("POST", self._target, request.body, headers)
        return Answer(self._read(received, request.read), received.sent_s, received.received_s)

    def _list_models(self, target: str) -> list[str]:
        with self._connection() as connection:
            received = connection.exchange("GET", target, None, self._headers)
        # text-embeddings-inference has no list, and needs no name.
        if received.status in (404, 405, 501):
            return []
        return self._read(received, lambda reply: [str(model["id"]) for model in reply.json()["data"] or ()])

    def _read(self, received: Received, read: Callable[[Reply], T]) -> T:
        reply = Reply(received, self._key)
        reply.check_status()
        if self._key.is_in(reply.body):
            raise EndpointError("The server's reply holds the key, so it is not kept.")
        try:
            return read(reply)
        except MALFORMED as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            cause, text = self._key.quote(cause), self._key.quote(reply.body.decode(errors="replace"))
        raise EndpointError(f"The reply does not follow the {self.protocol} protocol: {cause}. It was: {text}")

    def _retrying(self, attempt: Callable[[], T]) -> T:
        retries = 0
        while True:
            try:
                return attempt()
            except EndpointError as error:
                if not self.retry or not error.fault.transient:
                    raise
                if (asked_s := error.retry_after_s or 0) > LONGEST_RETRY_AFTER_S:
                    raise error.adding(f"It asks for a wait of {asked_s:.6g} s. Try again then.") from None
                if retries == self.options.retries:
                    raise error.adding(f"It was tried {retries + 1} times.") if retries else error from None
                backoff_s = min(FIRST_WAIT_S * 2**retries, LONGEST_BACKOFF_S)
                # The random part keeps callers that failed together from coming back together.
                if self._closed.wait(max(asked_s, backoff_s / 2) + random.uniform(0, backoff_s / 2)):
                    raise
            retries += 1
            with self._lock:
                self.retried += 1

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        """Lend a connection, and turn its errors into ours. They are not chained, since they may quote the server."""
        with self._lock:
            if self._closed.is_set():
                raise EndpointError("The client is closed.", Fault.CONNECTION)
            connection = self._idle.pop() if self._idle else Connection(self.options, self._tls)
            self._busy.add(connection)
        try:
            yield connection
        except BROKEN as error:
            raise self._failure(error) from None
        finally:
            with self._lock:
                self._busy.remove(connection)
                if self._closed.is_set():
                    connection.close()
                else:
                    self._idle.append(connection)

    def _failure(self, error: Exception) -> EndpointError | EndpointSetupError:
        host, cause = self._parts.netloc, self._key.quote(getattr(error, "strerror", None) or str(error))
        if isinstance(error, TimeoutError):
            message = f"No whole reply from {host} within engine.options.timeout_s={self.options.timeout_s}."
            return EndpointError(message, Fault.TIMEOUT)
        if isinstance(error, ssl.SSLCertVerificationError):
            return EndpointSetupError(
                f"The certificate of {host} is not trusted: {self._key.quote(error.verify_message)}. "
                "For a private authority, set SSL_CERT_FILE to its certificate."
            )
        if isinstance(error, IncompleteRead):
            return EndpointError(f"{host} hung up before its reply was whole.", Fault.CONNECTION)
        return EndpointError(
            f"The connection to {host} failed: {cause}. Check that the server runs, and engine.options.url.",
            Fault.CONNECTION,
        )
