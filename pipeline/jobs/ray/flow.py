"""The Ray Data pipeline: one reader on this node, and a pool of workers. Each block is one pickled message."""

import pickle
import warnings
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from pipeline.jobs.ray.cluster import TRIES_PER_PART, Pool, gave_up
from pipeline.jobs.ray.packing import PackedModel
from pipeline.jobs.ray.parts import Part, parts_of
from pipeline.jobs.ray.worker import PartResult, Worker


def finished_parts(reader: PackedModel, size: int, packed: PackedModel, pool: Pool) -> Generator[PartResult]:
    """Each part's result, in any order. `reader` holds the plan, and opens only on this node, which has the input."""
    settings, home = ray.data.DataContext.get_current(), ray.get_runtime_context().get_node_id()
    # Otherwise Ray holds small blocks back until they fill a large one.
    settings.target_max_block_size = settings.target_min_block_size = 1
    settings.enable_progress_bars = settings.print_on_execution_start = False
    # A node that is lost while its workers open the model takes all of them along.
    settings.max_consecutive_actor_init_deaths = pool.workers
    # `timeout_s` is the user's limit.
    settings.execution_no_progress_timeout_s = -1
    source = _PartSource(lambda: parts_of(reader.open(None), size))
    parts = ray.data.read_datasource(source, override_num_blocks=1, num_cpus=0, label_selector={"ray.io/node-id": home})
    # pyproject.toml holds Ray below the release that drops `max_task_retries`.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    results = parts.map_batches(
        WorkerActor,
        fn_constructor_args=(packed, home),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=pool.workers, max_tasks_in_flight_per_actor=2),
        num_cpus=pool.cores_each,
        num_gpus=pool.gpus_each,
        max_task_retries=TRIES_PER_PART - 1,
    )
    try:
        for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from _messages(block)
    except ray.exceptions.RayError as error:
        raise gave_up(error) from error


class WorkerActor:
    def __init__(self, packed: PackedModel, home: str) -> None:
        is_home = ray.get_runtime_context().get_node_id() == home
        self._worker = Worker(partial(packed.open, None if is_home else ray.get))

    def __call__(self, block: pa.Table) -> pa.Table:
        return _block([self._worker.run(part) for part in _messages(block)])


class _PartSource(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, parts: Callable[[], Iterator[Part]]) -> None:
        super().__init__()
        self._parts = parts

    def get_name(self) -> str:
        return "Parts"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[Any]:
        parts = self._parts
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(lambda: (_block([part]) for part in parts()), unknown)]


def _block(messages: list[Any]) -> pa.Table:
    return pa.table({"message": pa.array(map(pickle.dumps, messages), pa.large_binary())})


def _messages(block: pa.Table) -> list[Any]:
    return [pickle.loads(cell.as_buffer()) for cell in block["message"]]
