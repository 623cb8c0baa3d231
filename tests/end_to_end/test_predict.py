import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.makers import BRIEF, PLUGINS, cosines, mlflow_runs, predict, records, write

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
def test_a_job_is_tracked_with_its_data_and_quality(command, net):
    write("in.csv", "a,b,c,d,label\n1,1,1,1,2\n1,2,3,4,0\n")
    done = command("job=predict", "model=files", f"model.path={net}", "data.path=in.csv", "data.label=label")
    assert re.search("read .*preprocess .*infer .*write ", done.stdout)
    assert "2/2 rows" in done.stderr
    (record,), (run,) = records(), mlflow_runs()
    assert pq.read_table(record.folder / "predictions.parquet").column_names == [*"abcd", "label", "y"]
    assert (run.data.metrics["accuracy"], run.data.metrics["rows"]) == (0.5, 2)
    (used,) = run.inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.digest) == ("in.csv", record.data.sha256[:32])
    assert not list(Path("outputs/mlartifacts").rglob("*.parquet"))


def test_a_missing_column_is_refused_before_the_model_is_looked_for(command):
    write("in.csv", "id,body\n1,a\n")
    arguments = ["job=predict", "model=files", "model.path=none.onnx", "data.path=in.csv", "data.column=text"]
    assert "id, body" in command(*arguments, "tracking=none", expect=2).stderr


def test_a_terminal_gets_a_bar(net):
    np.save("in.npy", np.ones((3, 4)))
    ours, theirs = pty.openpty()
    arguments = ["job=predict", "model=files", f"model.path={net}", "data.path=in.npy", "tracking=none"]
    subprocess.run([sys.executable, "-m", "pipeline", *arguments], stderr=theirs, check=True)
    assert re.search(rb"\r.*\[#+\] 3/3 rows, .* rows/s, 0:00:00 left", os.read(ours, 4096))


def test_a_warm_job_imports_no_torch():
    write("in.txt", "one\ntwo\n")
    overrides = ["model=tiny", "job=predict", "data.path=in.txt", "tracking=none", "stages.last=outside.list_imports"]
    *_, warm = (pipeline.run(overrides, config_dir=PLUGINS) for _ in range(2))
    assert (warm.metrics.rows, warm.data.imported) == (2, [])


def test_an_outside_task(net):
    write("in.txt", "one\nthree\n")
    overrides = ["model=files", f"model.path={net}", "task=lengths", "job=predict", "data.path=in.txt", "tracking=none"]
    record = pipeline.run(overrides, config_dir=PLUGINS)
    assert pq.read_table(record.data.output)["first"].to_pylist() == pytest.approx([3 * 1.8, 5 * 1.8])


def test_a_benchmark_times_real_rows():
    write("in.txt", "".join(f"row {'x' * n}\n" for n in range(10)))
    record = pipeline.run(["model=tiny", "data.path=in.txt", "batch_size=4", "tracking=none", *BRIEF])
    assert (record.data.timed_rows, record.engine.batch_size, record.build.parity.samples) == (8, 4, "data")


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    [
        pytest.param(text, marks=[pytest.mark.thorough] * ("resnet50" in text or "hub" in text))
        for text in re.findall(r"```sh\n(pipeline .*?)```", (DOCS / "predict.md").read_text(), re.DOTALL)
    ],
)
def test_the_manuals_examples(example):
    shutil.copytree(DOCS / "examples", "docs/examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(example, shell=True, check=True, env={**os.environ, "PATH": path})
    assert len(records()) == len(re.findall("^pipeline ", example, re.MULTILINE))
    for record in records():
        assert (record.metrics.rows, record.metrics.rows_failed) == (record.data.rows, 0)
        assert record.metrics.get("accuracy", 1) == 1
        assert Path(record.data.output).stat().st_size > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "original", "engine"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", None, "onnxruntime"),
        ("Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2", "onnxruntime"),
        pytest.param("sentence-transformers/all-mpnet-base-v2", None, "torch", marks=pytest.mark.thorough),
        ("intfloat/e5-small-v2", None, "torch"),
    ],
)
def test_hub_embeddings_match_sentence_transformers(repo, original, engine):
    from sentence_transformers import SentenceTransformer

    texts = (Path(pipeline.__file__).parent / "tasks/sentences.txt").read_text().splitlines()
    texts = [" ".join(texts[:40]), "", "Ünïcödé 模型", *texts[:20]]
    columns, _ = predict("hub", write("in.txt", "\n".join(texts)), f"model.repo={repo}", f"engine={engine}")
    expected = SentenceTransformer(original or repo, device="cpu").encode(texts)
    assert cosines(columns["embedding"], expected).min() >= 0.9999
    np.testing.assert_allclose(columns["embedding"], expected, atol=1e-4)
