"""The real command on a scripted server."""

import json
from pathlib import Path

import pytest

import pipeline
from pipeline import Predictor
from tests.endpoint.scripts import TEXTS, at, failing_every, lengths
from tests.makers import BRIEF, records, write
from tests.servers import Reply, Stream, chunks, scripted, vectors

pytestmark = pytest.mark.slow

KEY = "sk-0123456789abcdefghij"


def test_a_run_keeps_no_key_imports_no_torch_and_can_be_repeated(command, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", KEY)
    with scripted(lengths, lengths, Reply({"error": f"bad {KEY}"}, 503), lengths) as server:
        given = [*at(f"{server.url}/v1/embeddings"), "engine.options.key_env=SERVER_KEY", *BRIEF]
        done = command(*given, env={"PYTHONPROFILEIMPORTTIME": "1"})
        (run,) = records()
        assert "Outputs are identical" in command("reproduce", run.folder, "tracking=none").stdout
    assert {seen.headers["Authorization"] for seen in server.requests} == {f"Bearer {KEY}"}
    assert "The answers were not checked" in done.stdout
    assert "device=unknown precision=unknown" in done.stdout
    assert "peak MB" not in done.stdout
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert any(file.suffix == ".db" for file in files)
    assert not any(KEY.encode() in content for content in (done.stderr.encode(), *map(Path.read_bytes, files)))
    imported = {line.rpartition("|")[2].strip() for line in (run.folder / "run.log").read_text().splitlines()}
    assert "pipeline.tasks.endpoint" in imported
    assert not imported & {"torch", "transformers"}


def test_a_server_is_one_more_row_in_a_sweep(bert):
    model = ["model=files", f"model.path={bert}"]
    with Predictor.open([*model, "engine=torch"]) as local:

        def script(seen):
            return vectors(local.predict(seen.json["input"])["embedding"].to_pylist())

        with scripted(script) as server:
            given = [*model, "engine=torch,endpoint", f"engine.options.url={server.url}/v1", "tracking=none", *BRIEF]
            runs = pipeline.sweep(given)
            counted = local.task.encoder.whole_tokenizer.encode(server.requests[-1].json["input"][0])
    report = json.loads((runs[0].folder.parent / "report.json").read_text())
    assert sorted(run["settings"]["engine"] for run in report["runs"] if run["rank"]) == ["endpoint", "torch"]
    assert len({run["group"] for run in report["runs"]}) == 1
    assert (runs[1].build.answers_checked, len(counted)) == (True, runs[0].data.shapes.input_ids[1])


@pytest.mark.parametrize("scenario", ["server", "offline"])
def test_failures_make_a_load_test_invalid(scenario):
    load = ["job.target_qps=500", "job.latency_bound_ms=60000"] if scenario == "server" else ["job.min_calls=50"]
    with scripted(failing_every(10, lambda _: Stream(chunks(["a", "b"])))) as server:
        given = [*at(f"{server.url}/v1/chat/completions"), f"job.scenario={scenario}", "streams=4", "tracking=none"]
        run = pipeline.run([*given, *load, *BRIEF])
    metrics = run.metrics
    assert metrics.requests_failed + metrics.requests_failed_in_warm_up == len(server.requests) // 10
    assert (run.scenario.verdict, metrics.calls) == ("INVALID", metrics.requests - metrics.requests_failed)
    assert metrics.output_tokens_per_s == pytest.approx(2 * metrics.throughput_per_s)
    assert len({seen.port for seen in server.requests[2:]}) == 4


@pytest.mark.thorough
def test_compare_live_and_history(command):
    with scripted(lengths) as server:
        given = [*at(f"{server.url}/v1/embeddings"), f"data.path={write('rows.txt', TEXTS[0])}", "tracking=none"]
        base, new = (pipeline.run([*given, *BRIEF]) for _ in range(2))
        done = command("compare", base.folder, new.folder, "--live", "--budget=0", "--threshold=1000%", "tracking=none")
    assert "NEW takes" in done.stdout
    assert server.url in command("history", "tracking=none").stdout
