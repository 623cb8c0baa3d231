"""A program's rows as a table, with the task prepared for its columns."""

import copy
import threading
from typing import Any

import pyarrow as pa

from pipeline.config.schema import DataConfig
from pipeline.data.dataset import as_names
from pipeline.data.memory import TableDataset, to_table
from pipeline.models.model import Model
from pipeline.tasks.base import Task

KEPT_SCHEMAS = 16


class TableReader:
    def __init__(self, task: Task, model: Model, config: DataConfig) -> None:
        self._task, self._model, self._config = task, model, config
        mapped = [name for given in config.inputs.values() for name in as_names(given)]
        self._list_columns = as_names(config.column) or list(dict.fromkeys(mapped)) or task.list_columns(model)
        self._prepared: list[tuple[pa.Schema, Task]] = []
        self._adding = threading.Lock()

    def read(self, rows: Any) -> tuple[pa.Table, Task]:
        table = to_table(rows, self._list_columns)
        schema = table.schema
        if known := self._prepared_for(schema):
            return table, known
        task, data = copy.copy(self._task), TableDataset(table, self._config)
        task.prepare(self._model, data)
        # What a task learns from one call's values, such as their decimal mark, need not hold for the next.
        if data.was_read:
            return table, task
        # First calls that arrive together must end up with one task, or they could not share a batch.
        with self._adding:
            if not (known := self._prepared_for(schema)) and len(self._prepared) < KEPT_SCHEMAS:
                self._prepared.append((schema, task))
        return table, known or task

    def _prepared_for(self, schema: pa.Schema) -> Task | None:
        for known, task in self._prepared:
            if known.equals(schema):
                return task
        return None
