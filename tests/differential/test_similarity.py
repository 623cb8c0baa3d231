"""`embed` on two columns, against sentence-transformers, its evaluators and scipy."""

import json
from unittest import mock

import numpy as np
import pytest
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, modules

from pipeline import RequestError
from pipeline.build.processing.graph import ProcessedGraph
from pipeline.errors import UnsupportedError
from tests.differential.text_models import edit, opened
from tests.endpoint.scripts import benchmark, lengths, send, vector_of
from tests.makers import bert_folder, cosines, predict, write
from tests.servers import scripted

slow = pytest.mark.slow
TORCH = ("engine=torch", "stages.build.reference=false")
PAIR = "data.column=[a,b]"
WORDS = ["a cat", "the dog ran, far", "no", "hello there", "it rained " * 20, "x y", "the cat sat", "so long", "we go"]
FIRST, SECOND = [WORDS[n % 3] for n in range(18)], [WORDS[(n // 3 + n % 3 * 2) % 9] + " 1" for n in range(18)]
GRADES = [n * n % 7 // 2 for n in range(18)]


def embedder(include_prompt=True, **settings):
    base = bert_folder("base")
    layers = [modules.Transformer(base), modules.Pooling(32, "mean", include_prompt=include_prompt)]
    library = SentenceTransformer(modules=layers, device="cpu", **settings)
    library.save("model", create_model_card=False)
    return library


def saved(names=("a", "b"), labels=GRADES):
    rows = zip(FIRST, SECOND, labels, [n % 3 for n in range(18)], strict=True)
    lines = (json.dumps(dict(zip((*names, "score", "id"), row, strict=True))) for row in rows)
    return write("in.jsonl", "\n".join(lines))


def job(*overrides, **options):
    return predict(write("model/.keep", "").parent, saved(**options), *overrides)


@pytest.mark.parametrize(
    "measure", ["cosine", *(pytest.param(each, marks=slow) for each in ("dot", "euclidean", "manhattan"))]
)
def test_the_similarity_and_its_score_are_the_librarys(measure):
    library = embedder(similarity_fn_name=measure, prompts={"both": "q: "}, default_prompt_name="both")
    columns, record = job("engine=torch", PAIR, "data.label=score")
    expected = library.similarity_pairwise(library.encode(FIRST), library.encode(SECOND))
    assert list(columns) == ["a", "b", "score", "id", "similarity"]
    np.testing.assert_allclose(columns["similarity"], expected, rtol=1e-4, atol=1e-5)
    theirs = evaluation.EmbeddingSimilarityEvaluator(FIRST, SECOND, GRADES)(library)[f"spearman_{measure}"]
    assert record.metrics.spearman == pytest.approx(theirs)
    assert record.build.reference.checked
    assert record.metrics.rows_truncated == sum("rained" in text for text in SECOND)


@slow
@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
def test_a_search_takes_the_models_two_prompts_and_is_scored_as_a_rerankers(engine):
    from sklearn.metrics import ndcg_score

    library = embedder(include_prompt=False, prompts={"query": "ask: ", "document": "it says: "})
    columns, record = job(f"engine={engine}", "data.group=id", "data.label=score", names=("query", "passage"))
    expected = library.similarity_pairwise(library.encode_query(FIRST), library.encode_document(SECOND)).numpy()
    np.testing.assert_allclose(columns["similarity"], expected, atol=1e-5)
    by_query, grades = expected.reshape(6, 3).T, np.reshape(GRADES, (6, 3)).T
    assert np.reshape(columns["rank"], (6, 3)).T.tolist() == ((-by_query).argsort().argsort() + 1).tolist()
    assert record.metrics.ndcg_at_10 == pytest.approx(ndcg_score(grades, by_query))
    assert "spearman" not in record.metrics


def test_a_search_embeds_a_text_once_and_takes_the_users_prompts():
    library, embedded, run = embedder(prompts={"query": "no", "document": "nor"}), [], ProcessedGraph.answer
    expected = library.similarity_pairwise(library.encode(FIRST, prompt="q "), library.encode(SECOND, prompt="p "))

    def counted(graph, feeds):
        embedded.append(len(feeds["input_ids"]))
        return run(graph, feeds)

    options = (PAIR, "data.group=a", "task.prompt='q '", "task.passage_prompt='p '", "batch_size=4", TORCH[1])
    with opened("model", *options) as predictor, mock.patch.object(ProcessedGraph, "answer", counted):
        table = predictor.predict({"a": FIRST, "b": SECOND})
        assert sum(embedded) == len({*FIRST}) + len({*SECOND})
        # With room for one vector, the answers stay the same.
        with mock.patch("pipeline.tasks.embed_pairs.KEPT_BYTES", 1000):
            again = predictor.predict({"a": FIRST, "b": SECOND})
        assert predictor.predict({"a": [], "b": []}).column_names == ["a", "b", "similarity", "rank"]
    for each in (table, again):
        np.testing.assert_allclose(each["similarity"], expected, atol=1e-5)


@slow
def test_a_label_finds_the_usual_columns_and_int8_is_gated_on_the_vectors():
    library = embedder()
    expected = cosines(library.encode(FIRST), library.encode(SECOND))
    columns, record = job("engine=onnxruntime", "precision=int8", "data.label=score", names=("sentence1", "Sentence2"))
    np.testing.assert_allclose(columns["similarity"], expected, atol=0.03)
    assert 0.99 < record.build.parity.cosine < 1
    assert record.metrics.spearman == pytest.approx(spearmanr(columns["similarity"], GRADES).statistic)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.column=a", "data.label=score"], r"data.label is for the similarity.*data.column=\[A,B\]"),
        (["data.column=a", "data.group=id"], "data.group is for the similarity"),
        (["data.column=a", "task.passage_prompt=x"], "task.passage_prompt is for the similarity"),
        (["data.column=[a,b,id]"], "one column, or two"),
        (["data.column=[a,id]", "data.label=b"], "row 1.*not a number"),
    ],
)
def test_what_is_no_pair_is_refused(overrides, message):
    bert_folder("model")
    with pytest.raises(RequestError, match=message):
        job(*TORCH, *overrides)


def test_an_unknown_measure_is_refused():
    embedder()
    edit(write("model/.keep", "").with_name("config_sentence_transformers.json"), similarity_fn_name="maxsim")
    with pytest.raises(UnsupportedError, match="similarity_fn_name=maxsim"):
        job(*TORCH, PAIR)


def test_a_server_is_scored_too():
    with scripted(lengths) as server:
        url, asked = f"{server.url}/v1/embeddings", (PAIR, "data.label=score", "task.prompt='q: '")
        columns, record = send(url, *asked, data=saved())
        ranked, _ = send(url, PAIR, "data.group=id", "task.prompt='q: '", data=saved())
        timed = benchmark(url, *asked, "data.path=in.jsonl", "job.score=false")
    queries = np.array([vector_of(f"q: {text}") for text in FIRST])
    expected = cosines(queries, np.array([vector_of(f"q: {text}") for text in SECOND]))
    np.testing.assert_allclose(columns["similarity"], expected, atol=1e-6)
    assert record.metrics.spearman == pytest.approx(spearmanr(columns["similarity"], GRADES).statistic)
    np.testing.assert_allclose(ranked["similarity"], cosines(queries, np.array([*map(vector_of, SECOND)])), atol=1e-6)
    assert sorted(ranked["rank"][::3]) == [1, 2, 3, 4, 5, 6]
    assert timed.data.timed_rows == 18
