"""One keep-alive HTTP connection, with a deadline for the whole exchange and a clock on each piece of the reply."""

import io
import select
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import Any
from urllib.parse import urlsplit

from pipeline.engines.endpoint.failures import EndpointError, Fault
from pipeline.engines.endpoint.options import Options

LARGEST_REPLY = 256 * 2**20
PIECE = 2**16
#: What a broken connection raises.
BROKEN = (OSError, HTTPException)


@dataclass(frozen=True)
class Received:
    status: int
    headers: Message
    #: The body as it arrived, each piece with its `perf_counter` time.
    pieces: list[tuple[float, bytes]]
    sent_s: float
    received_s: float


class Connection:
    """It follows no redirect, uses no proxy, and never sends a request twice."""

    def __init__(self, options: Options, tls: ssl.SSLContext | None) -> None:
        self._options, self._tls = options, tls
        self._http: HTTPConnection | None = None
        self._socket: _TimedSocket | None = None

    def open(self) -> tuple[HTTPConnection, "_TimedSocket"]:
        """Connect, unless the last connection is still good."""
        if self._http and self._socket and self._socket.is_idle():
            return self._http, self._socket
        self.close()
        host, timeout_s = urlsplit(self._options.url).netloc, self._options.connect_timeout_s
        if self._tls:
            self._http = http = HTTPSConnection(host, timeout=timeout_s, context=self._tls)
        else:
            self._http = http = HTTPConnection(host, timeout=timeout_s)  # type: ignore[assignment]
        try:
            # This sets TCP_NODELAY.
            http.connect()
        except TimeoutError:
            message = f"No connection to {host} within engine.options.connect_timeout_s={timeout_s}."
            raise EndpointError(message, Fault.TIMEOUT) from None
        self._socket = http.sock = timed = _TimedSocket(http.sock)
        return http, timed

    def exchange(self, method: str, target: str, body: bytes | None, headers: Mapping[str, str]) -> Received:
        # A server that closes its connections makes each caller connect again, so that is on the clock.
        sent_s = time.perf_counter()
        try:
            http, timed = self.open()
            timed.deadline_s = time.perf_counter() + self._options.timeout_s
            # A server may refuse a request and hang up before it has read all of it. Its reply says why.
            with suppress(BrokenPipeError, ConnectionResetError):
                http.request(method, target, body, headers)
            with http.getresponse() as response:
                pieces = _read(response)
            received = Received(response.status, response.headers, pieces, sent_s, time.perf_counter())
        except BaseException:
            self.close()
            raise
        # llama.cpp hangs up after a stream without saying so, a moment too late for the next request to notice.
        if response.will_close or (response.chunked and response.headers.get("Server") == "llama.cpp"):
            self.close()
        return received

    def interrupt(self) -> None:
        """Make an exchange on another thread fail now."""
        if timed := self._socket:
            with suppress(OSError):
                # Below TLS, whose state belongs to the other thread.
                socket.socket.shutdown(timed.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        if self._socket:
            self._socket.socket.close()
        self._http = self._socket = None


def _read(response: HTTPResponse) -> list[tuple[float, bytes]]:
    pieces, size = list[tuple[float, bytes]](), 0
    while size + (response.length or 0) <= LARGEST_REPLY:
        if not (piece := response.read1(PIECE)):
            if response.length:
                raise IncompleteRead(b"")
            return pieces
        pieces.append((time.perf_counter(), piece))
        size += len(piece)
    raise EndpointError(f"The reply is larger than {LARGEST_REPLY // 2**20} MiB. Send fewer rows at a time.")


class _TimedSocket:
    """What http.client uses of a socket. A plain timeout starts anew with each byte, so a trickle would never end."""

    def __init__(self, plain: socket.socket) -> None:
        self.socket, self.deadline_s = plain, 0.0
        self._poll = select.poll()
        self._poll.register(plain, select.POLLIN)

    def is_idle(self) -> bool:
        """Between requests there is nothing to read, unless the server has hung up."""
        return not self._poll.poll(0)

    def until_deadline(self) -> socket.socket:
        if (left_s := self.deadline_s - time.perf_counter()) <= 0:
            raise TimeoutError
        self.socket.settimeout(left_s)
        return self.socket

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.until_deadline().send(rest) :]

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), PIECE)

    def close(self) -> None:
        """http.client calls this before it has read the last reply. `Connection` closes the socket after that."""


class _Reader(io.RawIOBase):
    def __init__(self, timed: _TimedSocket) -> None:
        self._timed = timed

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._timed.until_deadline().recv_into(buffer)
