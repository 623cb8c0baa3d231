"""OpenAI's embeddings."""

import base64
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engines.endpoint.client import Client, Request
from pipeline.engines.endpoint.replies import Reply


def request(client: Client, texts: Sequence[str]) -> Request[NDArray[np.float32]]:
    """Its answer has one finite vector for each text, in the order of the texts."""
    return Request(json.dumps(client.fields({"input": list(texts)})).encode(), partial(_read, len(texts)))


def _read(count: int, reply: Reply) -> NDArray[np.float32]:
    items = reply.json()["data"]
    if len(items) != count:
        raise ValueError(f"it has {len(items)} vectors for {count} texts")
    # A server that writes its JSON from protocol buffers leaves a zero out.
    by_index = {item.get("index", 0): item["embedding"] for item in items}
    if by_index.keys() != set(range(count)):
        raise ValueError(f"its indices are not 0 to {count - 1}, once each")
    vectors = [_vector(by_index[index]) for index in range(count)]
    if len({len(vector) for vector in vectors}) > 1:
        raise ValueError("its vectors differ in length")
    return np.stack(vectors)


def _vector(embedding: Any) -> NDArray[np.float32]:
    if isinstance(embedding, str):
        embedding = np.frombuffer(base64.b64decode(embedding, validate=True), "<f4")
    vector = np.asarray(embedding)
    if vector.ndim != 1 or not vector.size:
        raise ValueError("an embedding is not one vector")
    # llama.cpp writes NaN as null.
    if vector.dtype.kind not in "fi" or not np.abs(vector).max() <= np.finfo(np.float32).max:
        raise ValueError("a vector holds NaN or something else that is no finite number")
    return vector.astype(np.float32)
