"""One attempt at a job that writes parts: which are left to do, the list of those that are done, and the marker."""

import copy
import logging
import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from pipeline.cache.store import cache_folder
from pipeline.data.ranges import RangeReader, Ranges
from pipeline.errors import RequestError, RunError
from pipeline.jobs.predict.assembly import LISTED_FAILURES
from pipeline.jobs.predict.attempt import REPORT_EVERY_S, explaining_no_room, work_done
from pipeline.jobs.predict.label_counts import LabelCounts
from pipeline.jobs.predict.parts.earlier import StoredPart
from pipeline.jobs.predict.parts.folder import OutputFolder, intact_parts
from pipeline.jobs.predict.parts.notes import PartNote, WaitingParts
from pipeline.jobs.predict.parts.writer import PartOrders, WrittenPart
from pipeline.jobs.predict.plan import JobPlan, Predicted
from pipeline.jobs.predict.progress_folder import holding
from pipeline.jobs.predict.result_file import as_final
from pipeline.jobs.predict.reuse import Origin
from pipeline.jobs.predict.settings import why_not_reusable
from pipeline.predictor.batches import Stopwatch
from pipeline.process.child import Progress, tell_parent
from pipeline.records.parts import PART_NAME, Marker
from pipeline.records.row_scores import RowScores
from pipeline.tasks.scoring import Scorer

log = logging.getLogger(__name__)

#: A part is what a crash costs, and is held in memory. Smaller ones would make a large output of countless files.
BATCHES_PER_PART, SLOW_BATCHES_PER_PART = 512, 8
MOST_ROWS, MOST_INPUT_BYTES = 1 << 16, 128 << 20


@dataclass(frozen=True)
class FolderPlan(JobPlan):
    output: OutputFolder
    #: Of the model, the input and the config.
    key: str
    settings: dict[str, str]
    int8: dict[str, Any] | None
    #: A folder on this machine, for the output's lock.
    home: Path


@contextmanager
def attempting_parts(plan: FolderPlan, watch: Stopwatch) -> Iterator["FolderAttempt"]:
    room = explaining_no_room(Path(plan.output.place, "part"))
    with room, holding(plan.home, lambda: False), tempfile.TemporaryDirectory(dir=plan.home) as scratch:
        yield FolderAttempt(plan, watch, Path(scratch))


