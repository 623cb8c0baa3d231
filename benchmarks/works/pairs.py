"""Reranking against sentence-transformers' CrossEncoder, and zero-shot labels against transformers' pipeline."""

import csv
import json
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from works import Answering, Work

QUERIES, PASSAGES_EACH = 30, 20
LABELS = ("animals", "music", "sport", "politics")
ZERO_SHOT_ROWS = 12


def cross_encoder(repo: str) -> Answering:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(repo, device="cpu")

    def answer(rows: list[dict[str, Any]], batch_size: int) -> list[Any]:
        pairs = [(row["query"], row["passage"]) for row in rows]
        return [float(score) for score in model.predict(pairs, batch_size=batch_size, show_progress_bar=False)]

    return answer


def zero_shot_pipeline(repo: str) -> Answering:
    import transformers

    classify: Any = transformers.pipeline("zero-shot-classification", repo, device="cpu")

    def answer(rows: list[dict[str, Any]], batch_size: int) -> list[Any]:
        found = classify([row["text"] for row in rows], candidate_labels=list(LABELS), batch_size=batch_size)
        return [each["labels"][0] for each in found]

    return answer


def same_best_passage(ours: Sequence[float], theirs: Sequence[float]) -> str:
    best = [np.reshape(side, (-1, PASSAGES_EACH)).argmax(axis=1) for side in (ours, theirs)]
    return f"{np.mean(best[0] == best[1]):.1%} best passage, error {np.abs(np.subtract(ours, theirs)).max():.2g}"


def works(data: Path, scratch: Path) -> list[Work]:
    with (data / "stsb/sentences.csv").open(encoding="utf-8", newline="") as file:
        sentences = [row["text"] for row in csv.DictReader(file)]
    random = np.random.default_rng(0)
    pairs = []
    for query in random.choice(len(sentences), QUERIES, replace=False):
        for turn in range(PASSAGES_EACH):
            # Passages of one to four sentences. The first holds the query's neighbour, which is on its subject.
            chosen = [*[query ^ 1] * (turn == 0), *random.choice(len(sentences), random.integers(1, 5))]
            pairs.append({"query": sentences[query], "passage": " ".join(sentences[n] for n in chosen)})
    texts = [{"text": sentences[n]} for n in random.choice(len(sentences), ZERO_SHOT_ROWS, replace=False)]
    for name, rows in {"pairs": pairs, "topics": texts}.items():
        (scratch / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return [
        Work(
            name="rerank",
            repo="cross-encoder/ms-marco-MiniLM-L6-v2",
            data=scratch / "pairs.jsonl",
            peer=cross_encoder,
            peer_name="sentence-transformers",
            batch_sizes=(8, 16, 32, 64),
            answer=itemgetter("score"),
            likeness=same_best_passage,
            overrides=("data.group=query",),
        ),
        Work(
            name="zero_shot",
            repo="facebook/bart-large-mnli",
            data=scratch / "topics.jsonl",
            peer=zero_shot_pipeline,
            peer_name="transformers' pipeline",
            batch_sizes=(4, 8, 16),
            answer=itemgetter("prediction"),
            overrides=(f"task.labels=[{','.join(LABELS)}]",),
        ),
    ]
