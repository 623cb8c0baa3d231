"""What the tasks that hear or make speech share: their speed is seconds of audio a second."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from pipeline.build.build import Build
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.devices.device import Device, DeviceType
from pipeline.errors import RequestError
from pipeline.models.model import Model
from pipeline.tasks.base import AUDIO_S, RowError, RunFacts, Task, Total
from pipeline.tasks.speech_workload import SpeechWorkload
from pipeline.tasks.workload import TuningHints, Workload, WorkloadRequest

if TYPE_CHECKING:
    from pipeline.tasks.excerpts import Excerpt

#: A benchmark times this many rows, which share this many seconds of audio. A row takes up to seconds to run.
TIMED_ROWS, TIMED_S = 8, 240
#: `tune` learns the lengths from this many rows, and tells them apart up to this many seconds.
SURVEYED_ROWS, SURVEYED_S = 64, 31
FIRST_BATCH_SIZE, TRIAL_ROWS = 4, 16


class SpeechTask(Task):
    """Its `infer` and its columns give `AUDIO_S` for each row."""

    totals: ClassVar[Mapping[str, Total]] = {AUDIO_S: Total("audio_s", has_rate=True)}
    times_whole_rows = True

    def excerpt(self, row: Rows, longest_s: float) -> "Excerpt":
        """At most the first `longest_s` seconds of one row. Raises `RowError` if it cannot be read."""
        raise NotImplementedError

    def options_to_tune(self, model: Model, seconds: Sequence[float]) -> dict[str, list[Any]]:
        """`TuningHints.options`, for rows of these lengths."""
        return {}

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        if given := [key for key in ("sequence_length", "shapes", "dtypes") if run.config.data[key]]:
            raise RequestError(
                f"data.{given[0]} does not apply to the task {self.name}, which runs real rows. Remove it."
            )
        return super().for_run(model, run)

    def tuning_hints(self, model: Model, data: Dataset | None) -> TuningHints:
        surveyed = islice(self._excerpts(self._first_rows(data), SURVEYED_S), SURVEYED_ROWS)
        options = self.options_to_tune(model, [excerpt.seconds for _, excerpt in surveyed])
        batches = self.batching(model.weights, Device(DeviceType.CPU), None, None).max_rows != 1
        return TuningHints(options, "audio_s_per_s", FIRST_BATCH_SIZE, batches, TRIAL_ROWS)

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        """The same few rows for every engine and batch size. A batch that they do not fill repeats them."""
        rows, size = self._first_rows(request.data), 1 if request.under_load else request.batch_size
        longest_s = TIMED_S / min(TIMED_ROWS, max(len(rows), request.batch_size))
        chosen = dict(sorted(islice(self._excerpts(rows, longest_s), TIMED_ROWS), key=lambda pair: pair[0]))
        encoded = self.encode(Rows(pa.concat_tables([excerpt.table for excerpt in chosen.values()])))
        order = np.arange(math.ceil(len(chosen) / size) * size) % len(chosen)
        batches = [encoded.feeds(positions) for positions in order.reshape(-1, size)]
        facts: dict[str, Any] = {} if request.data else {"source": "built-in"}
        facts |= {"timed_rows": len(chosen), "timed_row_numbers": [position + 1 for position in chosen]}
        facts |= {"timed_rows_cut_to_s": longest_s} if any(excerpt.is_cut for excerpt in chosen.values()) else {}
        batch_s = size * sum(excerpt.seconds for excerpt in chosen.values()) / len(chosen)
        return SpeechWorkload(batches, size, facts, self, self.infer, batch_s)

    def _first_rows(self, data: Dataset | None) -> Rows:
        if (rows := next(data.windows()) if data else self.natural_rows()) is None:
            raise RequestError(f"The task {self.name} has no rows of its own for this model. Set data.path.")
        return rows

    def _excerpts(self, rows: Rows, longest_s: float) -> Iterator[tuple[int, "Excerpt"]]:
        """Of the rows that can be run, by position, in one fixed random order: files are often sorted by length."""
        problems = dict(rows.problems)
        for position in np.random.default_rng(0).permutation(len(rows)).tolist():
            if position not in problems:
                try:
                    excerpt = self.excerpt(replace(rows, table=rows.table.slice(position, 1), problems={}), longest_s)
                    self._require_runnable(Rows(excerpt.table))
                except RowError as problem:
                    problems[position] = str(problem)
                else:
                    yield position, excerpt
        if len(problems) == len(rows):
            raise RequestError(f"None of the first rows can be run. Row {rows.numbers[0] + 1}: {problems[0]}.")

    def _require_runnable(self, row: Rows) -> None:
        encoded = self.encode(row)
        if row.problems:
            raise RowError(row.problems[0])
        encoded.feeds(np.zeros(1, np.intp))
