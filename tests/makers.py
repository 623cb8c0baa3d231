"""Small real models, and ways to look at what a run left behind."""

import signal
import socket
import statistics
import string
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from pipeline import RunRecord
from pipeline.records.run import find_records, new_id, now

PLUGINS = Path(__file__).parent / "plugins"
STORED = Path(__file__).parent / "stored/format_1"
BRIEF = ["job.duration_s=0.02", "job.repeats=1", "job.warmup=1"]
WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) / 10


def save_onnx(path, text, weights=None, **options):
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in (weights or {}).items())
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, format="protobuf", **options)
    return path


def affine_onnx(path, batch="N", weight=WEIGHT, external=False):
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0} if external else {}
    return save_onnx(
        path, f"net (float[{batch},4] x) => (float[{batch},3] y) {{ y = MatMul(x, w) }}", {"w": weight}, **options
    )


def mlp(width=8, gain=1.0):
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Hardtanh(-gain, gain), torch.nn.Linear(width, 3))
    return module.eval()


def bert_folder(folder, head="BertModel", **settings):
    import torch
    import transformers

    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters), *".,:!"]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    defaults = {"vocab_size": len(words), "max_position_embeddings": 64, "initializer_range": 0.2}
    torch.manual_seed(0)
    getattr(transformers, head)(transformers.BertConfig(**{**sizes, **defaults, **settings})).save_pretrained(folder)
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=64)
    tokenizer.save_pretrained(folder)
    return folder


def predict(model, data, *overrides, output="out.parquet"):
    """The predict job, stage by stage, in this process. Returns the output's columns and the record."""
    import pyarrow.parquet

    from pipeline.config.check import checked
    from pipeline.config.targets import stage_order
    from pipeline.records.run import sections
    from pipeline.runs.launch import Launch
    from pipeline.runs.worker import run_stages

    source = [f"model={model}"] if isinstance(model, str) else ["model=files", f"model.path={model}"]
    given = [*source, "job=predict", f"data.path={data}", f"job.output={output}", "device=cpu", "tracking=none"]
    with Launch([*given, "job.overwrite=true", *overrides]) as launch:
        config = checked(launch.compose())
    record = RunRecord()

    with mock.patch("pipeline.jobs.predict.job.FreshCall", called_here):
        run_stages(sections(config), stage_order(config["stages"]), record)
    return pyarrow.parquet.read_table(output).to_pydict() if output.endswith(".parquet") else None, record


def called_here(function, plan, **_):
    return SimpleNamespace(until_it_asks=lambda: None, result=lambda: function(plan))


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def cosines(left, right):
    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
    return (left * right).sum(axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


def resnet_folder(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    labels = dict(enumerate(["cat, house cat", "dog", "crane", "crane"]))
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], id2label=labels)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)
    return folder


def photo(seed, size=(60, 40)):
    """Smooth, and unlike itself when turned."""
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)).resize(size)


def stored_run(folder, latencies_ms, *overrides, engine="onnxruntime", batch_size=1, cpu="Some CPU", **metrics):
    """A finished benchmark's folder with chosen timings, one for each process."""
    record = RunRecord.load(STORED / "run")
    record.id, record.started, record.folder, record.overrides = new_id(), now(), Path(folder), list(overrides)
    record.engine.update(name=engine, batch_size=batch_size)
    record.config.update(batch_size=batch_size, engine={"_target_": engine})
    record.environment["cpu_model"] = cpu
    figures = [{"latency_p50_ms": ms, "throughput_per_s": 1000 * batch_size / ms} for ms in latencies_ms]
    record.processes = figures
    record.metrics.update({key: statistics.median(each[key] for each in figures) for key in figures[0]}, **metrics)
    record.folder.mkdir(parents=True)
    record.save()
    return record


def records(root="outputs"):
    return [RunRecord.load(folder) for folder in find_records(Path(root))]


def mlflow_runs(uri=None):
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def start(*arguments):
    """The real command, left running."""
    return subprocess.Popen(
        [sys.executable, "-m", "pipeline", *map(str, arguments)],
        stderr=subprocess.DEVNULL,
        # A test run started in the background ignores Ctrl-C, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def processes_in(folder):
    """Live processes that work in `folder`, other than this one."""
    import psutil

    found = psutil.process_iter(["cwd", "status"])
    ours = (p for p in found if p.info["cwd"] == str(folder) and p.info["status"] != psutil.STATUS_ZOMBIE)
    return [process for process in ours if process.pid != psutil.Process().pid]
