"""Batches of several callers as one call of the model: which of them fit, their joint inputs, and each one's answer."""

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.build.graph import Graph
from pipeline.cache.store import key_of
from pipeline.data.rows import Rows
from pipeline.errors import RequestError
from pipeline.models.model import Arrays
from pipeline.tasks.base import Task
from pipeline.tasks.batches import Batching, Encoded, Positions, filled
from pipeline.tasks.row_keys import says_what_it_reads

log = logging.getLogger(__name__)

# Of the token budget. A batch joins others only if that adds less padding, which costs about what one call saves.
PADDING_PER_CALL = 1 / 32
# Of the largest value.
SAME_WITHIN = 1e-4


class Origin(NamedTuple):
    """Which of a caller's rows a batch holds."""

    rows: Rows
    encoded: Encoded
    positions: Positions


class Extent(NamedTuple):
    rows: int
    #: Of its longest row.
    cost: int
    group: Hashable
    #: The type and shape of a row of each input. None if some input has no batch axis.
    shapes: dict[str, Any] | None


@dataclass(eq=False)
class Batch:
    task: Task
    #: None stands for the task's example.
    feeds: Arrays | None
    #: With one, the batch may be merged, and its feeds are not yet filled up to a fixed size.
    origin: Origin | None = None

    @cached_property
    def task_key(self) -> str:
        return key_of(self.task.identity())

    @cached_property
    def extent(self) -> Extent:
        assert self.origin is not None and self.feeds is not None
        _, encoded, positions = self.origin
        has_rows = all(isinstance(x, np.ndarray) and x.shape[:1] == positions.shape for x in self.feeds.values())
        shapes = {name: (x.dtype, x.shape[1:]) for name, x in self.feeds.items()} if has_rows else None
        group = encoded.groups[positions[0]] if encoded.groups else None
        return Extent(len(positions), int(max(encoded.costs[positions])), group, shapes)


def check_choice(choice: bool | None) -> bool | None:
    if not isinstance(choice, bool | None):
        raise RequestError(f"merge_calls cannot be {choice!r}. Use true or false, or leave it out.")
    return choice


class Merger:
    def __init__(self, graph: Graph, batching: Batching, add_time: Callable[[str, float], None]) -> None:
        self._batching, self._add_time, self._merged = batching, add_time, count(1)
        #: The user's. With None, batches are merged unless that would change their answers.
        self.choice: bool | None = None
        # Its dynamic int8 takes one scale from all the rows of a batch.
        self._mixes_rows = (graph.engine, graph.precision) == ("onnxruntime", "int8")

    def alone(self, graph: Graph, batch: Batch) -> Arrays:
        start, feeds = time.perf_counter(), batch.feeds
        try:
            if feeds is None:
                return batch.task.example_answer(graph)
            return batch.task.infer(graph, filled(feeds, self._batching.fixed_rows) if batch.origin else feeds)
        finally:
            self._add_time("infer", start)

    def companions(self, first: Batch, waiting: Iterable[Batch]) -> list[Batch]:
        """Those that should run with `first`: the nearest to it in length, as far as the budget goes."""
        if not (first.origin and (not self._mixes_rows if self.choice is None else self.choice)):
            return []
        limits, chosen = self._batching, []
        rows, width = first.extent.rows, first.extent.cost
        fitting = (each for each in waiting if _can_join(first, each))
        for batch in sorted(fitting, key=lambda each: abs(each.extent.cost - first.extent.cost)):
            more, cost = batch.extent.rows, batch.extent.cost
            wider = max(width, cost)
            most = limits.fixed_rows or limits.budget // max(1, wider)
            padding = (wider - width) * rows + (wider - cost) * more
            if rows + more <= min(most, limits.max_rows or most) and padding <= limits.budget * PADDING_PER_CALL:
                chosen.append(batch)
                rows, width = rows + more, wider
        return chosen

    def together(self, graph: Graph, batches: Sequence[Batch]) -> list[Arrays] | None:
        """Each batch's answer. None if each must run alone, which gives an error to its own caller only."""
        task, fixed = batches[0].task, self._batching.fixed_rows
        try:
            answer = self.alone(graph, Batch(task, filled(_joint_feeds(batches), fixed)))
            answers = _divided(answer, [batch.extent.rows for batch in batches], fixed)
            if answers and (task.knows_the_graph or self._are_as_alone(graph, batches, answers)):
                return answers
        except Exception:
            log.debug("A merged batch failed, so its calls run alone.", exc_info=True)
            return None
        self.choice = False
        log.warning("A row's answer changes with its batch, or from call to call, so calls are no longer merged.")
        return None

    def _are_as_alone(self, graph: Graph, batches: Sequence[Batch], answers: Sequence[Arrays]) -> bool:
        """Whether a graph that we know nothing of keeps rows apart. It is tried on merges 1, 2, 4, 8 and so on."""
        if self.choice or next(self._merged).bit_count() > 1:
            return True
        ends = ((self.alone(graph, batches[end]), answers[end]) for end in (0, -1))
        return all(_is_same(value, merged[name]) for alone, merged in ends for name, value in alone.items())


