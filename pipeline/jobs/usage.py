"""What this process, and the others around it, take from the machine and its accelerator."""

import os
import re
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from pipeline.build.graph import Graph
from pipeline.devices.device import Device, DeviceType
from pipeline.devices.nvidia import Card, card_at

#: How the warning about other work begins.
BUSY = "The machine was busy"
# The kernel counts CPU time in ticks of 10 ms.
SHORTEST_CPU_WINDOW_S = 0.2
IDLE_CHECK_S = 0.01
LONGEST_SPIN_S = 0.5
# The card adds to its energy counter about ten times a second.
SHORTEST_ENERGY_WINDOW_S = 0.95


def peak_rss_mb() -> float:
    """This process's peak resident memory, in units of 2**20 bytes."""
    if sys.platform == "linux":
        # Linux carries ru_maxrss over from the process that started this one.
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if found:
            return int(found[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


def until_idle() -> None:
    """Wait until the runtime's threads stop spinning, since the next process is about to be timed on their cores."""
    deadline = time.monotonic() + LONGEST_SPIN_S
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(IDLE_CHECK_S)
        if time.process_time() - used < IDLE_CHECK_S / 5:
            return


class OtherWork:
    """Meters other processes' CPU time, by a reading at each end of a window, so nothing samples while a clock runs."""

    def __init__(self) -> None:
        self._seconds = self._others = 0.0

    def __enter__(self) -> None:
        self._start = self._read()

    def __exit__(self, *_: object) -> None:
        seconds, others = (now - then for now, then in zip(self._read(), self._start, strict=True))
        self._seconds, self._others = self._seconds + seconds, self._others + others

    def cores(self) -> float | None:
        return max(0.0, self._others / self._seconds) if self._seconds >= SHORTEST_CPU_WINDOW_S else None

    @staticmethod
    def _read() -> tuple[float, float]:
        times = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
        ours = [core for number, core in enumerate(times) if number in allowed]
        busy = sum(core.user + core.nice + core.system + getattr(core, "steal", 0) for core in ours)
        return time.perf_counter(), busy - time.process_time()


class DeviceMeter:
    """Meters devices over `with` blocks, and samples nothing inside one. Make it before the model is opened."""

    def __init__(self, *devices: Device) -> None:
        found = (card_at(device.index) for device in devices if device.type is DeviceType.CUDA)
        self._used_before = [(card, card.used_bytes()) for card in found if card]
        self._windows: list[int | None] = []

    def __enter__(self) -> None:
        self._start = self._read()

    def __exit__(self, *_: object) -> None:
        (then, before), (now, after) = self._start, self._read()
        is_readable = before is not None and after is not None and now - then >= SHORTEST_ENERGY_WINDOW_S
        self._windows.append((after or 0) - (before or 0) if is_readable else None)

    def energy_mj(self) -> float | None:
        """The energy of the whole cards, idle power included. None unless every window was long enough to read."""
        return None if None in self._windows else sum(filter(None, self._windows)) or None

    def peak_mb(self, graphs: Sequence[Graph]) -> float | None:
        """The fullest device's peak. A runtime keeps what it has once taken, so that is what it holds at the end."""
        by_driver = [_held_on(card, before) for card, before in self._used_before]
        held = max(filter(None, by_driver if any(by_driver) else (graph.device_bytes() for graph in graphs)), default=0)
        return held / 2**20 if held else None

    def _read(self) -> tuple[float, int | None]:
        each = [card.energy_mj() for card, _ in self._used_before]
        return time.perf_counter(), sum(filter(None, each)) if each and None not in each else None


def _held_on(card: Card, before: int | None) -> int | None:
    used = card.used_bytes()
    return card.own_bytes() or (None if used is None or before is None else max(0, used - before))
