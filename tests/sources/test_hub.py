import http.server
import re
import threading
from pathlib import Path

import pytest

from tests.makers import BRIEF, free_port, records

UNTRACKED = ["tracking=none", *BRIEF]


class NotFound(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


def test_an_unknown_repository(command, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
            done = command("model=hub", "model.repo=no/such", *UNTRACKED, expect=2, env=env)
        finally:
            server.shutdown()
    assert re.search("no/such.*not found", done.stderr)


@pytest.mark.slow
def test_only_what_is_needed_is_fetched_and_then_no_network_is(command, tmp_path):
    arguments = ["model=hub", "model.repo=Xenova/all-MiniLM-L6-v2", "model.file=onnx/model_quantized.onnx", *UNTRACKED]
    command(*arguments, env={"HF_HOME": str(tmp_path)})
    assert [file.name for file in Path("hub").rglob("*.onnx")] == ["model_quantized.onnx"]
    command(*arguments, env={"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    online, offline = records()
    assert online.model == offline.model
    assert re.fullmatch("[0-9a-f]{40}", online.model.revision)
    assert online.engine.precision == "int8"


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["minilm", "sst2", pytest.param("resnet50", marks=pytest.mark.thorough)])
def test_each_preset_is_exported_and_verified(command, preset):
    command(f"model={preset}", "engine=onnxruntime", *UNTRACKED)
    assert records()[0].build.parity.max_error < 1e-4
