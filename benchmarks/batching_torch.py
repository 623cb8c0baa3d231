"""Continuous batching on torch, with SmolLM2-135M at fp32, against transformers' `generate`.

python benchmarks/batching_torch.py [--batch-sizes 16 32 64]

Opening the model is not timed. Every side must make the same replies.
"""

import argparse
import logging
import time
from dataclasses import replace
from functools import partial

import torch
import transformers
from batching import LONGEST_REPLY, FixedLengths, compare
from batching_rows import mixed_rows
from tokenizers import Tokenizer

from pipeline import Predictor
from pipeline.devices.cpu import cpu_name, usable_cores
from pipeline.sources.hub import HubSource

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = ["model=smollm2", "device=cpu", "engine=torch", "precision=fp32", "task=generate"]


def on_predictor(predictor, prompts, counts):
    FixedLengths.counts, start = counts, time.perf_counter()
    texts = predictor.predict({"prompt": prompts})["prediction"].to_pylist()
    return time.perf_counter() - start, texts


def on_generate(model, tokenizer, batch_size, prompts, counts):
    """Sorted by length and padded on the left. A batch ends with its longest reply."""
    order, texts = sorted(range(len(prompts)), key=lambda row: -len(prompts[row])), {}
    start = time.perf_counter()
    for rows in (order[first : first + batch_size] for first in range(0, len(order), batch_size)):
        width = len(prompts[rows[0]])
        ids = torch.tensor([[-1] * (width - len(prompts[row])) + prompts[row] for row in rows])
        longest = max(counts[row] for row in rows)
        made = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=longest)
        for row, own in zip(rows, made[:, width:].tolist(), strict=True):
            texts[row] = tokenizer.decode(own[: counts[row]])
    return time.perf_counter() - start, [texts[row] for row in range(len(prompts))]


def checked(side, rows, first_replies):
    seconds, texts = side(*rows)
    first_replies[:] = first_replies or texts
    same = sum(text == ours for text, ours in zip(texts, first_replies, strict=True))
    return seconds, f"and {same} of {len(texts)} replies equal our first"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[16, 32, 64])
    parser.add_argument("--set", nargs="*", default=[], help="overrides for our side")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    folder = HubSource(repo=REPO).load().path
    print(f"{cpu_name()}, {usable_cores()} cores, {given.rows} rows")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    transformers.logging.disable_progress_bar()
    rows = mixed_rows(tokenizer, given.rows)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.update(eos_token_id=None, do_sample=False)
    task = ["task._target_=batching.FixedLengths", f"task.max_new_tokens={LONGEST_REPLY}"]
    with Predictor.open([*OURS, *task, *given.set]) as predictor:
        for graph in predictor.graphs:
            graph.vocabulary = replace(graph.vocabulary, end_ids=())
        sides = {"ours": partial(on_predictor, predictor)}
        sides |= {f"generate, {n} rows": partial(on_generate, model, tokenizer, n) for n in given.batch_sizes}
        for side in sides.values():
            side([[1, 2]], [2])
        first_replies = []
        compare({name: partial(checked, side, rows, first_replies) for name, side in sides.items()}, given.rounds)


if __name__ == "__main__":
    main()
