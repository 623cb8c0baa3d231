"""A predict job on this machine: open the streams, and run the rows through them."""

import os
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, cast

from pipeline.build.graph import total_compile_s
from pipeline.jobs.predict.attempt import attempting
from pipeline.jobs.predict.checkpoints import CheckpointWriter
from pipeline.jobs.predict.parts.attempt import FolderPlan, attempting_parts
from pipeline.jobs.predict.parts.writer import PartWriter
from pipeline.jobs.predict.plan import Predicted, PredictPlan
from pipeline.jobs.usage import DeviceMeter
from pipeline.predictor.predictor import Predictor
from pipeline.process.child import end_start_up, wait_for_quiet

if TYPE_CHECKING:
    from pipeline.build.endpoint import EndpointGraph


def predict(plan: PredictPlan | FolderPlan) -> Predicted:
    os.environ.setdefault("RAYON_NUM_THREADS", str(plan.build.target.threads))
    with ExitStack() as stack:
        meter, start = DeviceMeter(*plan.build.devices), time.perf_counter()
        graphs = [stack.enter_context(graph) for graph in plan.build.open_on_devices(plan.streams)]
        opening = {"open_ms": (time.perf_counter() - start) * 1000}
        predictor = plan.warm_predictor(graphs)
        end_start_up()
        wait_for_quiet(is_urgent=True)
        if isinstance(plan, FolderPlan):
            predicted = _write_parts(plan, predictor, meter)
        else:
            predicted = _write_one_file(plan, predictor, meter)
        threads = sum(graph.threads for graph in graphs)
        predicted.engine.update(streams=plan.streams, threads=threads, placement=graphs[0].placement)
        energy, rows = meter.energy_mj(), predicted.metrics["rows_computed"]
        optional = {
            "compile_s": total_compile_s(graphs),
            "peak_device_mb": meter.peak_mb(graphs),
            "energy_per_row_mj": energy / rows if energy and rows else None,
        }
        if plan.build.engine.is_remote:
            optional["requests_retried"] = sum(cast("EndpointGraph", graph).retried for graph in graphs)
        predicted.metrics.update(opening | {name: value for name, value in optional.items() if value is not None})
        return predicted


def _write_one_file(plan: PredictPlan, predictor: Predictor, meter: DeviceMeter) -> Predicted:
    with attempting(plan, predictor.watch) as attempt, meter:
        writer = CheckpointWriter(plan.journal, attempt.watch, attempt.on_results, attempt.on_saved)
        for _ in attempt.rounds():
            results = predictor.stream(plan.data.windows(), str(plan.data.path), plan.journal.done)
            try:
                with closing(results):
                    for window, table in results:
                        writer.keep(window, table)
            finally:
                writer.commit()
        return attempt.finish(predictor.largest_batch)


def _write_parts(plan: FolderPlan, predictor: Predictor, meter: DeviceMeter) -> Predicted:
    with attempting_parts(plan, predictor.watch) as attempt, meter:
        writer = PartWriter(attempt.orders, predictor, attempt.scratch)
        for span in attempt.spans(fewest=1):
            attempt.keep(writer.write(span, attempt.on_rows))
        return attempt.finish(predictor.largest_batch)
