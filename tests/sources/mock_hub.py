"""A hub on loopback."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager

from huggingface_hub import constants, hf_api


class Hub(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        #: Each repository's files, and for some the HTTP status that they answer with.
        self.repos, self.statuses = {}, {}
        #: The names of the files that were asked for.
        self.asked = set()

    def commit(self, repo):
        return hashlib.sha1(repr(self.repos[repo]).encode()).hexdigest()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        repo, verb, name = re.match(r"(?:/api/models)?/(\w+/\w+)/(\w+)/\w+/?([^?]*)", self.path).groups()
        self.server.asked |= {name} - {""}
        files, commit = self.server.repos[repo], self.server.commit(repo)
        listing = [{"type": "file", "path": path, "size": len(data), "oid": sha(data)} for path, data in files.items()]
        body = files[name] if name else json.dumps(listing if verb == "tree" else {"id": repo, "sha": commit}).encode()
        self.send_response(self.server.statuses.get(repo, 200))
        for header in {"Content-Length": len(body), "ETag": sha(body), "X-Repo-Commit": commit}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def sha(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(monkeypatch, tmp_path):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    try:
        yield server
    finally:
        server.stop()
