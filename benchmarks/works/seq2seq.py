"""Greedy translation with flan-t5-small, against transformers' `generate`."""

import csv
import json
from operator import itemgetter
from pathlib import Path
from typing import Any

from works import Answering, Work

ROWS, MOST_TOKENS = 96, 64


def works(data: Path, scratch: Path) -> list[Work]:
    with (data / "stsb" / "sentences.csv").open(encoding="utf-8", newline="") as file:
        sentences = [row["text"] for row in csv.DictReader(file)]
    prompts = [f"Translate English to German: {text}" for text in sentences[:: len(sentences) // ROWS][:ROWS]]
    file_of_prompts = scratch / "translations.jsonl"
    file_of_prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts), encoding="utf-8")
    return [
        Work(
            "Translation, greedy",
            "google/flan-t5-small",
            file_of_prompts,
            transformers_generate,
            "transformers' generate",
            batch_sizes=(16, 32, 64),
            answer=itemgetter("prediction"),
            overrides=(f"task.max_new_tokens={MOST_TOKENS}",),
        )
    ]


def transformers_generate(repo: str) -> Answering:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(repo)

    def answer(rows: list[dict[str, Any]], batch_size: int) -> list[Any]:
        replies: list[Any] = []
        for first in range(0, len(rows), batch_size):
            prompts = [row["prompt"] for row in rows[first : first + batch_size]]
            made = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=MOST_TOKENS)
            replies += tokenizer.batch_decode(made, skip_special_tokens=True)
        return replies

    return answer
