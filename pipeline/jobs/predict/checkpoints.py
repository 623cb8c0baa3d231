"""When the results that a model gives are saved to the journal."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import pyarrow as pa

from pipeline.jobs.predict.journal import Journal
from pipeline.predictor.batches import Stopwatch

# What a crash can cost, beyond the batches being run.
COMMIT_EVERY_S = 2.0
COMMIT_BYTES = 32 << 20


class CheckpointWriter:
    def __init__(
        self, journal: Journal, watch: Stopwatch, on_results: Callable[[pa.Table], None], on_saved: Callable[[], None]
    ) -> None:
        self._journal, self._watch, self._on_results, self._on_saved = journal, watch, on_results, on_saved
        self._unsaved: dict[int, list[pa.Table]] = defaultdict(list)
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    def keep(self, window: int, table: pa.Table) -> None:
        self._on_results(table)
        self._unsaved[window].append(table)
        self._unsaved_bytes += table.get_total_buffer_size()
        if time.monotonic() - self._saved_at >= COMMIT_EVERY_S or self._unsaved_bytes >= COMMIT_BYTES:
            self.commit()
        # Windows are saved as they end, so that the output can follow.
        elif earlier := [each for each in self._unsaved if each < window]:
            self._save(earlier)
        else:
            return
        self._on_saved()

    def commit(self) -> None:
        self._save(list(self._unsaved))
        self._saved_at = time.monotonic()

    def _save(self, windows: Iterable[int]) -> None:
        with self._watch("write"):
            for window in windows:
                self._journal.commit(window, self._unsaved.pop(window))
        held = (table for tables in self._unsaved.values() for table in tables)
        self._unsaved_bytes = sum(table.get_total_buffer_size() for table in held)
