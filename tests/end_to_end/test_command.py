import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.cli.main import SUBCOMMANDS, main
from tests.makers import BRIEF, PLUGINS, mlflow_runs, records


@pytest.mark.slow
def test_a_sweep_prints_one_table_and_lands_in_mlflow(command):
    arguments = ["model=tiny", "engine=torch,onnxruntime", "device=cpu", "batch_size=3", "tracking.tags.team=[b]ml"]
    lines = command("-m", *arguments, *BRIEF, "job.repeats=2").stdout.splitlines()
    runs = {run.info.run_id: run for run in mlflow_runs()}
    assert [record.engine.name for record in records()] == ["torch", "onnxruntime"]
    for record in records():
        run, metrics = runs[record.run_id], record.metrics
        assert (record.status, run.info.status) == ("finished", "FINISHED")
        assert any(record.engine.name in line and f"{metrics.latency_p50_ms:#.3g}" in line for line in lines)
        assert metrics.items() <= run.data.metrics.items()
        assert run.data.metrics["build_seconds"] == record.stages.build.seconds
        assert (run.data.params["batch_size"], run.data.tags["device.resolved"]) == ("3", "cpu")
        assert (run.data.tags["id"], run.data.tags["team"]) == (record.id, "[b]ml")
        assert run.data.tags["environment.packages.torch"] == record.environment.packages.torch
        samples = json.loads(Path("outputs/mlartifacts", record.run_id, "artifacts/samples.json").read_text())
        first, second = (process["latencies_ns"] for process in samples["processes"])
        assert metrics.latency_p50_ms == pytest.approx(np.median(first + second) / 1e6)
        assert metrics.latency_p50_low_ms <= metrics.latency_p50_ms <= metrics.latency_p50_high_ms
        assert record.data.shapes.input_ids == [3, 128]
    on_torch, on_onnx = records()
    assert on_onnx.build.parity.max_error < 1e-5
    # The exporter's memory, torch's included, is not the model's.
    assert on_onnx.metrics.peak_rss_mb < on_torch.metrics.peak_rss_mb / 2


@pytest.mark.slow
def test_an_outside_engine_and_stage(quick):
    record = pipeline.run([*quick, "tracking=none", "experiment=counted"], config_dir=PLUGINS)
    assert (record.engine.name, record.metrics.inputs) == ("reference", 7)
    assert list(record.stages) == ["load", "build", "count", "execute"]
    assert pipeline.RunRecord.load(record.folder) == record
    assert not Path("outputs/mlflow.db").exists()


def test_a_warm_onnx_run_imports_no_torch():
    overrides = ["model=tiny", "tracking=none", "stages.execute._target_=outside.list_imports"]
    *_, warm = (pipeline.run(overrides, config_dir=PLUGINS) for _ in range(2))
    assert (warm.build.cache_hit, warm.data.imported) == (True, [])


@pytest.mark.slow
def test_odd_paths(command, net):
    folder = Path("my modèles (a=b) 100%?")
    folder.mkdir()
    shutil.move(net, folder / "模型.onnx")
    command("model=files", f"model.path={folder}/模型.onnx", f"output_dir={folder}/out", *BRIEF)
    assert records(folder / "out")[0].run_id
    assert (folder / "out/mlflow.db").is_file()
    assert list(Path().iterdir()) == [folder]


@pytest.mark.slow
def test_standard_input_serves_a_whole_sweep(command, net):
    command(
        "-m",
        "model=buffer",
        "device=cpu:0",
        "streams=1,2",
        "threads=2",
        "tracking=none",
        *BRIEF,
        stdin=net.read_bytes(),
    )
    found = [(r.status, r.model.source, r.engine.streams, r.engine.threads) for r in records()]
    assert found == [("finished", "buffer", 1, 2), ("finished", "buffer", 2, 2)]


@pytest.mark.slow
def test_the_cache_command(command, net, empty_cache):
    command("cache", "add", "net", net)
    net.unlink()
    assert "net " in command("cache", "list").stdout
    command("cache", "prune")
    assert pipeline.run(["model=cache", "model.name=net", "tracking=none", *BRIEF]).model.source == "cache"
    command("cache", "remove", "net")
    assert "no model named 'net'" in command("cache", "remove", "net", expect=2).stderr


@pytest.mark.slow
def test_devices_gives_a_reason_for_each_refusal(command):
    cells = json.loads(command("devices", "--json").stdout)
    assert {cell["device"].partition(":")[0] for cell in cells} == {"cpu", "cuda", "metal", "vulkan", "tpu"}
    assert all(cell["name"] if cell["available"] else cell["reason"] for cell in cells)
    assert {"torch", "onnxruntime"} <= {cell["engine"] for cell in cells if cell["available"]}


@pytest.mark.parametrize("argument", ["--help", "engine=torhc", "--cfg=job"])
def test_help_and_typos_import_nothing_heavy(argument):
    done = subprocess.run([sys.executable, "-Ximporttime", "-m", "pipeline", argument], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pipeline.cli.main" in imported
    assert not imported & {"torch", "mlflow", "onnxruntime", "transformers", "numpy"}
    assert argument != "--help" or len(done.stdout.splitlines()) <= 24


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_every_subcommand_has_help(name, capsys):
    with suppress(SystemExit):
        main([name, "--help"])
    assert f"pipeline {name}" in capsys.readouterr().out


def test_shell_completion(command):
    assert "engine=torch" in command("-sc", "query=bash", env={"COMP_LINE": "pipeline engine=to"}).stdout


def test_telemetry_is_off_unless_turned_on():
    script = "import pipeline, os; print(*(os.environ[k] for k in pipeline.telemetry.SWITCHES))"
    output = subprocess.check_output([sys.executable, "-c", script], env={"MLFLOW_DISABLE_TELEMETRY": "false"})
    assert output.split() == [b"0", b"1", b"false", b"1", b"1", b"0"]
