"""A predict job on this machine: open the streams, and run the rows through them."""

import importlib
import itertools
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from pipeline.build.graph import Graph, total_compile_s
from pipeline.errors import RunError
from pipeline.jobs.meter import DeviceMeter
from pipeline.jobs.predict.attempt import attempting
from pipeline.jobs.predict.inference import Inference
from pipeline.jobs.predict.local import LocalExecutor, calling_threads
from pipeline.jobs.predict.output import refuse_to_replace
from pipeline.jobs.predict.plan import Predicted, PredictPlan
from pipeline.models.model import Arrays
from pipeline.runs.child import end_start_up
from pipeline.runs.messages import wait_for_quiet

__all__ = ["PredictPlan", "Predicted", "predict", "refuse_to_replace", "warm_up"]


def predict(plan: PredictPlan) -> Predicted:
    os.environ.setdefault("RAYON_NUM_THREADS", str(plan.build.target.threads))
    with ExitStack() as stack:
        meter = DeviceMeter(plan.build.target.device)
        start = time.perf_counter()
        graphs = [stack.enter_context(graph) for graph in plan.build.open_streams(plan.streams)]
        opening = {"open_ms": (time.perf_counter() - start) * 1000}
        warm_up(graphs, plan.warm_up)
        end_start_up()
        wait_for_quiet()
        with attempting(plan) as attempt, meter:
            watch, scored = attempt.watch, plan.data.label_column is not None
            inference = Inference(graphs, plan.task, plan.batching.fixed_rows, scored, watch)
            executor = LocalExecutor(
                plan.data,
                plan.task,
                inference,
                plan.batching,
                plan.journal,
                watch,
                plan.skip_errors,
                attempt.on_results,
            )
            executor.run(calling_threads(plan.build, plan.streams))
            predicted = attempt.finish(executor.largest_batch)
        threads = sum(graph.threads for graph in graphs)
        predicted.engine.update(streams=plan.streams, threads=threads, placement=graphs[0].placement)
        energy, rows = meter.energy_mj(), plan.data.rows - predicted.metrics["rows_resumed"]
        optional = {
            "compile_s": total_compile_s(graphs),
            "peak_device_mb": meter.peak_mb(graphs),
            "energy_per_row_mj": energy / rows if energy and rows else None,
        }
        predicted.metrics.update(opening | {name: value for name, value in optional.items() if value is not None})
        return predicted


def warm_up(graphs: Sequence[Graph], batches: Sequence[Arrays]) -> None:
    for graph, feeds in itertools.product(graphs, batches):
        with suppress(RunError):
            graph.run(feeds)
    for module in ("pyarrow.compute", "pyarrow.parquet"):
        importlib.import_module(module)
