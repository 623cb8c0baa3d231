"""What a user would write with each peer. `peers.py` runs one of these in a fresh process.

The clock covers the work alone: not the imports, loading the model, a warm-up, reading the list or saving.
"""

import csv
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Work = Callable[[list[str]], Any]


def sentence_transformers(repo: str) -> Work:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(repo, device="cpu", local_files_only=True).encode


def fastembed(_: str) -> Work:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    # The same published graph whether or not fastembed's own copy of it can be reached.
    repo = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(repo, PoolingType.MEAN, True, ModelSource(hf=repo), dim=384)
    model = TextEmbedding(repo)
    return lambda texts: list(model.embed(texts))


def text_pipeline(repo: str) -> Work:
    from transformers import pipeline

    classify = pipeline("text-classification", repo, device="cpu")
    return lambda texts: [row["label"] for row in classify(texts, batch_size=16, truncation=True)]


def image_pipeline(repo: str) -> Work:
    from transformers import pipeline

    classify = pipeline("image-classification", repo, device="cpu")
    return lambda paths: [row[0]["label"] for row in classify(paths, batch_size=8)]


def main(peer: str, repo: str, data: str, output: str, warm_up: str = "8") -> None:
    with Path(data).open(newline="", encoding="utf-8") as file:
        rows = [row.get("text") or str(Path(data).parent / row["image"]) for row in csv.DictReader(file)]
    work = globals()[peer](repo)
    if int(warm_up):
        work(rows[: int(warm_up)])
    start = time.perf_counter()
    answers = work(rows)
    print(time.perf_counter() - start)
    np.save(output, answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
