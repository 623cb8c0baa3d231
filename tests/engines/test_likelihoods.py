"""Each engine's log-probabilities of candidate replies, against a plain forward pass of transformers."""

import numpy as np
import pytest

from pipeline.engines.decoder import Decoder, RewindingDecoder
from pipeline.engines.likelihood import Likelihoods
from pipeline.generation.options import Options
from tests.engines.test_decoders import every_engine, opened
from tests.labellers import log_probabilities
from tests.language import ANY_QUALITY, CONTEXT, WORDS, llama_folder


def cases():
    """Batches whose prompts share much, little or all, with replies that begin alike. 2 is the end and pad token."""
    random = np.random.default_rng(0)

    def ids(count):
        return random.integers(2, len(WORDS), count).tolist()

    shared, word = [1, *ids(20), 2, *ids(9)], ids(4)
    many = [word, word[:1], word[:2], [*word[:2], *ids(3)], ids(1), [*ids(2), 2], [2, *ids(2)]]
    few = [ids(1), ids(3), ids(1)]
    return [
        ([shared + ids(5)], [few]),
        ([shared + ids(count) for count in (9, 1, 4, 4, 0)], [few] * 5),
        ([shared + ids(3), shared[:12], [*shared, 2], [*shared, 2]], [many] * 4),
        ([[1], ids(7), shared + ids(CONTEXT - len(shared) - 5)], [many, few, many]),
        ([shared + ids(2)], [[ids(1), ids(1)]]),
    ]


def check(score, folder):
    for prompts, replies in cases():
        wholes = [[*prompt, *reply] for prompt, own in zip(prompts, replies, strict=True) for reply in [[], *own]]
        found = np.split(log_probabilities(folder, wholes), np.cumsum([len(own) + 1 for own in replies])[:-1])
        for ours, (prompt, *theirs) in zip(score(prompts, replies), found, strict=True):
            assert ours == pytest.approx(np.array(theirs) - prompt, abs=2e-3)


@every_engine
def test_scores_are_transformers_own_whatever_ran_before(engine, llama):
    with opened(engine, llama) as graph:

        def after_a_reply(prompts, replies):
            graph.complete([[1, 300], [1, 301]], Options(2), [0, 1])
            return graph.score(prompts, replies)

        check(graph.score, llama)
        check(after_a_reply, llama)


def test_the_default_needs_only_the_stream(llama):
    with opened("torch", llama) as graph:
        check(lambda *given: Decoder.score(graph._decoder, *given), llama)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "kind", "settings"),
    [
        ("torch", "mistral", {"sliding_window": 8}),
        ("torch", "lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mlx", "gemma3_text", {"head_dim": 32, "sliding_window": 8, "sliding_window_pattern": 2}),
        pytest.param("onnxruntime_genai", "qwen3", {"head_dim": 32}, marks=pytest.mark.thorough),
        pytest.param("onnxruntime_genai", "gemma2", {"head_dim": 32, "sliding_window": 8}, marks=pytest.mark.thorough),
        pytest.param("onnxruntime_genai", "qwen2", {}, marks=pytest.mark.thorough),
    ],
)
def test_windows_and_recurrent_layers_score_alike(engine, kind, settings, tmp_path):
    folder = llama_folder(tmp_path / kind, kind=kind, **settings)
    with opened(engine, folder) as graph:
        check(graph.score, folder)


@pytest.mark.slow
def test_genai_scores_alike_in_small_trees_and_by_its_own_generator(llama, monkeypatch):
    monkeypatch.setattr("pipeline.engines.genai.tree.TREE_TOKENS", 6)
    monkeypatch.setattr("pipeline.engines.genai.tree.PREFILL_TOKENS", 7)
    with opened("onnxruntime_genai", llama) as graph:
        assert graph._decoder._tree
        check(graph.score, llama)
        check(lambda *given: RewindingDecoder.score(graph._decoder, *given), llama)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnxruntime_genai", "ggml"])
def test_at_int8_a_row_scores_the_same_alone_and_after_others(engine, llama):
    """Rounding the activations would make much of any difference in the last bits."""
    random = np.random.default_rng(0)
    shared = random.integers(3, len(WORDS), 80).tolist()
    prompts = [[*shared, *random.integers(3, 6, count).tolist()] for count in (0, 0, 1, 2, 3, 9, 9, 20, 40)]
    for replies in ([[5], [6]], [[5, 9, 9], [6, 7], [3, 3]]):
        with opened(engine, llama, precision="int8", parity=ANY_QUALITY) as graph:
            together = graph.score(prompts, [replies] * len(prompts))
            for prompt, own in zip(prompts, together, strict=True):
                graph.score([[7]], [replies])
                assert graph.score([prompt], [replies])[0] == pytest.approx(own, abs=1e-5)


def test_a_shared_prefix_is_run_once(llama):
    shared, lengths = [1, *range(260, 310)], []
    with opened("torch", llama) as graph:
        embedding = graph._decoder._module.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, given: lengths.append(given[0].numel()))
        for first in (270, 280, 290):
            graph.score([[*shared, first + row, 300] for row in range(4)], [[[5], [6, 7], [8]]] * 4)
    # One token shows what cache the model has. Each row has two of its own, and one of a reply.
    assert sum(lengths) == 1 + len(shared) + 12 * 3


def test_replies_that_begin_alike_share_a_branch():
    table = Likelihoods([[9]], [[[1], [2, 3], [2, 4, 5], [2, 6, 7], [8]]])
    assert [(branch.tokens, branch.wanted) for branch in table.branches] == [((9, 2, 4), 3), ((9, 2, 6), 1)]
