"""Jobs that run side by side each take cores and a GPU of their own, and wait when too few are free."""

import itertools
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from filelock import FileLock, Timeout

from pipeline.cache.store import cache_folder, key_of
from pipeline.config.device_index import named_device_index
from pipeline.devices.cpu import core_of, usable_cores
from pipeline.devices.nvidia import cards
from pipeline.engines.xla.devices import has_tpu_runtime
from pipeline.process.variables import variables

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.2
CAN_PIN = hasattr(os, "sched_setaffinity")
VISIBLE = "CUDA_VISIBLE_DEVICES"


@contextmanager
def own_cores(count: int) -> Iterator[list[int]]:
    """Hold this process, and all that it starts, to `count` CPUs that no other job on the host has."""
    allowed = sorted(os.sched_getaffinity(0)) if CAN_PIN else list(range(os.cpu_count() or 1))
    with ExitStack() as stack:
        # Under a container's quota, more jobs at once would throttle each other on any cores.
        usable = allowed[: usable_cores()]
        cpus = _take(min(count, len(usable)), usable, stack)
        if CAN_PIN:
            os.sched_setaffinity(0, cpus)
            stack.callback(os.sched_setaffinity, 0, allowed)
        yield cpus


def _take(count: int, allowed: list[int], stack: ExitStack) -> list[int]:
    """Lock whole physical cores and return their CPUs, since a job on a sibling thread would slow this one."""
    cores = defaultdict(list)
    for cpu in allowed:
        cores[core_of(cpu)].append(cpu)
    folder, host = cache_folder("cores"), key_of(socket.gethostname())[:16]
    needed = min(count, len(cores))
    for _ in _attempts(f"{count} free cores"):
        # All or none, and one job at a time, so that two never hold half each.
        with FileLock(folder / f"{host}.lock"), ExitStack() as held:
            taken: list[list[int]] = []
            for name, cpus in cores.items():
                if len(taken) < needed:
                    with suppress(Timeout):
                        held.enter_context(FileLock(folder / f"{host}-{name}.lock").acquire(blocking=False))
                        taken.append(cpus)
            if len(taken) == needed:
                stack.enter_context(held.pop_all())
                spread = (cpu for rank in itertools.zip_longest(*taken) for cpu in rank if cpu is not None)
                return sorted(itertools.islice(spread, count))
    raise AssertionError


def _attempts(wanted: str) -> Iterator[None]:
    """Endless tries at taking locks, with a pause between them. It says once what it waits for."""
    yield
    log.info("  waiting for %s", wanted)
    while True:
        time.sleep(LOOK_EVERY_S)
        yield


@contextmanager
def own_gpu(config: Mapping[str, Any], overrides: Sequence[str]) -> Iterator[int]:
    """Reserve a GPU. The job sees it alone, as cuda:0; one that names an index sees all, and waits for that one.

    Yields how many jobs like it the host has cards for; 1 if it takes none.
    """
    is_xla = config["engine"].get("_target_", "").endswith(".XlaEngine")
    if config["device"]["type"] == "tpu" or (is_xla and has_tpu_runtime()):
        # One process holds all of a host's chips.
        with FileLock(cache_folder("gpus") / f"{key_of(socket.gethostname(), 'tpu')[:32]}.lock"):
            yield 1
        return
    visible, named = _visible(), named_device_index(config, overrides)
    wanted = visible if named is None else visible[named : named + 1]
    if config["device"]["type"] not in ("cuda", "gpu", "auto") or not wanted:
        yield 1
        return
    card, held = _first_free(wanted)
    with held, variables({VISIBLE: card} if named is None else {}):
        yield len(visible)


def _visible() -> list[str]:
    if VISIBLE not in os.environ:
        return [str(number) for number in range(len(cards()))]
    # CUDA stops at the first entry that is no card, which is how -1 hides them all.
    entries = (entry.strip() for entry in os.environ[VISIBLE].split(","))
    return list(itertools.takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries))


def _first_free(wanted: list[str]) -> tuple[str, AbstractContextManager[Any]]:
    # A scheduler may show each job another card under the same number.
    uuids = {str(number): card.uuid for number, card in enumerate(cards())}
    names = {card: key_of(socket.gethostname(), uuids.get(card) or card)[:32] for card in wanted}
    locks = {card: FileLock(cache_folder("gpus") / f"{name}.lock") for card, name in names.items()}
    for _ in _attempts("a free GPU"):
        for card, lock in locks.items():
            with suppress(Timeout):
                return card, lock.acquire(blocking=False)
    raise AssertionError
