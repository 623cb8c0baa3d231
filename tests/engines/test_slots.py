"""Continuous batching on each architecture that has it, against transformers' `generate` on each prompt alone."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

from pipeline import GraphBuilder, read_model
from pipeline.engines.running_batch import Row, RunningBatch
from pipeline.engines.torch.captured_steps import CapturedSteps
from pipeline.engines.torch.slots import ARCHITECTURES, MIXTURES, TorchSlots, takes_slots
from tests.language import ANY_QUALITY
from tests.replays import OperatorRecorder

VOCABULARY, CONTEXT = 320, 100
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "init_std": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
WINDOW = {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
#: Whatever changes an architecture's attention or positions is switched on.
SETTINGS = {
    "cohere": {"use_qk_norm": True},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 7},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "granite": {"attention_multiplier": 0.4, "logits_scaling": 2.0},
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "olmo": {"clip_qkv": 1.0},
    "olmo3": MIXED,
    "opt": {"ffn_dim": 64},
    "phi3": WINDOW,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True},
    "qwen3_moe": WINDOW | {"use_sliding_window": True, "num_experts": 8, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
    "starcoder2": WINDOW,
}
LONG_ROPE = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 20}


def tiny(kind, **settings):
    grouped = {} if kind.startswith(("gpt", "opt")) else {"num_key_value_heads": 2}
    sizes = {key: value for key, value in SIZES.items() if (kind, key) != ("falcon", "head_dim")}
    config = transformers.AutoConfig.for_model(kind, **sizes | grouped | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **settings}}


def assert_as_generate(model, slots, within=2e-3):
    """Three slots for eight rows, some with a common prefix. Prompts come in pieces, and one row fills the context."""
    random = np.random.default_rng(0)
    head = random.integers(3, VOCABULARY, 20).tolist()
    shapes = [(0, 1, 5), (20, 3, 9), (20, 30, 2), (0, 2, 7), (12, 5, 1), (20, CONTEXT - 24, 4), (20, 0, 6), (0, 17, 3)]
    rows = [Row(head[:shared] + random.integers(3, VOCABULARY, own).tolist(), count) for shared, own, count in shapes]
    scores = {row: [] for row in rows}
    slots.prefill_tokens = 24
    batch = RunningBatch(slots, 3, 1024)
    for row in rows:
        row.choose = lambda logits, seen=scores[row]: seen.append(logits.copy()) or int(logits.argmax())
        batch.add(row)
    while len(batch):
        assert [made for made in batch.step().values() if isinstance(made, Exception)] == []
    assert not any(row.runs_alone for row in rows)
    for row in rows:
        ids, wanted = torch.tensor([row.prompt]), {"output_logits": True, "return_dict_in_generate": True}
        made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=row.count, **wanted)
        assert row.tokens.tolist() == made.sequences[0].tolist()
        np.testing.assert_allclose(scores[row], torch.cat(made.logits), atol=within)


def assert_eager_and_replayed(model):
    assert takes_slots(model)
    assert_as_generate(model, TorchSlots(model, tf32=False))
    if model.config.model_type not in MIXTURES:
        slots = TorchSlots(model, False, CapturedSteps(recorder := OperatorRecorder(), is_required=True))
        slots.steps_between_joins = 2
        assert_as_generate(model, slots)
        assert recorder.replays > 2 * recorder.recordings


@pytest.mark.parametrize(
    "kind", [kind if kind == "mistral" else pytest.param(kind, marks=pytest.mark.slow) for kind in ARCHITECTURES]
)
def test_each_architecture_on_torch(kind):
    assert_eager_and_replayed(tiny(kind, **SETTINGS.get(kind, {})))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", rope("linear")),
        ("llama", rope("yarn", original_max_position_embeddings=25)),
        ("llama", rope("llama3", original_max_position_embeddings=25, low_freq_factor=1.0, high_freq_factor=4.0)),
        ("qwen2", WINDOW | {"use_sliding_window": False}),
        ("gpt_bigcode", {"multi_query": False}),
    ],
)
def test_other_settings_on_torch(kind, settings):
    assert_eager_and_replayed(tiny(kind, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", rope("dynamic")),
        ("llama", WINDOW),
        ("llama", {"is_causal": False}),
        ("phi3", rope("longrope", **LONG_ROPE)),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma2", {}),
        ("falcon", {"alibi": True}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_torch_has_no_slots_where_they_would_give_other_text(kind, settings):
    assert not takes_slots(tiny(kind, **settings))


def test_a_models_own_code_gets_no_slots_whatever_its_type():
    class Own(transformers.LlamaForCausalLM):
        pass

    assert not takes_slots(Own(tiny("llama").config))


def genai_decoder(model, llama, folder):
    model.generation_config.eos_token_id = None
    model.config.eos_token_id = 2
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(folder)
    builder = GraphBuilder("onnxruntime_genai").use_cpu().with_config({"threads": 1, "parity": ANY_QUALITY})
    build = builder.build(read_model(folder))
    return closing(build.engine.open_decoder(build.model, build.target))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),
        pytest.param("gemma2", WINDOW | {"attn_logit_softcapping": None}, marks=pytest.mark.thorough),
        pytest.param("phi", {"hidden_size": 128, "head_dim": 32}, marks=pytest.mark.thorough),
    ],
)
def test_each_architecture_on_genai(kind, settings, llama, tmp_path):
    model = tiny(kind, **settings)
    with genai_decoder(model, llama, tmp_path / "model") as decoder:
        # The builder's graph of Phi is 2e-3 from transformers in GenAI's own generator too.
        assert_as_generate(model, decoder.slots(), 5e-3 if kind == "phi" else 2e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_genai_has_no_slots_for_longrope(llama, tmp_path):
    model = tiny("phi3", original_max_position_embeddings=90, **rope("longrope", type="longrope", **LONG_ROPE))
    with genai_decoder(model, llama, tmp_path / "model") as decoder:
        assert decoder.slots() is None


@pytest.mark.slow
def test_genai_gives_the_same_bits_wherever_a_prompt_is_cut(llama):
    """Rounding activations to int8 would make other last bits into other text."""
    settings = {"threads": 1, "precision": "int4", "parity": ANY_QUALITY}
    build = GraphBuilder("onnxruntime_genai").use_cpu().with_config(settings).build(read_model(llama))
    prompt, scores = list(range(260, 304)), []
    with closing(build.engine.open_decoder(build.model, build.target)) as decoder:
        for piece in (512, 7, 1):
            slots = decoder.slots()
            slots.prefill_tokens = piece
            batch = RunningBatch(slots, 1, 1024)
            batch.add(Row(prompt, 1, lambda logits: scores.append(logits.tolist()) or 0))
            while len(batch):
                batch.step()
    assert scores == [scores[0]] * 3
