"""What comes back from a cluster's workers."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from pipeline.errors import PipelineError
from pipeline.jobs.ray.worker import PartResult
from pipeline.predictor.batches import Stopwatch

log = logging.getLogger(__name__)


class ResultCollector:
    """Keeps each part's results once, and counts who did them."""

    def __init__(self, save: Callable[[PartResult], None], watch: Stopwatch) -> None:
        self._save, self._watch, self._warned = save, watch, set[str]()
        self._workers: dict[tuple[str, int], dict[str, Any]] = {}
        self._began = time.perf_counter()
        self._first_result_s: float | None = None
        self.largest_batch = 0
        self.placement: dict[str, int] = {}

    def take(self, parts: Iterable[PartResult]) -> None:
        """Keep the results. After an error the parts before it are awaited, so that the first bad row is reported."""
        seen: set[int] = set()
        errors: dict[int, PipelineError] = {}
        for part in parts:
            if part.number not in seen:
                seen.add(part.number)
                self._keep(part)
                errors |= {part.number: part.error} if part.error else {}
            if errors and seen.issuperset(range(min(errors))):
                break
        if errors:
            raise errors[min(errors)]

    def workers(self) -> list[dict[str, Any]]:
        ordered = (worker for _, worker in sorted(self._workers.items()))
        return [worker | {"throughput_per_s": worker["rows"] / worker["seconds"]} for worker in ordered]

    def metrics(self) -> dict[str, float]:
        if not (workers := self.workers()) or self._first_result_s is None:
            return {}
        return {
            "nodes": len({worker["host"] for worker in workers}),
            "workers": len(workers),
            "first_result_s": self._first_result_s,
            "worker_min_per_s": min(worker["throughput_per_s"] for worker in workers),
            "worker_max_per_s": max(worker["throughput_per_s"] for worker in workers),
            "open_ms": max(worker["open_ms"] for worker in workers),
            "peak_rss_mb": max(worker["peak_rss_mb"] for worker in workers),
        }

    def _keep(self, part: PartResult) -> None:
        self._first_result_s = self._first_result_s or time.perf_counter() - self._began
        self._save(part)
        for warning in (warning for warning in part.warnings if warning not in self._warned):
            self._warned.add(warning)
            log.warning("%s", warning)
        self._watch.seconds.update(part.seconds)
        self.largest_batch = max(self.largest_batch, part.largest_batch)
        self.placement = part.placement or self.placement
        known = self._workers.setdefault((part.worker["host"], part.worker["pid"]), {"rows": 0})
        known["rows"] += part.rows
        if part.worker.get("seconds", 0) > known.get("seconds", 0):
            known.update(part.worker)