def _can_join(first: Batch, other: Batch) -> bool:
    task = first.task
    if not (first.origin and other.origin and other.extent.group == first.extent.group):
        return False
    if not first.origin.rows.table.schema.equals(other.origin.rows.table.schema, check_metadata=True):
        return False
    if other.task is not task:
        # A task that looked at a call's values, such as its paths, was prepared for that call, and often just the same.
        return says_what_it_reads(task) and _have_one_shape([first, other]) and other.task_key == first.task_key
    # Only the task can pad, and a user's task may count its rows from `first`, which rows of several calls lack.
    return _have_one_shape([first, other]) or (task.knows_the_graph and says_what_it_reads(task))


def _have_one_shape(batches: Sequence[Batch]) -> bool:
    shapes = batches[0].extent.shapes
    return shapes is not None and all(batch.extent.shapes == shapes for batch in batches)


def _joint_feeds(batches: Sequence[Batch]) -> Arrays:
    if _have_one_shape(batches):
        feeds = [batch.feeds or {} for batch in batches]
        return {name: np.concatenate([each[name] for each in feeds]) for name in feeds[0]}
    if any(batch.task is not batches[0].task for batch in batches):
        raise ValueError("no task is prepared for all of the rows")
    origins = [batch.origin for batch in batches if batch.origin]
    parts = [rows if len(rows) == 1 else rows.take(positions) for rows, _, positions in origins]
    rows = Rows(pa.concat_tables([part.table for part in parts]), picked=np.concatenate([p.numbers for p in parts]))
    encoded = batches[0].task.encode(rows)
    if rows.problems or len(set(encoded.groups or ())) > 1:
        raise ValueError("the rows cannot share a batch")
    return encoded.feeds(np.arange(len(rows)))


def _divided(answer: Arrays, sizes: Sequence[int], fixed_rows: int | None) -> list[Arrays] | None:
    """The answer that each part would have had, filled up as its own batch. None if it has no row for each row."""
    total, answers, start = fixed_rows or sum(sizes), list[dict[str, Any]](), 0
    if not all(
        (isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim)) and len(x) == total for x in answer.values()
    ):
        return None
    for size in sizes:
        at = start + np.arange(fixed_rows or size) % size
        answers.append({name: [x[i] for i in at] if isinstance(x, list) else x[at] for name, x in answer.items()})
        start += size
    return answers


def _is_same(alone: Any, merged: Any) -> bool:
    if isinstance(alone, list | dict):
        keys = alone if isinstance(alone, dict) else range(len(alone))
        return len(alone) == len(merged) and all(_is_same(alone[key], merged[key]) for key in keys)
    alone, merged = np.asarray(alone), np.asarray(merged)
    # A model that ends in squeeze() drops the batch axis of a single row.
    if merged.shape not in (alone.shape, (1, *alone.shape)):
        return False
    if alone.dtype.kind != "f":
        return bool((alone == merged).all())
    within = max(SAME_WITHIN, 8 * float(np.finfo(alone.dtype).eps)) * np.abs(alone[np.isfinite(alone)]).max(initial=0)
    return bool(np.allclose(alone, merged, rtol=0, atol=within, equal_nan=True))
