"""Continuous batching on each real runtime that has it. The right answer is transformers', for each prompt alone."""

import random

import numpy as np
import pytest

from pipeline import GraphBuilder, RunError
from pipeline.engines.running_batch import Row, RunningBatch
from pipeline.generation.options import Options
from tests.language import CONTEXT, WORDS
from tests.replays import replay_steps

ENGINES = [
    "torch",
    "torch, replayed",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("onnxruntime_genai", "ggml")),
]
COUNT = 10


@pytest.fixture(params=ENGINES)
def graph(request, llama, monkeypatch):
    if request.param == "torch, replayed":
        replay_steps(monkeypatch)
    builder = GraphBuilder(request.param.partition(",")[0]).for_generation().use_cpu().with_config({"threads": 1})
    with builder.build_from_files(llama) as opened:
        yield opened


class Watched:
    """A real cache, with a note of what it was asked."""

    def __init__(self, graph, prefill_tokens=512):
        self.real, self.prefill_tokens = graph._decoder.slots(), prefill_tokens
        self.length_step, self.copy, self.can_keep = self.real.length_step, self.real.copy, self.real.can_keep
        self.shapes, self.steps, self.steps_between_joins = [], [], 0
        self.fails_on, self.most_rows = None, 100

    def resize(self, count, length, kept):
        self.shapes.append((count, length))
        self.real.resize(count, length, kept)

    def forward(self, feeds):
        self.steps.append([len(feed.tokens) for feed in feeds])
        found = self.real.forward(feeds)
        if any(self.fails_on in feed.tokens for feed in feeds):
            raise ValueError("no such token")
        if len(feeds) > self.most_rows:
            raise MemoryError
        return found


def letters(draw, count):
    return [draw.randrange(259, len(WORDS) - 1) for _ in range(count)]


@pytest.fixture(scope="module")
def cases(llama):
    """Prompts that share two heads, repeat or contain each other, and one that fills the context; and their replies."""
    import torch
    import transformers

    draw = random.Random(0)
    heads = [[1, *letters(draw, 40)], [1, *letters(draw, 20)], [1]]
    prompts = [head + letters(draw, draw.randrange(1, 30)) for head in heads * 3]
    prompts += [prompts[0], heads[0], [1], heads[1] + letters(draw, CONTEXT - COUNT - 21)]
    model, replies = transformers.AutoModelForCausalLM.from_pretrained(llama), []
    model.generation_config.eos_token_id = None
    for ids in (torch.tensor([prompt]) for prompt in prompts):
        made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=COUNT, do_sample=False)
        replies.append(made[0, ids.shape[1] :].tolist())
    return list(zip(prompts, replies, strict=True))


def run(batch, rows):
    """The rows' errors."""
    errors = {}
    for row in rows:
        batch.add(row)
    while len(batch):
        errors |= {row: each for row, each in batch.step().items() if isinstance(each, Exception)}
    return errors


def reply_of(row):
    return row.tokens[len(row.prompt) :].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_rows_get_their_own_replies_however_they_come_and_go(graph, cases, seed, caplog):
    draw = random.Random(seed)
    cache, most = Watched(graph, draw.choice([7, 48, 512])), (2, 3, 5, 8)[seed]
    batch = RunningBatch(cache, most, budget := cache.length_step * (4, 4, 6, 16)[seed])
    expected = {Row(prompt, n := draw.randint(1, COUNT)): reply[:n] for prompt, reply in draw.sample(cases * 2, 20)}
    coming, removed = list(expected), set()
    while coming or len(batch):
        for _ in range(min(len(coming), draw.choice([0, 0, 1, 4]))):
            batch.add(coming.pop())
        if batch.running and draw.random() < 0.08:
            batch.remove(row := draw.choice(batch.running))
            removed.add(row)
        batch.step()
    for row, reply in expected.items():
        assert reply_of(row) == (reply[: len(reply_of(row))] if row in removed else reply)
    assert not caplog.records
    assert 1 < max(map(len, cache.steps)) <= most
    assert all(count * length <= budget for count, length in cache.shapes)


def test_a_finished_rows_place_goes_to_the_next_at_once(graph):
    cache = Watched(graph)
    run(RunningBatch(cache, 2, 10_000), [Row([1, 260 + at], count) for at, count in enumerate([6, 2, 3, 1])])
    assert list(map(len, cache.steps)) == [2] * 6


@pytest.mark.parametrize(("reuses", "computed"), [(True, 40 + 6 * 2), (False, 6 * 42)])
def test_a_shared_prefix_is_computed_once_unless_rows_must_start_afresh(graph, reuses, computed):
    cache, head = Watched(graph), letters(random.Random(1), 40)
    batch = RunningBatch(cache, 4, 10_000)
    for tails in ([261, 262, 263, 264], [260], [265]):
        run(batch, [Row([*head, tail, tail], 1, reuses=reuses) for tail in tails])
    assert sum(map(sum, cache.steps)) == computed


def test_a_row_that_fails_leaves_the_others_as_they_are(graph, cases):
    def refuse(logits):
        raise RunError("no token")

    cache, rows = Watched(graph), [Row(prompt, COUNT) for prompt, _ in cases[:5]]
    unchosen, unread = Row(cases[0][0], 3, refuse), Row([1, 3], 3)
    cache.fails_on = 3
    assert all(3 not in prompt + reply for prompt, reply in cases[:5])
    errors = run(RunningBatch(cache, 4, 10_000), [*rows[:2], unchosen, *rows[2:4], unread, rows[4]])
    assert {row: type(error) for row, error in errors.items()} == {unchosen: RunError, unread: ValueError}
    assert list(map(reply_of, rows)) == [reply for _, reply in cases[:5]]


def test_a_step_that_runs_out_of_memory_is_halved_and_no_row_is_lost(graph, cases):
    cache, rows = Watched(graph), [Row(prompt, COUNT) for prompt, _ in cases]
    cache.most_rows = 3
    assert run(RunningBatch(cache, 8, 10_000), rows) == {}
    assert list(map(reply_of, rows)) == [reply for _, reply in cases]
    assert max(map(len, cache.steps[-COUNT * 3 :])) in (2, 3)


def test_rows_wait_to_join_together_where_a_step_with_a_prompt_is_slow(graph):
    cache = Watched(graph)
    cache.steps_between_joins = 3
    run(RunningBatch(cache, 3, 10_000), [Row([260 + at, 1], count) for at, count in enumerate([9, 1, 2, 2, 2])])
    assert cache.steps[:6] == [[2, 2, 2], [1, 1], [1], [1], [1, 2, 2], [1, 1, 1]]


def test_a_sampled_row_depends_on_the_seed_and_its_number_alone(graph, cases):
    options = Options(COUNT, temperature=0.9, top_p=0.95, seed=7, repetition_penalty=1.3)
    prompts = np.array([prompt for prompt, _ in cases[:8]], object)
    alone = [graph.complete([prompt], options, [row])[0].ids for row, prompt in enumerate(prompts)]
    for most in (1, 3, 8):
        numbers = np.random.default_rng(most).permutation(8)[: most + 3].tolist()
        entries = graph.entries(prompts[numbers], options, numbers, lambda _, reply: reply.ids)
        graph.start(entries, most)
        assert [entry.future.result(30) for entry in entries] == [alone[row] for row in numbers]
