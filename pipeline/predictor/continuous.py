"""Rows that join a language model's running batch, with each one's results handed back as it ends."""

import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from typing import TypeVar

import pyarrow as pa

from pipeline.build.decoder.in_flight import Entry
from pipeline.predictor.batches import ERROR, BatchRunner
from pipeline.predictor.work import Work

Window = TypeVar("Window")


def as_rows_end(
    runner: BatchRunner,
    work: Iterator[tuple[Window, Work | pa.Table]],
    ahead: int,
    stops_at_errors: bool,
    note_size: Callable[[int], None],
) -> Generator[tuple[Window, list[pa.Table]]]:
    """Keep `ahead` rows under way. A table in `work` lists rows that have failed already.

    A failure that stops the job comes last, after the rows that were begun before it, so that their work is kept.
    """
    pending: dict[Entry, tuple[Window, Work]] = {}
    failure: tuple[Window, list[pa.Table]] | None = None
    try:
        while True:
            while not failure and len(pending) < ahead and (following := next(work, None)):
                window, part = following
                if isinstance(part, Work):
                    entries = runner.entries(part.encoded, part.positions)
                    for at, entry in enumerate(entries):
                        pending[entry] = window, part._replace(positions=part.positions[at : at + 1])
                    runner.streams.start(entries)
                elif stops_at_errors:
                    failure = window, [part]
                else:
                    yield window, [part]
            if not pending:
                break
            start = time.perf_counter()
            wait([entry.future for entry in pending], return_when=FIRST_COMPLETED)
            for _ in runner.streams.graphs[: len(pending)]:
                runner.watch.add("infer", start)
            for entry in [entry for entry in pending if entry.future.done()]:
                order, (window, part) = list(pending), pending[entry]
                table = runner.results_of(entry, part.encoded, part.positions)
                del pending[entry]
                note_size(max(entry.batch_sizes, default=0))
                if stops_at_errors and ERROR in table.schema.names:
                    failure = window, [table]
                    for later in order[order.index(entry) + 1 :]:
                        later.future.cancel()
                        del pending[later]
                    break
                yield window, [table]
        if failure:
            yield failure
    finally:
        for entry in pending:
            entry.future.cancel()
