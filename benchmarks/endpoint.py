"""Does the client stay out of a server's latency?

    python benchmarks/endpoint.py [--rounds N] [--url URL]

Compares the p50 that engine=endpoint reports with a bare keep-alive client's, in fresh processes that take turns to
send the same sentence. The server is llama.cpp's with MiniLM (`make install-ggml install-model-servers`), unless --url
names the /embeddings or /invocations of one that runs.
"""

import argparse
import json
import logging
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from bare import paired

from pipeline.sources.hub import HubSource
from tests.servers import gguf_of, llama_server

WARM_UP = 10
TEXT = "A man is playing a guitar on the street."

# The loop that a user would write, with nothing of ours in the process. It does not even decode the reply.
BARE = """
import http.client, sys, urllib.parse
url, body, warm_up = urllib.parse.urlsplit(sys.argv[1]), sys.argv[2].encode(), sys.argv[3]
connection = http.client.HTTPConnection(url.netloc)
def call():
    connection.request("POST", url.path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.read() and response.status == 200
for _ in range(int(warm_up)):
    call()
"""


def against_a_bare_client(url: str, rounds: int, folder: Path) -> None:
    (folder / "texts.txt").write_text(f"{TEXT}\n")
    rows = {"dataframe_split": {"columns": ["text"], "data": [[TEXT]]}}
    body = json.dumps(rows if url.endswith("/invocations") else {"input": [TEXT]})
    server = ["engine=endpoint", f"engine.options.url={url}", f"data.path={folder / 'texts.txt'}"]
    ours = [*server, f"job.warmup={WARM_UP}", "tracking=none"]
    print(paired(ours, [BARE, url, body, WARM_UP], rounds, folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--url")
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    with ExitStack() as stack:
        if not (url := flags.url):
            gguf = gguf_of(HubSource(repo="sentence-transformers/all-MiniLM-L6-v2").load().path)
            url = f"{stack.enter_context(llama_server(gguf, '--embeddings'))}/v1/embeddings"
        against_a_bare_client(url, flags.rounds, Path(stack.enter_context(tempfile.TemporaryDirectory())))


if __name__ == "__main__":
    main()
