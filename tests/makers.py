"""Small real models, and ways to look at what a run left behind."""

import socket
import string
import time
from pathlib import Path

import numpy as np

from pipeline import RunRecord
from pipeline.runs.record import find_records

PLUGINS = Path(__file__).parent / "plugins"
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


def processes_in(folder):
    """Live processes that work in `folder`, other than this one."""
    import psutil

    found = psutil.process_iter(["cwd", "status"])
    ours = (p for p in found if p.info["cwd"] == str(folder) and p.info["status"] != psutil.STATUS_ZOMBIE)
    return [process for process in ours if process.pid != psutil.Process().pid]
