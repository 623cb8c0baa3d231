"""One part, from the input to its file. It runs where the model does, and shares nothing but the folder."""

import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from pipeline.cache.digest import file_digest
from pipeline.data.ranges import RangeReader, Ranges, RowRange, out_of_sight
from pipeline.data.writers import Output, writer_for
from pipeline.errors import RequestError
from pipeline.jobs.predict.assembly import Assembly, SavedJob, sample_answers
from pipeline.jobs.predict.attempt import explaining_no_room, rated_totals
from pipeline.jobs.predict.checkpoints import CheckpointWriter
from pipeline.jobs.predict.delivery import output_tables
from pipeline.jobs.predict.follower import Follower
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.parts.earlier import EarlierParts, StoredPart
from pipeline.jobs.predict.parts.notes import JOB_NAME, PartNote
from pipeline.jobs.predict.parts.place import Place
from pipeline.jobs.predict.result_file import as_final, numbers_of
from pipeline.jobs.predict.reuse import Origin, keyed
from pipeline.jobs.predict.row_index import StoredResults, left_to_output
from pipeline.predictor.batches import output_names
from pipeline.predictor.predictor import Predictor
from pipeline.records.answers import Answers
from pipeline.records.parts import PartFile


@dataclass(frozen=True)
class PartOrders:
    """What every part of a job has in common."""

    ranges: Ranges
    waiting: Place
    #: The parts whose results may be kept: those of the output, and those of attempts that did not end.
    published: list[StoredPart]
    unfinished: list[StoredPart]
    #: One of the files that the rows name. A node that lacks them must not take them all for bad rows.
    named_file: Path | None


@dataclass(frozen=True)
class WrittenPart:
    note: PartNote
    #: How many rows had each `Origin`, and the totals of those that were computed.
    origins: Counter[Origin]
    totals: Counter[str]


class PartWriter:
    def __init__(self, orders: PartOrders, predictor: Predictor, scratch: Path) -> None:
        self._orders, self._predictor, self._scratch = orders, predictor, scratch
        self._reader = RangeReader(orders.ranges, scratch / "input")
        self._published = EarlierParts(orders.published, scratch / "published")
        self._unfinished = EarlierParts(orders.unfinished, scratch / "unfinished")

    def write(self, span: range, on_rows: Callable[[int], None] = lambda _: None) -> WrittenPart:
        """`on_rows` hears how many more rows have been computed."""
        task, watch, totals = self._predictor.task, self._predictor.watch, Counter[str]()
        self._require_the_folder()
        if (file := self._orders.named_file) and not file.is_file():
            raise out_of_sight(file)
        with watch("read"):
            data = self._reader.read(span)

        def on_results(table: pa.Table) -> None:
            totals.update(rated_totals(task, table))
            on_rows(table.num_rows)

        with tempfile.TemporaryDirectory(dir=self._scratch) as folder, explaining_no_room(home := Path(folder, "rows")):
            journal = Journal(home, "part")
            with journal.held(), keyed(task, data, journal) as reuse:
                with watch("match"):
                    keys = reuse.keys.read(0, data.rows)["key"]
                    reuse.take_from(self._published.with_any_of(keys), [self._unfinished.with_any_of(keys)])
                job = SavedJob(task, data, journal, reuse)
                with Follower(job, partial(self._deliver, data, home), watch) as follower:
                    writer = CheckpointWriter(journal, watch, on_results, follower.catch_up)
                    self._run(data, journal, writer)
                    with watch("match"):
                        reuse.copy_repeats()
                    self._run(data, journal, writer)
                    with watch("write"):
                        reuse.check_named_files()
                        _, note = follower.finish(partial(self._assembly, job))
                return WrittenPart(note, Counter({origin: reuse.count(origin) for origin in Origin}), totals)

    def _run(self, data: RowRange, journal: Journal, writer: CheckpointWriter) -> None:
        results = self._predictor.stream(data.in_place(), str(data.path), lambda at: journal.done(at - data.start))
        with closing(results):
            for window, table in results:
                writer.keep(window - data.start, table)
        writer.commit()

    def _assembly(self, job: SavedJob) -> Assembly:
        if (assembly := Assembly(job)).made:
            return assembly
        return Assembly(job, blank=self._predictor.no_results().schema)

    def _deliver(self, data: RowRange, home: Path, assembly: Assembly) -> PartNote:
        predictor, whole = self._predictor, self._orders.ranges.data
        names = output_names(data.schema.names, assembly.made, predictor.skip_errors)
        large = left_to_output(".parquet", assembly.schema, {name: names[name] for name in assembly.as_saved})
        index, part = StoredResults(home / "index.arrows", {}, large), home / "part.parquet"
        answers: Answers = {name: [] for name in assembly.made}
        columns: list[str] = []

        def tables() -> Iterator[pa.Table]:
            for stored, table in output_tables(assembly, names, index):
                sample_answers(answers, as_final(stored), int(numbers_of(stored)[0]), whole.rows)
                columns[:] = (f"{field.name}: {field.type}" for field in table.schema)
                yield table

        digest = writer_for(part)(part, Output(tables, data.rows, [], escape_formulas=False, timed=assembly.timed))
        file = PartFile(data.start, data.start + data.rows, part.stat().st_size, digest, file_digest(index.file), large)
        # The job may have ended meanwhile, on other workers.
        self._require_the_folder()
        with explaining_no_room(Path(str(self._orders.waiting))):
            (self._orders.waiting / file.name).put(part)
            (self._orders.waiting / file.index_name).put(index.file)
        return PartNote(
            file, columns, assembly.counts(), assembly.failures.listed, dict(assembly.labels.every), answers
        )

    def _require_the_folder(self) -> None:
        if not (self._orders.waiting / JOB_NAME).exists():
            raise RequestError(
                f"{socket.gethostname()} cannot see {self._orders.waiting}. A folder as job.output must be on a disk "
                "or in a store that all nodes share. Move it there, or name one file."
            )
