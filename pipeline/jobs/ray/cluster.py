"""A Ray cluster: checking it, joining it, and fitting workers on it. Only `connected` imports Ray."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.devices.cpu import usable_cores
from pipeline.devices.device import DeviceType
from pipeline.errors import RequestError, RunError, UnavailableError, UnsupportedError, brief, require_package
from pipeline.process.variables import variables

CONNECT_WAIT_S = 5
# A part that has ended this many workers is taken for the cause.
TRIES_PER_PART = 4
#: The most cores that a GPU's worker takes. They prepare the next batches.
MOST_CORES_PER_GPU = 8

#: Each node's CPUs and GPUs, as Ray names them.
Nodes = Sequence[Mapping[str, float]]
# Otherwise Ray finds this machine's outward address, and listens there. It reads this when it is imported.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray's default is a third of the memory, and its reader runs ahead until half of that is full.
LOCAL_STORE_BYTES = 512 << 20


@dataclass(frozen=True)
class ClusterRequest:
    """The address, threads and streams that were asked for; None is `auto`.

    On a cluster a stream is a worker, and threads are counted over all of them.
    """

    address: str | None
    threads: int | None = None
    streams: int | None = None


@dataclass(frozen=True)
class Pool:
    workers: int
    cores_each: int
    gpus_each: int = 0


def check_cluster(address: str | None, key: str = "job.address") -> None:
    """Refuse an address where no cluster answers, which Ray would try for minutes."""
    require_package("ray", "ray", "Running on Ray")
    if address in (None, "auto", "local"):
        return
    host, _, port = str(address).rpartition(":")
    if "/" in host or not host or not port.isdigit():
        raise RequestError(
            f"{key} cannot be '{address}'. Run the command on one of the cluster's nodes, and give auto or the "
            "head's HOST:PORT, as `ray start` printed it."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_WAIT_S).close()
    except (OSError, OverflowError) as error:
        raise UnavailableError(f"No Ray cluster answers at {address}: {error}. Start it, or change {key}.") from error


def pool_for(request: ClusterRequest, nodes: Nodes, device: DeviceType, cores_per_stream: int) -> Pool:
    """The workers that fit the request and the nodes. `cores_per_stream` is what the local executor would give."""
    if device not in (DeviceType.CPU, DeviceType.CUDA):
        raise UnsupportedError(f"Ray workers run on cpu or cuda, not on {device}. Use one, or job.executor=local.")
    gpus = int(device is DeviceType.CUDA)
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    sizes = [(cores, cards) for cores, cards in sizes if cores and cards >= gpus]

    def room(each: int) -> int:
        return sum(min(cores // each, cards) if gpus else cores // each for cores, cards in sizes)

    if not sizes:
        raise UnavailableError(f"The Ray cluster offers no {'GPU' if gpus else 'CPU'}. Add a node, or change device.")
    if gpus:
        cores_per_stream = max(1, min(MOST_CORES_PER_GPU, *(cores // cards for cores, cards in sizes)))
    each = min(cores_per_stream, max(cores for cores, _ in sizes))
    if request.threads:
        most = max(1, min(request.threads // each, room(each)))
        workers = request.streams or next(count for count in range(most, 0, -1) if request.threads % count == 0)
        if request.threads % workers:
            raise RequestError(f"{request.threads} threads do not divide among {workers} workers. Set streams to fit.")
        each = request.threads // workers
    elif workers := request.streams or 0:
        widest = each if gpus else max(cores for cores, _ in sizes)
        each = next((size for size in range(widest, 0, -1) if room(size) >= workers), 1)
    else:
        workers = room(each)
    if workers > room(each):
        raise UnavailableError(
            f"The Ray cluster has room for {room(each)} workers of {each} threads{' and a GPU' * gpus}, not for "
            f"{workers}. Lower threads or streams, or add nodes."
        )
    return Pool(workers, each, gpus)


def gave_up(error: Exception) -> RunError:
    return RunError(
        f"Ray gave up: {brief(getattr(error, 'cause', None) or error)}. Finished rows are kept. Check that every node "
        "has this package and enough memory, and run the same command again."
    )


@contextmanager
def connected(address: str | None, key: str = "job.address", **options: Any) -> Iterator[list[dict[str, Any]]]:
    """Join or start a cluster, and yield its living nodes. A program that has joined one itself stays in it."""
    is_new = address in (None, "local")
    with ExitStack() as stack:
        stack.enter_context(variables({k: v for k, v in LOOPBACK_ONLY.items() if is_new and k not in os.environ}))
        import ray

        if not ray.is_initialized():
            own = {"num_cpus": usable_cores(), "include_dashboard": False, "object_store_memory": LOCAL_STORE_BYTES}
            settings = {"logging_level": logging.WARNING, **(own if is_new else {}), **options}
            try:
                ray.init(address or "local", **settings)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise UnavailableError(
                    f"Cannot {'start a Ray cluster' if is_new else f'join the Ray cluster at {address}'}: "
                    f"{brief(error)}. Check {key}, and that this machine is a node with the same Ray and Python."
                ) from error
            stack.callback(ray.shutdown)
        yield [node for node in ray.nodes() if node["Alive"]]
