"""torch's decoder as it runs on CUDA: replayed steps, and tokens chosen where the logits are."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, strategies as st

from pipeline import Device, GraphBuilder, RunError, read_model
from pipeline.engines.base import Target
from pipeline.engines.decoder import Request
from pipeline.engines.slots import Feed
from pipeline.engines.torch import TorchEngine, slots
from pipeline.engines.torch.tokens import NO_TOKEN, drawn_tokens
from pipeline.errors import ConversionError, UnsupportedError
from pipeline.generation.options import Draw, Options
from tests.engines.test_slots import tiny
from tests.replays import replay_steps

CPU = Target(Device.cpu(), "fp32", 1)


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    (model := tiny("llama", max_position_embeddings=300)).save_pretrained(folder := tmp_path_factory.mktemp("long"))
    return read_model(folder), model


def generated(model, prompt, count):
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)[0, len(prompt) :].tolist()


def streamed(decoder, prompts, count, choose=None):
    steps = list(decoder.stream(Request(prompts, count, choose)))
    return [[step[row] for step in steps] for row in range(len(prompts))]


@pytest.mark.parametrize("lengths", [(124, 124, 124), (1, 125, 40)])
def test_a_stream_replays_past_a_buckets_end_and_the_next_request_records_nothing(long_llama, monkeypatch, lengths):
    (source, model), recorder = long_llama, replay_steps(monkeypatch)
    decoder = TorchEngine().open_decoder(source, CPU)
    for seed in range(2):
        prompts = [np.random.default_rng([seed, at]).integers(3, 320, n).tolist() for at, n in enumerate(lengths)]
        assert streamed(decoder, prompts, 8) == [generated(model, prompt, 8) for prompt in prompts]
    assert (recorder.recordings, recorder.replays) == (2, 14)
    assert decoder.compile_s > 0


def test_only_a_row_with_rules_of_its_own_brings_its_logits_to_the_host(long_llama, monkeypatch):
    replay_steps(monkeypatch)
    cache = TorchEngine().open_decoder(long_llama[0], CPU).slots()
    cache.resize(4, 64, [])
    for start, tokens in ((0, [5, 6]), (2, [7])):
        ways = [(True, None), (False, Draw(1.0, None, 1, 0.5)), (False, None)]
        outputs = cache.forward([Feed(tokens, start, True, *way) for way in ways])
        assert [type(output) for output in outputs] == [int, int, np.ndarray]
        assert outputs[0] == outputs[2].argmax()


def test_a_seed_gives_the_text_that_it_gives_on_the_host(llama, monkeypatch):
    options, prompts = Options(12, temperature=1.1, top_k=40, top_p=0.9, seed=3), [[1, 260], [1, 261, 262], [1]]
    builder = GraphBuilder("torch").for_generation().use_cpu().with_config({"threads": 1})
    with builder.build_from_files(llama) as graph:
        expected = [reply.ids for reply in graph.complete(prompts, options, [4, 0, 9])]
    replay_steps(monkeypatch)
    monkeypatch.delattr(Options, "_draw")
    with builder.build_from_files(llama) as graph:
        assert [reply.ids for reply in graph.complete(prompts, options, [4, 0, 9])] == expected
        graph.start(entries := graph.entries(prompts, options, [4, 0, 9], lambda _, reply: reply.ids), 2)
        assert [entry.future.result(30) for entry in entries] == expected


@given(
    st.integers(0, 999),
    st.sampled_from([0.1, 1.0, 3.0]),
    st.sampled_from([None, 1, 5, 99]),
    st.sampled_from([0.0, 0.3, 0.9, 1]),
)
def test_a_drawn_token_is_at_its_place_in_transformers_distribution(seed, temperature, top_k, top_p):
    random = np.random.default_rng(seed)
    logits = torch.tensor(random.normal(size=(4, 50)) * 3, dtype=torch.float32)
    logits[:, ::7] = -torch.inf
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or 50)]
    scores = transformers.LogitsProcessorList([*warpers, transformers.TopPLogitsWarper(top_p)])(None, logits.double())
    uniforms = random.random(4)
    expected = torch.searchsorted(scores.softmax(1).cumsum(1), torch.tensor(uniforms)[:, None], right=True)[:, 0]
    assert drawn_tokens(logits, [Draw(temperature, top_k, top_p, u) for u in uniforms]).tolist() == expected.tolist()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_no_token_is_drawn_from_scores_that_are_not_finite(bad):
    logits = torch.tensor([[0, bad, 1], [0, 9, 0]])
    assert drawn_tokens(logits, [Draw(0.1, 2, 0.5, 0.5)] * 2).tolist() == [NO_TOKEN, 1]


def test_nan_in_a_replayed_step_is_an_error(long_llama, monkeypatch):
    replay_steps(monkeypatch)
    decoder = TorchEngine().open_decoder(long_llama[0], CPU)
    steps = decoder.stream(Request([[5, 6]], 4))
    next(steps), next(steps)
    decoder._module.lm_head.weight.data[9] = torch.nan
    with pytest.raises(RunError, match="NaN"):
        next(steps)


def test_a_step_that_cannot_be_recorded_runs_eagerly_unless_graphs_were_asked_for(long_llama, monkeypatch, caplog):
    source, model = long_llama
    replay_steps(monkeypatch)
    logits = slots.TorchSlots.logits
    monkeypatch.setattr(
        slots.TorchSlots, "logits", lambda cache, ids, *rest: logits(cache, ids + int(ids[0]) * 0, *rest)
    )
    assert streamed(TorchEngine().open_decoder(source, CPU), [[5, 6]], 4) == [generated(model, [5, 6], 4)]
    assert len(caplog.records) == 1 and "without CUDA graphs" in caplog.text
    with pytest.raises(ConversionError):
        streamed(TorchEngine({"cuda_graphs": True}).open_decoder(source, CPU), [[5, 6]], 4)
    assert TorchEngine({"cuda_graphs": False}).open_decoder(source, CPU).compile_s is None


def test_with_no_memory_for_a_recording_the_step_runs_eagerly_until_the_cache_changes(long_llama, monkeypatch):
    (source, model), recorder = long_llama, replay_steps(monkeypatch)
    decoder = TorchEngine().open_decoder(source, CPU)
    with mock.patch.object(recorder, "record", side_effect=torch.OutOfMemoryError) as record:
        assert streamed(decoder, [[5, 6]] * 2, 4) == [generated(model, [5, 6], 4)] * 2
    assert streamed(decoder, [[5, 6]], 4) == [generated(model, [5, 6], 4)]
    assert (record.call_count, recorder.replays) == (1, 3)


def test_a_mixture_of_experts_decodes_eagerly_and_refuses_graphs(monkeypatch):
    replay_steps(monkeypatch)
    tiny("mixtral").save_pretrained("mixture")
    assert TorchEngine().open_decoder(read_model("mixture"), CPU).compile_s is None
    with pytest.raises(UnsupportedError, match="cannot decode in a CUDA graph"):
        TorchEngine({"cuda_graphs": True}).open_decoder(read_model("mixture"), CPU)