class FolderAttempt:
    def __init__(self, plan: FolderPlan, watch: Stopwatch, scratch: Path) -> None:
        self._plan, self.watch, self.scratch, self._began = plan, watch, scratch, time.perf_counter()
        self._waiting = WaitingParts.of_job(plan.output.root, plan.key, plan.skip_errors)
        # A job that this one waited for may have written it.
        plan.output.refuse_to_replace(self._waiting.path)
        self._notes = self._waiting.notes()
        self._waiting.begin(plan.key, plan.settings, scratch)
        self._origins = Counter({Origin.RESUMED: sum(len(note.file.span) for note in self._notes)})
        self._totals, self._under_way = Counter[str](), 0
        if resumed := self._origins[Origin.RESUMED]:
            log.info("resuming: %s of %s rows are done", f"{resumed:,}", f"{plan.data.rows:,}")
        earlier = self._published(), list(self._unfinished())
        self.orders = PartOrders(Ranges(plan.data), self._waiting.place, *earlier, _a_named_file(plan))
        watch.add("match", self._began)
        self._matched = self._reported = time.perf_counter()

    def spans(self, fewest: int) -> list[range]:
        """The parts that are left to do, in order. There are at least `fewest`, if there are so many rows."""
        plan, done = self._plan, [note.file for note in self._notes]
        starts, stops = [0, *(file.stop for file in done)], [*(file.start for file in done), plan.data.rows]
        if not (gaps := list(filter(None, map(range, starts, stops)))):
            return []
        rows = next(plan.data.windows())
        enough = plan.rows_per_batch() * (SLOW_BATCHES_PER_PART if plan.batching.is_slow else BATCHES_PER_PART)
        fitting = MOST_INPUT_BYTES * len(rows) / max(1, rows.table.nbytes)
        size = math.ceil(min(enough, fitting, MOST_ROWS, sum(map(len, gaps)) / fewest))
        return [span for gap in gaps for span in _evenly(gap, math.ceil(len(gap) / size))]

    def on_rows(self, count: int) -> None:
        """Rows of the part under way have been computed."""
        self._under_way += count
        if time.perf_counter() - self._reported >= REPORT_EVERY_S:
            self._report()

    def keep(self, written: WrittenPart) -> None:
        note, data = written.note, self._plan.data
        # Results of changed rows must not be saved under the old content's key.
        data.check_unchanged(self.orders.ranges.files_of(note.file.span))
        if self._notes and note.columns != self._notes[0].columns:
            odd = "; ".join(sorted({*note.columns} ^ {*self._notes[0].columns}) or note.columns)
            raise RunError(f"The parts would differ in their columns ({odd}). Name one file in job.output.")
        with self.watch("write"):
            self._waiting.keep(note, self.scratch)
        self._notes.append(note)
        self._origins.update(written.origins)
        self._totals.update(written.totals)
        self._under_way = 0
        self.on_rows(0)

    def finish(self, largest_batch: int) -> Predicted:
        """Put the parts in their place, once every row is in one."""
        plan, notes = self._plan, sorted(self._notes, key=lambda note: note.file.start)
        compute_s = time.perf_counter() - self._matched if self._origins[Origin.COMPUTED] else 0.0
        assert [0, *(note.file.stop for note in notes)] == [*(note.file.start for note in notes), plan.data.rows]
        self._report()
        counts, labels = Counter[str](), LabelCounts(plan.task)
        for note in notes:
            counts.update(note.counts)
            labels.every.update(note.labels)
        failures = list(islice((failure for note in notes for failure in note.failures), LISTED_FAILURES))
        if counts["rows_failed"] == plan.data.rows:
            self._waiting.place.remove()
            raise RequestError(f"Every row of {plan.data.path} failed. Row 1: {failures[0]['error']}.")
        with self.watch("write"):
            scores, row_scores = self._scored(notes)
            plan.data.check_unchanged()
            marker = Marker([note.file for note in notes], plan.settings, plan.int8)
            plan.output.publish(marker, self._waiting.path, self.scratch)
        seconds = time.perf_counter() - self._began
        metrics = dict[str, float](counts) | scores | {"parts": len(notes)}
        metrics |= work_done(self.watch, self._origins, self._totals, seconds, compute_s)
        engine = {"batch_size": plan.batching.fixed_rows or largest_batch} if compute_s else {}
        answers = {name: [row for note in notes for row in note.answers[name]] for name in notes[0].answers}
        return Predicted(
            metrics, engine, failures, answers, marker.sha256, labels.counts(), scores=scores, row_scores=row_scores
        )

    def _unfinished(self) -> Iterator[StoredPart]:
        """The parts of this job under the other `on_error`, and for an update those of yesterday's input."""
        plan = self._plan
        for other in self._waiting.others():
            job = other.job()
            is_alike = plan.output.job.update and not why_not_reusable(job.get("settings", {}), plan.settings)
            if is_alike or job.get("key") == plan.key:
                yield from (StoredPart(note.file, other.root, other.place) for note in other.notes())

    def _published(self) -> list[StoredPart]:
        if not (output := self._plan.output).job.update:
            return []
        marker, sizes = output.marker(), output.root.sizes()
        whole = intact_parts(output.root, marker) if marker else []
        ours = {part.name for part in whole}
        if not marker:
            ours = {note.file.name for each in (self._waiting, *self._waiting.others()) for note in each.notes()}
        if edited := sorted(name for name in sizes if PART_NAME.fullmatch(name) and name not in ours):
            output.keep_copies(edited, self.scratch)
        if marker and (reason := why_not_reusable(marker.settings, self._plan.settings)):
            log.warning("Nothing is reused from %s: %s.", output.place, reason)
            return []
        return [StoredPart(part, output.root) for part in whole]

    def _scored(self, notes: list[PartNote]) -> tuple[dict[str, float], RowScores | None]:
        """A score is no sum over parts, so this machine reads the labels and the results."""
        plan, reader = self._plan, RangeReader(self.orders.ranges)
        if (scorer := copy.deepcopy(plan.scorer)) is None or (column := plan.data.label_column) is None:
            return {}, None
        for file in (note.file for note in notes):
            labels = (label for rows in reader.read(file.span).windows() for label in rows.values(column))
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                if not (results := StoredPart(file, plan.output.root, self._waiting.place).results(Path(folder))):
                    raise RunError(f"{file.name} was changed. Delete {self._waiting.place}, and run the job again.")
                for table in results.tables():
                    scorer.add(list(islice(labels, len(table))), as_final(table))
        # A user's scorer need not derive from `Scorer`.
        return scorer.metrics(), scorer.row_scores() if isinstance(scorer, Scorer) else None

    def _report(self) -> None:
        self._reported, computed = time.perf_counter(), self._origins[Origin.COMPUTED] + self._under_way
        done = self._origins.total() + self._under_way
        tell_parent(Progress(done, self._plan.data.rows, computed / (self._reported - self._matched)))


def _a_named_file(plan: FolderPlan) -> Path | None:
    """Not the copy of an object, which each node fetches for itself."""
    files, copies = plan.task.files_of(next(plan.data.windows())), cache_folder() / "downloads"
    return next((file for file in files if not file.is_relative_to(copies) and os.path.isfile(file)), None)  # noqa: PTH113 - never raises


def _evenly(rows: range, count: int) -> Iterator[range]:
    cuts = (rows.start + len(rows) * number // count for number in range(count + 1))
    return (range(*pair) for pair in pairwise(cuts))
