"""Records of a job that runs every night, made from one that the release wrote."""

import copy
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pipeline.records.run import new_id

FIXTURES = Path(__file__).parent / "released" / "fixtures"
PREDICT, BENCHMARK = (
    json.loads((FIXTURES / name / "result.json").read_text()) for name in ("classified", "sweep/000_e0473c6ae562")
)
FIRST_NIGHT = datetime(2024, 3, 1, 2, tzinfo=UTC)


def night(day, changes=None, base=PREDICT, root="outputs"):
    """Save the record with `changes`, whose keys are dotted paths, and return it."""
    record, started = copy.deepcopy(base), FIRST_NIGHT + timedelta(days=day)
    record.update(id=(our_id := new_id()), sweep_id=None, started=started.isoformat())
    record.update(ended=(started + timedelta(seconds=30)).isoformat())
    for path, value in (changes or {}).items():
        *parents, key = path.split(".")
        part = record
        for parent in parents:
            part = part[parent]
        part[key] = value
    sweep = f"sweep_{record['sweep_id']}" if record["sweep_id"] else ""
    (folder := Path(root, sweep, f"{started:%Y-%m-%d_%H-%M-%S}_{our_id}")).mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(record, indent=2))
    return record | {"folder": folder}


def worked(rate, computed=10_000, reused=0, overhead_s=0.0):
    """The metrics of a predict job that computed rows at this rate."""
    seconds = computed / rate + overhead_s
    rows = {"rows": computed + reused, "rows_computed": computed, "rows_reused": reused, "rows_failed": 0}
    return rows | {
        "compute_s": computed / rate,
        "predict_s": seconds,
        "throughput_per_s": computed / seconds,
        "peak_rss_mb": 450,
    }


def failure(status="failed"):
    """The changes that make a run which ended before its model had loaded."""
    unknown = {part: {} for part in ("model", "task", "engine", "device", "data", "metrics")}
    return unknown | {"status": status, "error": {"stage": "load", "message": "There is no texts.csv."}}


def chain(**steps):
    """The changes that make a chain. Each step is given as its metrics and its label counts."""
    same = {part: PREDICT[part] for part in ("task", "engine", "device")}
    records = [
        {
            "name": name,
            "id": new_id(),
            "status": "finished",
            "model": PREDICT["model"] | {"name": f"{name}-net"},
            **same,
        }
        | {"stages": {}, "metrics": metrics, "label_counts": counts}
        for name, (metrics, counts) in steps.items()
    ]
    config = PREDICT["config"]
    every = [step["metrics"] for step in records]
    rows, seconds = every[0]["rows"], sum(metrics["predict_s"] for metrics in every)
    whole = {"rows": rows, "rows_failed": 0, "rows_reused": min(metrics["rows_reused"] for metrics in every)}
    return {
        "steps": records,
        "config.steps": {
            name: {"model": config["model"] | {"path": f"{name}-net"}, "task": config["task"]} for name in steps
        },
        "model": {"name": " > ".join(f"{name}-net" for name in steps), "sha256": "ab" * 32},
        "task": {"name": "steps"},
        "engine": {},
        "device": {},
        "metrics": whole | {"predict_s": seconds, "throughput_per_s": rows / seconds, "peak_rss_mb": 500},
    }
