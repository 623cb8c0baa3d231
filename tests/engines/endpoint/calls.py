"""One small request, for the tests of what all protocols share."""

import pytest

from pipeline.engines.endpoint import embeddings
from tests.servers import client_of, vectors

GOOD = vectors([[1, 2]])


def embed(client, text="a"):
    return client.send(embeddings.request(client, [text])).value.tolist()


def failure(client, kind, message=None, text="a"):
    with pytest.raises(kind, match=message) as caught:
        embed(client, text)
    return caught.value


def client(server, retry=False, **options):
    return client_of(f"{server.url}/v1/embeddings", retry, **{"model": "m", **options})
