"""A predict job on Ray. This process writes an output that is one file, and for a folder only lists its parts."""

import importlib
import logging
import os
import time
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import Any

from pipeline.build.convert import FULL_PRECISIONS
from pipeline.devices.cpu import cpu_name, usable_cores
from pipeline.jobs.predict.attempt import Attempt, attempting
from pipeline.jobs.predict.parts.attempt import FolderPlan, attempting_parts
from pipeline.jobs.predict.plan import JobPlan, Predicted, PredictorPlan, PredictPlan
from pipeline.jobs.ray.cluster import ClusterRequest, Pool, connected, pool_for
from pipeline.jobs.ray.collector import ResultCollector
from pipeline.jobs.ray.packing import PackedModel, slimmed
from pipeline.jobs.ray.parts import PARTS_PER_WORKER, rows_per_part
from pipeline.jobs.ray.worker import PartResult, WorkerPlan
from pipeline.predictor.batches import Stopwatch
from pipeline.process.child import end_start_up, wait_for_quiet

log = logging.getLogger(__name__)


def predict_on_ray(plan: PredictPlan | FolderPlan, request: ClusterRequest) -> Predicted:
    start = time.perf_counter()
    # A local cluster would hand our own on, and without one Ray gives each worker its number of cores.
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.pop("OPENBLAS_NUM_THREADS", None)
    with connected(request.address) as nodes:
        import ray

        # Ray Data takes seconds to import, which are no part of the rows' time.
        importlib.import_module(f"pipeline.jobs.ray.{'actors' if isinstance(plan, FolderPlan) else 'flow'}")
        resources = [node["Resources"] for node in nodes]
        pool = pool_for(request, resources, plan.build.target.device.type, _cores_per_stream(plan))
        job = worker_plan_for(plan, pool)
        packed = PackedModel.of(job, job.build, ray.put if request.address else None)
        log.info("Ray: %d x %d threads; nodes in the cluster: %d", pool.workers, pool.cores_each, len(nodes))
        free = ray.available_resources()
        if free.get("CPU", 0) < pool.cores_each or free.get("GPU", 0) < pool.gpus_each:
            log.info("other jobs hold the whole cluster, so this one will wait; timeout_s sets a limit")
        start_s = time.perf_counter() - start
        end_start_up()
        wait_for_quiet(is_urgent=True)
        if isinstance(plan, FolderPlan):
            predicted, collector = _write_parts(plan, packed, pool)
        else:
            predicted, collector = _write_one_file(plan, job, packed, pool)
        living = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        if lost := [node["NodeManagerHostname"] for node in nodes if node["NodeID"] not in living]:
            log.warning("Nodes that were lost: %s. The others did their rows.", ", ".join(lost))
    workers = collector.workers()
    # A worker that replaces a lost one is listed too, and one that never got a part is not.
    used = min(pool.workers, len(workers)) or pool.workers
    predicted.engine.update(executor="ray", streams=used, threads=used * pool.cores_each, placement=collector.placement)
    predicted.metrics.update(collector.metrics(), cluster_start_s=start_s)
    _warn(plan, pool, workers)
    return replace(predicted, workers=workers)


def _write_one_file(
    plan: PredictPlan, job: WorkerPlan, packed: PackedModel, pool: Pool
) -> tuple[Predicted, ResultCollector]:
    from pipeline.jobs.ray.flow import finished_parts

    with attempting(plan) as attempt:
        collector = ResultCollector(partial(save_results, plan, attempt), attempt.watch)
        for rows_left in attempt.rounds():
            size = rows_per_part(plan, rows_left, pool.workers)
            reader = PackedModel.of(plan, job.build, None)
            with closing(finished_parts(reader, size, packed, pool)) as parts:
                collector.take(parts)
        return attempt.finish(collector.largest_batch), collector


def save_results(plan: PredictPlan, attempt: Attempt, part: PartResult) -> None:
    for table in part.results:
        attempt.on_results(table)
    if part.results:
        with attempt.watch("write"):
            plan.journal.commit(part.window, part.results)
        attempt.on_saved()


def _write_parts(plan: FolderPlan, packed: PackedModel, pool: Pool) -> tuple[Predicted, ResultCollector]:
    from pipeline.jobs.ray.actors import written_parts

    with attempting_parts(plan, Stopwatch()) as attempt:
        collector = ResultCollector(lambda part: attempt.keep(part.written) if part.written else None, attempt.watch)
        spans = attempt.spans(fewest=pool.workers * PARTS_PER_WORKER)
        with closing(written_parts(spans, attempt.orders, packed, pool)) as parts:
            collector.take(parts)
        return attempt.finish(collector.largest_batch), collector


def _cores_per_stream(plan: JobPlan) -> int:
    build = plan.build
    target = replace(build.target, threads=min(build.target.threads, usable_cores()))
    return target.threads // plan.task.kind.best_streams(build.engine, build.model, target)


def worker_plan_for(plan: JobPlan, pool: Pool) -> WorkerPlan:
    build = plan.build.as_one_model()
    # Ray shows a worker only the GPU that it reserved.
    target = replace(build.target, device=replace(build.target.device, index=0), threads=pool.cores_each)
    shared = {part.name: getattr(plan, part.name) for part in fields(PredictorPlan)}
    shared["build"] = replace(build, model=slimmed(build.model), target=target)
    return WorkerPlan(**shared, engine_version=build.engine.version(), data_path=str(plan.data.path))


def _warn(plan: JobPlan, pool: Pool, workers: list[dict[str, Any]]) -> None:
    if len(workers) > pool.workers:
        log.warning("Workers that were lost and replaced: %d. Their rows were run again.", len(workers) - pool.workers)
    others = {worker["cpu_model"] for worker in workers} - {cpu_name()}
    if others and (precision := plan.build.target.precision) not in FULL_PRECISIONS and not plan.build.is_accelerated:
        ran = f"The {precision} build passed the gate on this CPU, and also ran on {', '.join(sorted(others))}"
        log.warning("%s. Check it there with job.executor=local.", ran)
