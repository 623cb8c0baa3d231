"""Predict retries and resumes. A benchmark counts what fails."""

import json
from pathlib import Path

import pytest

from pipeline import RequestError, RunError
from pipeline.analysis.comparison import Case, Comparison
from pipeline.analysis.ranking import rank
from pipeline.errors import PipelineError
from pipeline.jobs.load.batcher import ServedCall
from pipeline.jobs.load.trial import LoadPlan, _answered
from pipeline.jobs.timing import TimingPlan
from pipeline.tasks.endpoint_generate import token_times
from tests.endpoint.scripts import DOWN, TEXTS, benchmark, failing_every, lengths, send, vector_of
from tests.makers import stored_run
from tests.servers import Reply, Stream, chunks, scripted, vectors

SLOW = pytest.mark.slow
ONCE = ["engine.options.retries=0", "batch_size=2"]


def test_predict_counts_its_retries(monkeypatch):
    monkeypatch.setattr("pipeline.engines.endpoint.client.FIRST_WAIT_S", 0.001)
    with scripted(lengths, DOWN, Reply({}, 429), lengths) as server:
        columns, record = send(f"{server.url}/v1/embeddings")
    assert (columns["embedding"], record.metrics.requests_retried) == (list(map(vector_of, TEXTS)), 2)


@pytest.mark.parametrize(
    ("status", "is_swapped"), [(500, False), pytest.param(503, False, marks=SLOW), pytest.param(400, True, marks=SLOW)]
)
def test_a_server_that_is_down_marks_no_row_and_the_job_resumes(status, is_swapped):
    def other_model(seen):
        return vectors([-value for value in vector_of(text)] for text in seen.json["input"])

    with scripted(lengths, lengths, lengths, Reply({}, status)) as server:
        with pytest.raises(PipelineError, match="run the same command again"):
            send(url := f"{server.url}/v1/embeddings", *ONCE, "job.on_error=skip")
        server.script = [other_model if is_swapped else lengths]
        columns, record = send(url, "batch_size=2", "job.on_error=skip")
    assert (record.metrics.rows_resumed, record.metrics.rows_failed) == (0 if is_swapped else 4, 0)
    assert [row[1] for row in columns["embedding"]] == [-1 if is_swapped else 1] * len(TEXTS)


@pytest.mark.parametrize("status", [500, pytest.param(400, marks=SLOW)])
def test_a_row_that_the_server_refuses_fails_alone(status):
    def script(seen):
        return Reply({"error": "too long"}, status) if TEXTS[5] in seen.json["input"] else lengths(seen)

    with scripted(script) as server:
        columns, _ = send(f"{server.url}/v1/embeddings", *ONCE, "job.on_error=skip")
    assert [row for row, error in enumerate(columns["error"]) if error] == [5]
    assert "too long" in columns["error"][5]


@pytest.mark.slow
def test_a_server_that_refuses_every_row_ends_the_job():
    with scripted(Reply({"error": "no such column"}, 400)) as server, pytest.raises(RequestError, match="no such col"):
        send(f"{server.url}/invocations", "job.on_error=skip")


@pytest.mark.parametrize(("revisions", "reused"), [(("null", "null"), 0), (("a", "b"), 0), (("a", "a"), len(TEXTS))])
@pytest.mark.slow
def test_an_update_reuses_only_what_the_user_vouches_for(revisions, reused):
    with scripted(lengths) as server:
        for revision, timeout_s in zip(revisions, (5, 6), strict=True):
            options = [f"engine.options.revision={revision}", f"engine.options.timeout_s={timeout_s}"]
            _, record = send(f"{server.url}/v1/embeddings", "job.overwrite=false", "job.update=true", *options)
    assert record.metrics.rows_reused == reused


def test_a_benchmark_counts_each_failure_and_sends_nothing_twice(caplog):
    with scripted(failing_every(3, lengths)) as server:
        metrics = benchmark(f"{server.url}/v1/embeddings", "job.min_calls=30", "job.max_calls=30").metrics
    # One request meets the server, one is the first call, and one warms up.
    assert len(server.requests) == 33
    assert (metrics.requests, metrics.requests_failed, metrics.requests_failed_in_warm_up) == (30, 10, 1)
    assert metrics.calls == metrics.rows == 20
    assert "Requests failed: 10 of the 30" in caplog.text


@pytest.mark.slow
def test_a_benchmark_with_no_answer_fails():
    with scripted(lengths, DOWN) as server, pytest.raises(RunError, match=r"timed requests failed.*loading"):
        benchmark(f"{server.url}/v1/embeddings")


def test_generation_is_timed_by_its_tokens_on_prompts_that_no_cache_holds(caplog):
    events = chunks(["a", "b", "c"], usage=(11, 3))
    with scripted(Stream([0.01, events[0], 0.002, *events[1:]])) as server:
        record = benchmark(f"{server.url}/v1/chat/completions", "job.min_calls=10", "job.max_calls=10")
    metrics, prompts = record.metrics, [seen.json["messages"][0]["content"] for seen in server.requests[-10:]]
    assert 10 <= metrics.ttft_ms < metrics.latency_p50_ms
    assert metrics.output_tokens_per_s == pytest.approx(3 * metrics.throughput_per_s)
    assert (record.data.prompt_tokens, len(set(prompts))) == (11, 10)
    assert "after 3.0 of 32 tokens" in caplog.text
    assert json.loads(Path("answers.json").read_text())["outputs"] == {"prediction": [["abc"]]}


def test_tokens_that_share_a_chunk_are_spread_out():
    assert token_times([1, 3], 3) == [1, 3]
    assert token_times([1, 3], 5) == [1, 1.5, 2, 2.5, 3]


@pytest.mark.parametrize(
    ("scenario", "latencies", "kept"),
    [("server", range(6), [0, 1, 2, 5]), ("multi_stream", range(3), [0]), ("offline", range(3), [1, 2])],
)
def test_under_load_a_failed_request_takes_its_queries_out(scenario, latencies, kept):
    calls = [
        ServedCall(range(3, 5), 0, 0, (), failed=True),
        *(ServedCall(r, 0, 0, ()) for r in (range(3), range(5, 6))),
    ]
    assert _answered(latencies, calls, LoadPlan(scenario, TimingPlan(0, 0, 0, 0), 2, 0, None)) == kept


def test_a_run_with_failures_wins_nothing():
    sound = stored_run("a", [10, 10.1, 9.9], engine="torch")
    lossy = stored_run("b", [1, 1.1, 0.9], engine="endpoint", requests=100, requests_failed=1)
    (group,) = rank([lossy, sound]).groups
    assert [(row.run.id, row.verdict, row.on_front) for row in group.rows] == [
        *((sound.id, "winner", True), (lossy.id, "failures", False))
    ]
    assert "1 of 100" in group.table()[1][1]
    comparison = Comparison([case := Case({}, [sound], [lossy])])
    assert (comparison.verdict(case), len(comparison.problems)) == ("inconclusive", 1)
