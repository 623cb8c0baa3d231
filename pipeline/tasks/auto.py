"""`task=auto`: the first task in the table that the model's files match."""

import logging
from typing import Any

from pipeline.config.bundled import task_keys
from pipeline.config.old_names import is_unset
from pipeline.config.rules import typed_values
from pipeline.data.listing import Wants
from pipeline.errors import RequestError
from pipeline.models.model import Model
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.table import bundled_tasks

log = logging.getLogger(__name__)


class AutoTask:
    follows_the_model = True

    def __init__(self, **options: Any) -> None:
        self._options = {key: value for key, value in options.items() if value is not None}
        self._tasks = bundled_tasks()
        self.files = {pattern for kind in self._tasks for pattern in kind.files}
        # A wrong value is refused before the model is downloaded.
        for kind in self._tasks:
            typed_values(kind, self._options, "task.")

    def wants(self, model: Model | None = None) -> Wants:
        return next(kind for kind in self._tasks if kind.matches(model)).wants() if model else None

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        return self._choose(model, run).for_run(model, run)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        return self._choose(model, None).for_model(model)

    def _choose(self, model: Model, run: RunFacts | None) -> Task:
        for kind in (kind for kind in self._tasks if kind.matches(model) and kind.applies(model, self._options, run)):
            if not (objection := run and kind.objection(model, self._options, run)):
                break
            log.warning("%s", objection)
        return self.make(kind)

    def make(self, kind: type[Task]) -> Task:
        """That task with the options given. One that it does not have is refused."""
        own = {key: value for key, value in self._options.items() if key in task_keys()[kind.name]}
        if foreign := [key for key, value in self._options.items() if key not in own and not is_unset(key, value)]:
            raise RequestError(f"task.{foreign[0]} does not apply to the task {kind.name}. Remove it.")
        return kind(**typed_values(kind, own, "task."))
