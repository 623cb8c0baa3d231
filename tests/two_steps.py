"""The smallest chain, and records of chains with chosen figures."""

import json
from pathlib import Path

import numpy as np

from pipeline import RunRecord
from pipeline.records.run import Section, now, sections
from tests.makers import STORED, affine_onnx, save_onnx, write

PRIVATE = 987654.0


def second_model(gain=1.0):
    text = "net (float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }"
    return save_onnx("second.onnx", text, {"w": np.full((3, 2), gain, np.float32)})


def two_steps():
    """The overrides of a chain over ten rows, of which two are equal. Its second step takes five."""
    affine_onnx("first.onnx")
    second_model()
    rows = ({"x": [number, 1, 2, PRIVATE], "kind": "ab"[number % 2]} for number in [*range(9), 1])
    write("rows.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    first = ["steps.a.model.path=first.onnx", "steps.a.data.column=x"]
    second = ["steps.b.model.path=second.onnx", "steps.b.data.column=a_y", "steps.b.where.kind=a"]
    return ["job=predict", "device=cpu", "data.path=rows.jsonl", *first, *second]


def stored_job(folder, *overrides, update=False, rows=1000, reused=0, compute_s=10.0, **metrics):
    """A finished predict job that spent a second on all but computing."""
    base = RunRecord.load(STORED / "run")
    record = RunRecord(status="finished", ended=now(), overrides=list(overrides), folder=Path(folder))
    record.config, record.environment, record.device, record.model = (
        getattr(base, part) for part in ("config", "environment", "device", "model")
    )
    job = Section(_target_="pipeline.jobs.predict.job.Predict", update=update)
    record.config.update(job=job, objective="throughput_per_s")
    record.task.update(name="classify_text")
    record.engine.update(name="onnxruntime", precision="fp32")
    record.data.update(path="rows.csv", rows=rows, output="out.parquet")
    record.stages = sections({"load": {"seconds": 1}, "build": {"seconds": 2}, "execute": {"seconds": compute_s + 1}})
    record.metrics.update(rows=rows, rows_reused=reused, rows_computed=rows - reused, peak_rss_mb=100, **metrics)
    record.metrics.update(compute_s=compute_s, predict_s=compute_s + 1)
    record.metrics.update({"throughput_per_s": (rows - reused) / (compute_s + 1)} if rows > reused else {})
    record.folder.mkdir(parents=True)
    record.save()
    return record


def stored_chain(folder, steps, *overrides, update=False, compute_s=10.0):
    """`steps` has, by name, the options of `stored_job` and the step's `config`."""
    chain = stored_job(folder, *overrides, update=update, compute_s=compute_s)
    chain.engine, chain.device, chain.task, chain.config["steps"] = Section(), Section(), Section(name="steps"), {}
    for name, options in steps.items():
        step = stored_job(chain.folder / "steps" / name, **{k: v for k, v in options.items() if k != "config"})
        step.step = Section(name=name, chain_id=chain.id)
        step.engine.update(precision=options.get("config", {}).get("precision", "fp32"))
        step.save()
        parts = ("id", "status", "model", "task", "engine", "device", "stages", "metrics")
        chain.steps.append(Section(name=name, **{part: getattr(step, part) for part in parts}))
        chain.config.steps[name] = sections({"model": step.config.model, **options.get("config", {})})
    between = sum(stage.seconds for step in chain.steps for stage in step.stages.values()) + 1
    chain.stages = sections({"check": {"seconds": 2}, "steps": {"seconds": between}, "write": {"seconds": 1}})
    chain.save()
    return chain
