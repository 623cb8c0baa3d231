"""The most rows a second that this host could feed an accelerator: a predict job whose model costs next to nothing.

    python benchmarks/host.py SENTENCES [--rows N] [--rounds N] [--against CHECKOUT]

SENTENCES is a CSV file with a column `text`. The job has MiniLM's tokenizer and width, and writes Parquet. Each round
also times the tokenizer alone, and the same job from another checkout if one is given.
"""

import argparse
import csv
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pipeline.sources.hub import HubSource

MINILM, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 384
#: Each row's vector is made of two of its tokens, so that it compresses as badly as a real one.
GRAPH = f"""<ir_version: 9, opset_import: ["": 18]>
net (int64[N,T] input_ids, int64[N,T] attention_mask, int64[N,T] token_type_ids)
    => (float[N,{WIDTH}] sentence_embedding) {{
    two = Gather<axis=1>(input_ids, places)
    rows = Mod(two, size)
    vectors = Gather(table, rows)
    sentence_embedding = ReduceSum<keepdims=0>(vectors, axis)
}}"""


def distinct_sentences(file, count, to):
    """The sentences over and over, numbered, since a job computes equal rows once."""
    with file.open(newline="", encoding="utf-8") as opened:
        texts = list(dict.fromkeys(row["text"] for row in csv.DictReader(opened)))
    numbered = (f"{text} {round_}" if round_ else text for round_ in itertools.count() for text in texts)
    rows = list(itertools.islice(numbered, count))
    with to.open("w", newline="", encoding="utf-8") as written:
        csv.writer(written).writerows([cell] for cell in ["text", *rows])
    return rows


def free_model(folder):
    import onnx

    table = np.random.default_rng(0).standard_normal((2048, WIDTH), np.float32)
    weights = {"table": table, "places": np.array([1, 2]), "size": np.array(len(table)), "axis": np.array([1])}
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    return Path(shutil.copy(HubSource(repo=MINILM).load().path / "tokenizer.json", folder))


def job_seconds(checkout, scratch):
    job = ["model=files", f"model.path={scratch}/model", "job=predict", f"data.path={scratch}/rows.csv", "device=cpu"]
    job += ["tracking=none", f"output_dir={scratch}/runs", f"job.output={scratch}/out.parquet", "job.overwrite=true"]
    subprocess.run([sys.executable, "-m", "pipeline", *job], cwd=checkout, check=True, capture_output=True)
    record = json.loads(max((scratch / "runs").glob("*/result.json"), key=lambda f: f.stat().st_mtime).read_text())
    assert record["metrics"]["rows_computed"] == record["metrics"]["rows"]
    return record["stages"]["execute"]["seconds"]


def tokenizer_seconds(file, texts):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_padding()
    start = time.perf_counter()
    for first in range(0, len(texts), 4096):
        _ = [each.ids for each in tokenizer.encode_batch_fast(texts[first : first + 4096])]
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", type=Path)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        texts = distinct_sentences(flags.sentences, flags.rows, scratch / "rows.csv")
        tokenizer = free_model(scratch / "model")
        ways = {"tokenizer alone": lambda: tokenizer_seconds(tokenizer, texts)}
        ways["this checkout"] = lambda: job_seconds(Path(__file__).parents[1], scratch)
        ways |= {str(flags.against): lambda: job_seconds(flags.against, scratch)} if flags.against else {}
        rounds = [{name: way() for name, way in ways.items()} for _ in range(flags.rounds)]
    for name in ways:
        shares = sorted(each["tokenizer alone"] / each[name] for each in rounds)
        rate, share = len(texts) / statistics.median(each[name] for each in rounds), statistics.median(shares)
        print(f"{name}: {rate:,.0f} rows/s, {share:.2f} of the tokenizer's ({shares[0]:.2f}-{shares[-1]:.2f})")


if __name__ == "__main__":
    main()
