"""The one way from rows to answers. Jobs, Ray's workers, load tests, the gate and a user's program all take it."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pipeline.build.graph import Graph
from pipeline.data.ahead import map_on_threads
from pipeline.data.arrays import to_arrow
from pipeline.data.memory import windows_of
from pipeline.data.rows import Rows
from pipeline.devices.device import Device, DeviceType
from pipeline.errors import RequestError, RunError
from pipeline.models.model import Arrays
from pipeline.models.reader import PathLike
from pipeline.predictor.batches import ERROR, ROW, BatchRunner, Stopwatch, as_arrow, failures, output_names, shown
from pipeline.predictor.continuous import as_rows_end
from pipeline.predictor.merging import Batch, Merger, Origin, check_choice
from pipeline.predictor.streams import CLOSED, Streams
from pipeline.predictor.tables import TableReader
from pipeline.predictor.work import Done, Picked, Work, work_in
from pipeline.tasks.base import RowError, Task
from pipeline.tasks.batches import Batching
from pipeline.tasks.scoring import Scorer

log = logging.getLogger(__name__)

# Enough to keep the streams busy while the next window is tokenised.
QUEUED_PER_THREAD = 16
# Full batches of a language model's rows that are under way, so that a free slot never waits for the next row.
BATCHES_AHEAD = 2
FIRST_ROW = np.zeros(1, np.intp)
Calls = Iterator[tuple[Picked, Callable[[], list[pa.Table]]]]
Finished = Generator[tuple[Picked, list[pa.Table]]]
Results = Generator[tuple[int, pa.Table]]


@dataclass(eq=False)
class Predictor:
    """A task and its open graphs, one for each stream. Any thread may call it, and calls that wait run together."""

    task: Task
    graphs: Sequence[Graph]
    batching: Batching = Batching(1)  # noqa: RUF009 - frozen
    skip_errors: bool = False
    scorer: Scorer | None = None
    tables: TableReader | None = None

    def __post_init__(self) -> None:
        self.watch = Stopwatch()
        self._merger = Merger(self.graphs[0], self.batching, self.watch.add)
        self._streams = Streams(self.graphs, self._merger, self.batching)
        self._runner = BatchRunner(self.task, self._streams, self.batching.fixed_rows, self.scorer, self.watch)

    @classmethod
    def open(
        cls,
        overrides: Sequence[str] | Mapping[str, Any] = (),
        config_dir: PathLike | None = None,
        config_name: str = "config",
        merge_calls: bool | None = None,
    ) -> Self:
        """Load, build and gate as `pipeline OVERRIDES` would, in this process, with no run folder and no MLflow."""
        from pipeline.predictor.opening import built_context

        check_choice(merge_calls)
        context = built_context(overrides, config_dir, config_name)
        tables = TableReader(context.task, context.model, context.data_config)
        graphs = context.build.open_on_devices(context.number("streams") or 1)
        made = cls(context.task, graphs, context.batching, context.config.job.get("on_error") == "skip", None, tables)
        made.merge_calls = merge_calls
        return made

    @property
    def merge_calls(self) -> bool | None:
        """Whether concurrent calls share batches. With None they do, unless that would change their answers."""
        return self._merger.choice

    @merge_calls.setter
    def merge_calls(self, choice: bool | None) -> None:
        self._merger.choice = check_choice(choice)

    @property
    def largest_batch(self) -> int:
        return self._runner.room.most_rows

    def predict(self, rows: Any) -> pa.Table:
        """The rows' columns and then the task's, as `job=predict` writes them.

        `rows` is a list, a dict of columns, a pandas frame or an Arrow table.
        """
        if self._streams.is_closed or self.tables is None:
            raise RequestError(CLOSED)
        table, task = self.tables.read(rows)
        if (runner := self._runner).task is not task:
            runner = self._runner = replace(runner, task=task)
        is_lone = len(table) == 1 and not self._is_continuous(runner)
        results = (is_lone and self._one_row(runner, table)) or self._all_rows(runner, table)
        results |= task.final_columns(_whole(table, results))
        for column, total in task.totals.items():
            if (
                total.warning
                and column in results
                and (count := sum(filter(None, as_arrow(results[column]).to_pylist())))
            ):
                log.warning(total.warning, count)
        names = output_names(table.schema.names, list(results), self.skip_errors)
        for name, free in names.items():
            table = table.append_column(free, as_arrow(results[name]))
        return table

    def stream(self, windows: Iterable[Rows], name: str, done: Done) -> Results:
        """Results as they come, with the first row of its window. This thread reads and encodes meanwhile.

        `done` gives the positions in a window that need no result. `name` is the input's, for messages.
        """
        return self._results(self._finished(self._runner, iter(windows), done, self._calling_threads()), name)

    def answer(self, feeds: Arrays) -> Arrays:
        """The task's answers to one batch that is already encoded."""
        return self._runner.answer(feeds)

    def no_results(self) -> pa.Table:
        """The columns of the results, with no row."""
        return self._runner.no_results()

    def close(self) -> None:
        """Wait for the batches that are running or queued, and free the model."""
        self._streams.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_continuous(self, runner: BatchRunner) -> bool:
        return self.merge_calls is not False and runner.task.batches_continuously(self.graphs[0])

    def _finished(
        self, runner: BatchRunner, windows: Iterator[Rows], done: Done, threads: int, may_merge: bool = False
    ) -> Finished:
        """With no `threads`, the batches run on the caller's."""
        work = work_in(windows, done, runner, self.batching, reads_ahead=bool(threads) and self._has_idle_cores)
        if self._is_continuous(runner):
            ahead = BATCHES_AHEAD * (self.batching.max_rows or 1) * len(self.graphs)
            return as_rows_end(runner, work, ahead, not self.skip_errors, runner.room.note_tried)
        calls = self._calls(runner, work, may_merge)
        if not threads:
            return (_called(call) for call in calls)
        # In the order of the calls, so that the work before a bad row is kept.
        return map_on_threads(_called, calls, threads, threads * QUEUED_PER_THREAD)

    @property
    def _has_idle_cores(self) -> bool:
        return not self.batching.is_slow and any(graph.device != Device.cpu() for graph in self.graphs)

    def _results(self, finished: Finished, name: str) -> Results:
        try:
            for picked, tables in finished:
                for table in tables:
                    if not self.skip_errors and ERROR in table.schema.names:
                        raise RowError(
                            f"Row {picked.numbers[table[ROW][0].as_py()] + 1} of {name}: {table[ERROR][0]}. "
                            "Correct it, or set job.on_error=skip to mark such rows and go on."
                        )
                    yield picked.window, picked.placed(table)
        finally:
            finished.close()

    def _calls(self, runner: BatchRunner, work: Iterator[tuple[Picked, Work | pa.Table]], may_merge: bool) -> Calls:
        for picked, part in work:
            if isinstance(part, Work):
                yield picked, partial(runner.run, part.encoded, part.positions, part.rows if may_merge else None)
            else:
                yield picked, [part].copy

    def _calling_threads(self) -> int:
        """Streams that fill the CPU prepare their own batches. Otherwise spare threads prepare ahead."""
        streams, graph = len(self.graphs), self.graphs[0]
        if self.batching.is_slow:
            # Each calling thread would get an OpenMP team of its own.
            return streams
        if graph.device.type is not DeviceType.CPU:
            return streams + sum(each.threads for each in self.graphs)
        return streams if graph.threads == 1 else streams + 1

    def _one_row(self, runner: BatchRunner, table: pa.Table) -> dict[str, Any] | None:
        """A lone row's results, with none of a batch's sorting and joining. None if it fails or is cut."""
        encoded = runner.encode(rows := Rows(table))
        if rows.problems or (encoded.truncated is not None and encoded.truncated[0]):
            return None
        try:
            batch = Batch(runner.task, encoded.feeds(FIRST_ROW), Origin(rows, encoded, FIRST_ROW))
            columns = runner.columns(self._streams.answer(batch), 1)
        except (RowError, RunError):
            return None
        return columns | {ERROR: pa.nulls(1, pa.string())} if self.skip_errors else columns

    def _all_rows(self, runner: BatchRunner, table: pa.Table) -> dict[str, Any]:
        threads = self._calling_threads() if len(table) >= self.batching.rows_per_stream else 1
        finished = self._finished(runner, windows_of(table), lambda _: (), threads * (threads > 1), may_merge=True)
        parts = list(self._results(finished, "the input"))
        tables = [part for _, part in parts]
        blank = [] if any(shown(part.schema.names) for part in tables) else [runner.no_results()]
        results = pa.concat_tables([*blank, *tables, failures({})], promote_options="default")
        rows = [first + row for first, part in parts for row in part[ROW].to_pylist()]
        return dict(zip(results.schema.names, results.take(to_arrow(np.argsort(rows))).columns, strict=True))


def answer_with(task: Task, graph: Graph, feeds: Arrays) -> Arrays:
    """How the gate takes a batch through a build that it has opened."""
    return Predictor(task, [graph]).answer(feeds)


def _whole(table: pa.Table, results: dict[str, Any]) -> Iterator[tuple[Rows, pa.Table]]:
    """A generator, so that a task with no final columns does not pay for the table."""
    yield Rows(table), pa.table({name: as_arrow(column) for name, column in results.items()})


def _called(call: tuple[Picked, Callable[[], list[pa.Table]]]) -> tuple[Picked, list[pa.Table]]:
    return call[0], call[1]()
