"""Servers on loopback: a scripted one for faults, and the real ones of llama.cpp, whisper.cpp and MLflow."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from pipeline import read_model
from pipeline.engines.endpoint.client import Client
from pipeline.engines.endpoint.options import Options
from pipeline.engines.ggml.convert import INT4_TYPES, to_gguf
from tests.makers import free_port, wait_until

EVENTS = {"Content-Type": "text/event-stream"}


@dataclass
class Seen:
    """A request that the scripted server got."""

    method: str
    path: str
    headers: object
    body: bytes
    #: The client's port, which tells its connections apart.
    port: int

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    #: Bytes, or what is to be sent as JSON.
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)

    def write(self, handler):
        body = self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()
        handler.start(self.status, {"Content-Type": "application/json", "Content-Length": len(body), **self.headers})
        handler.wfile.write(body)


@dataclass
class Stream:
    """Server-sent events. A dict or a string is an event's data, bytes go as they are, and a number is a pause."""

    events: object
    #: Whether the server hangs up after the last event, without ending the body.
    dropped: bool = False

    def write(self, handler):
        handler.start(200, {**EVENTS, "Transfer-Encoding": "chunked"})
        for event in self.events:
            if isinstance(event, int | float):
                handler.server.stopping.wait(event)
                continue
            if not isinstance(event, bytes):
                event = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            handler.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
        if self.dropped:
            handler.close_connection = True
        else:
            handler.wfile.write(b"0\r\n\r\n")


@dataclass
class Raw:
    """Bytes on the socket and pauses in seconds, and then the server hangs up. `Raw()` hangs up at once."""

    parts: object = ()

    def write(self, handler):
        for part in self.parts:
            if isinstance(part, bytes):
                handler.wfile.write(part)
            elif handler.server.stopping.wait(part):
                break
        handler.close_connection = True


SILENCE = Raw([600])


def vectors(rows):
    """The body of a reply to /embeddings."""
    return {"data": [{"index": index, "embedding": list(map(float, row))} for index, row in enumerate(rows)]}


def chunks(texts, finish_reason="stop", usage=None, chat=True):
    """The events of a whole answer. `usage` is the count of the prompt's tokens and of the answer's."""
    choices = [{"delta": {"content": text}} if chat else {"text": text} for text in texts]
    events = [{"choices": [{"index": 0, **choice}]} for choice in [*choices, {"finish_reason": finish_reason}]]
    if usage:
        events.append({"choices": [], "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}})
    return [*events, "[DONE]"]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        self.server.gets.append(self._seen())
        if (models := self.server.models) is None or not self.path.partition("?")[0].endswith("/models"):
            Reply(status=404).write(self)
        else:
            (Reply({"data": [{"id": name} for name in models]}) if isinstance(models, list) else models).write(self)

    def do_POST(self):
        seen, script = self._seen(), self.server.script
        with self.server.lock:
            self.server.requests.append(seen)
            reply = script[min(len(self.server.requests), len(script)) - 1]
        reply = reply(seen) if callable(reply) else reply
        (reply if hasattr(reply, "write") else Reply(reply)).write(self)

    def _seen(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return Seen(self.command, self.path, self.headers, body, self.client_address[1])

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class Scripted(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, script, models, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.script, self.models = script, models
        #: The POST requests, and the GET requests.
        self.requests, self.gets = [], []
        self.connections, self.lock, self.stopping = [], threading.Lock(), threading.Event()

    def hang_up(self):
        """Close every connection, as a server does with idle ones."""
        for connection in self.connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


@contextmanager
def scripted(*script, models=None, tls=None):
    """Answer each POST with the next of `script`, and all later ones with the last.

    An entry is a `Reply`, `Stream` or `Raw`, a body, or a function from a `Seen` to one of those. `models` is the list
    of names at /models, or a `Reply`.
    """
    with Scripted(script, models, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
            server.hang_up()


def client_of(url, retry=False, **options):
    options = Options.parse({"url": url, **options})
    return Client(options, options.protocol, retry)


def gguf_of(folder):
    """A transformers folder as an fp32 GGUF file, by llama.cpp's own converter."""
    return to_gguf(read_model(folder), "fp32", INT4_TYPES[0], None)[0].path


def llama_server(gguf, *flags):
    """llama.cpp's server. The context manager gives its URL, with no path."""
    return _serving([_program("llama-server"), "--model", gguf, "--threads", 1, "--offline", *flags])


def whisper_server(model, *flags):
    """whisper.cpp's server, at OpenAI's path."""
    path = ["--inference-path", "/v1/audio/transcriptions"]
    return _serving([_program("whisper-server"), "--model", model, "--threads", 1, *path, *flags])


def mlflow_server(model, *flags):
    return _serving([sys.executable, "-m", "mlflow", "models", "serve", "-m", model, "--env-manager", "local", *flags])


def _program(name):
    found = shutil.which(name, path=Path(sys.prefix, name, "bin")) or shutil.which(name)
    assert found, f"{name} is not installed. Run `make install-model-servers`."
    return found


@contextmanager
def _serving(command):
    port = free_port()
    # MLflow starts its server by name.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "MLFLOW_DISABLE_TELEMETRY": "true"}
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        try:
            wait_until(lambda: process.poll() is not None or _is_healthy(port), 300)
            assert process.poll() is None, Path(log.name).read_text(errors="replace")[-4000:]
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


def _is_healthy(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        if connection.getresponse().status == 200:
            return True
    time.sleep(0.05)
    return False
