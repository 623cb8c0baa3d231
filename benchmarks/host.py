"""How fast this host could feed an accelerator: predict jobs whose model costs next to nothing.

    python benchmarks/host.py DATA [--rounds N] [--against CHECKOUT]

DATA is as for gpu.py. Two jobs have MiniLM's tokenizer and width, and write Parquet and JSON Lines. The third has
ResNet-50's processor and classes. Each round also times the tokenizer alone, or Pillow alone in a process on every
core, and the same job from another checkout if one is given.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import distinct
import numpy as np
from gpu_peers import MINILM, RESNET, folder_of

from pipeline.devices.cpu import usable_cores

SENTENCES, IMAGES = 100_000, 1000
#: Each row's vector is made of two of its tokens, so that it compresses as badly as a real one.
EMBEDDER = """
net (int64[N,T] input_ids, int64[N,T] attention_mask, int64[N,T] token_type_ids) => (float[N,384] sentence_embedding) {
    two = Gather<axis=1>(input_ids, places)
    rows = Mod(two, size)
    vectors = Gather(table, rows)
    sentence_embedding = ReduceSum<keepdims=0>(vectors, axis)
}"""
CLASSIFIER = """
net (float[N,3,224,224] pixel_values) => (float[N,1000] logits) {
    means = GlobalAveragePool(pixel_values)
    colours = Flatten(means)
    logits = MatMul(colours, table)
}"""


def save_model(folder, graph, weights, repo, *side_files):
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    for name in side_files:
        shutil.copyfile(Path(folder_of(repo), name), folder / name)


def embedding(data, scratch):
    from tokenizers import Tokenizer

    table = np.random.default_rng(0).standard_normal((2048, 384), np.float32)
    weights = {"table": table, "places": np.array([1, 2]), "size": np.array(len(table)), "axis": np.array([1])}
    save_model(scratch / "model", EMBEDDER, weights, MINILM, "tokenizer.json")
    texts = distinct.column_of(rows := distinct.sentences(data, SENTENCES, scratch))
    (tokenizer := Tokenizer.from_file(str(scratch / "model/tokenizer.json"))).no_padding()

    def tokenise():
        for first in range(0, len(texts), 4096):
            _ = [each.ids for each in tokenizer.encode_batch_fast(texts[first : first + 4096])]

    return rows, "the tokenizer", tokenise


def decoded(path):
    from PIL import Image

    image = Image.open(path).convert("RGB")
    image.resize([256 * side // min(image.size) for side in image.size], Image.BICUBIC)


def classifying(data, scratch):
    weights = {"table": np.random.default_rng(0).standard_normal((3, 1000), np.float32)}
    save_model(scratch / "model", CLASSIFIER, weights, RESNET, "config.json", "preprocessor_config.json")
    files = distinct.column_of(rows := distinct.photos(data, IMAGES, scratch))

    def decode():
        with ProcessPoolExecutor(usable_cores()) as pool:
            list(pool.map(decoded, files, chunksize=32))

    return rows, "Pillow", decode


def job_seconds(checkout, rows, suffix):
    home = rows.parent
    job = ["model=files", f"model.path={home}/model", "job=predict", f"data.path={rows}", "device=cpu", "tracking=none"]
    job += [f"output_dir={home}/runs", f"job.output={home}/out{suffix}", "job.overwrite=true"]
    subprocess.run([sys.executable, "-m", "pipeline", *job], cwd=checkout, check=True, capture_output=True)
    record = json.loads(max(home.glob("runs/*/result.json"), key=lambda file: file.stat().st_mtime).read_text())
    assert record["metrics"]["rows_computed"] == record["metrics"]["rows"]
    return record["stages"]["execute"]["seconds"]


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", type=Path)
    flags = parser.parse_args()
    for work, suffix in ((embedding, ".parquet"), (embedding, ".jsonl"), (classifying, ".parquet")):
        with tempfile.TemporaryDirectory() as folder:
            rows, peer, alone = work(flags.data, Path(folder))
            job = partial(job_seconds, rows=rows, suffix=suffix)
            ways = {peer: partial(seconds_of, alone), "ours": partial(job, Path(__file__).parents[1])}
            ways |= {str(flags.against): partial(job, flags.against)} if flags.against else {}
            rounds = [{name: way() for name, way in ways.items()} for _ in range(flags.rounds)]
            count = len(distinct.column_of(rows))
        for name in ways:
            ratios = sorted(each[name] / each["ours"] for each in rounds)
            rate = count / statistics.median(each[name] for each in rounds)
            spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
            print(f"{work.__name__} to {suffix}, {name}: {rate:,.0f} rows/s; ours is {spread} times that", flush=True)


if __name__ == "__main__":
    main()
