"""A pool of actors that read and write for themselves. Only ranges and notes pass, so Ray Data would add only cost."""

from collections import Counter, deque
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import ray

from pipeline.jobs.predict.parts.writer import PartOrders
from pipeline.jobs.ray.cluster import TRIES_PER_PART, Pool, gave_up
from pipeline.jobs.ray.packing import PackedModel
from pipeline.jobs.ray.worker import PartResult, WritingWorker


class WritingActor:
    def __init__(self, packed: PackedModel, home: str, orders: PartOrders) -> None:
        is_home = ray.get_runtime_context().get_node_id() == home
        self._worker = WritingWorker(partial(packed.open, None if is_home else ray.get), orders)

    def ready(self) -> None:
        """Returns once the actor has a node, and has opened the model."""

    def write(self, number: int, span: range) -> PartResult:
        return self._worker.write(number, span)

    def close(self) -> None:
        self._worker.close()


def written_parts(spans: Sequence[range], orders: PartOrders, packed: PackedModel, pool: Pool) -> Generator[PartResult]:
    """Each part's result, in any order. A worker that is lost is replaced, and its part goes to the next free one."""
    actor_class: Any = ray.remote(num_cpus=pool.cores_each, num_gpus=pool.gpus_each)(WritingActor)
    arguments = ray.put(packed), ray.get_runtime_context().get_node_id(), ray.put(orders)
    left, idle, losses = deque(range(len(spans))), list[Any](), Counter[int | None]()
    #: Each call's actor, and its part; None while the actor starts.
    calls: dict[Any, tuple[Any, int | None]] = {}

    def start() -> None:
        actor = actor_class.remote(*arguments)
        calls[actor.ready.remote()] = actor, None

    try:
        for _ in range(min(pool.workers, len(spans))):
            start()
        while left or any(number is not None for _, number in calls.values()):
            (call,), _ = ray.wait(list(calls))
            (actor, number), result = calls.pop(call), None
            try:
                result = ray.get(call)
                idle.append(actor)
            except ray.exceptions.RayError as error:
                losses[number] += 1
                if losses[number] >= TRIES_PER_PART * (pool.workers if number is None else 1):
                    raise gave_up(error) from error
                left.extendleft([] if number is None else [number])
                ray.kill(actor)
                start()
            while left and idle:
                actor, number = idle.pop(), left.popleft()
                calls[actor.write.remote(number, spans[number])] = actor, number
            if result:
                yield result
    finally:
        if closed := [actor.close.remote() for actor in idle]:
            ray.wait(closed, num_returns=len(closed), timeout=5)
        for actor in (*idle, *(actor for actor, _ in calls.values())):
            ray.kill(actor)
