"""Entities and question answering, against transformers."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.tasks.spans import passages
from works import Answering, Work

SENTENCES, QUESTIONS = 200, 80
#: About 130 tokens, near the mean of SQuAD's contexts.
PASSAGES_IN_A_CONTEXT = 5
LONGEST_ANSWER = 30


def tagging(repo: str) -> Answering:
    import transformers

    tag: Any = transformers.pipeline("token-classification", repo, device="cpu", aggregation_strategy="first")

    def answer(rows: list[dict[str, Any]], batch_size: int) -> list[Any]:
        found = tag([row["text"] for row in rows], batch_size=batch_size)
        return [[[each["entity_group"], int(each["start"]), int(each["end"])] for each in row] for row in found]

    return answer


def answering(repo: str) -> Answering:
    """transformers has no pipeline for this task, so this is its model and a search for the best span."""
    import torch
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(repo)

    def batch(rows: list[dict[str, Any]]) -> list[str]:
        pairs = [row["question"] for row in rows], [row["context"] for row in rows]
        inputs = tokenizer(*pairs, padding=True, return_offsets_mapping=True, return_tensors="pt")
        offsets = inputs.pop("offset_mapping")
        with torch.inference_mode():
            outputs = model(**inputs)
        found = []
        for n, row in enumerate(rows):
            own = torch.tensor([owner == 1 for owner in inputs.sequence_ids(n)])
            allowed = (own[:, None] & own).triu().tril(LONGEST_ANSWER - 1)
            totals = (outputs.start_logits[n, :, None] + outputs.end_logits[n]).masked_fill(~allowed, -torch.inf)
            first, last = divmod(int(totals.argmax()), len(own))
            found.append(row["context"][offsets[n, first, 0] : offsets[n, last, 1]])
        return found

    return lambda rows, size: [
        text for start in range(0, len(rows), size) for text in batch(rows[start : start + size])
    ]


def entities_of(row: dict[str, Any]) -> list[Any]:
    return [[each["label"], each["start"], each["end"]] for each in row["entities"]]


def prediction_of(row: dict[str, Any]) -> Any:
    return row["prediction"]


def entity_f1(ours: Sequence[Any], theirs: Sequence[Any]) -> str:
    one, other = ({(n, *each) for n, row in enumerate(side) for each in row} for side in (ours, theirs))
    return f"F1 {2 * len(one & other) / (len(one) + len(other)):.3f}"


def works(data: Path, scratch: Path) -> list[Work]:
    with (data / "stsb/sentences.csv").open(encoding="utf-8", newline="") as file:
        sentences = [row["text"] for row in csv.DictReader(file)]
    # The file is in order of genre, and its captions name nobody.
    texts = [{"text": text} for text in sentences[:: len(sentences) // SENTENCES]]
    known, asked = passages(), []
    for n in range(QUESTIONS):
        own, count = n // 2, PASSAGES_IN_A_CONTEXT - 2 + n % 5
        context = " ".join(known[(own - n % count + step) % len(known)][0] for step in range(count))
        asked.append({"question": known[own % len(known)][1 + n % 2], "context": context})
    files = scratch / "entities.jsonl", scratch / "questions.jsonl"
    for path, rows in zip(files, (texts, asked), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    squad = "distilbert/distilbert-base-cased-distilled-squad"
    return [
        Work(
            "Entities",
            "dslim/bert-base-NER",
            files[0],
            tagging,
            "transformers' pipeline",
            (1, 4, 8, 32),
            entities_of,
            entity_f1,
        ),
        Work("Question answering", squad, files[1], answering, "transformers", (1, 4, 16), prediction_of),
    ]
