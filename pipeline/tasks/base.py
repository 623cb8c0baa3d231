"""A task turns rows into tensors and tensors into columns. It knows no engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.build.graph import Graph
from pipeline.build.inputs import InputHints
from pipeline.config.schema import TaskConfig
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError
from pipeline.models.model import Arrays, Model

Positions = NDArray[np.intp]


class RowError(RequestError):
    """One row cannot be run; the others can."""


@dataclass
class Encoded:
    """A window of rows, ready to be cut into batches. Rows that cannot run are in `Rows.problems`."""

    #: The work in each row, in tokens or their equivalent. A batch costs its largest row times its length.
    costs: NDArray[np.int64]
    #: The model's inputs for the rows at these positions. May raise `RowError`.
    feeds: Callable[[Positions], Arrays]
    #: Only rows with equal keys can share a batch; None lets any.
    groups: Sequence[Hashable] | None = None
    truncated: NDArray[np.bool_] | None = None


class Task(ABC):
    name: str
    #: Whether `answer` holds class scores, so that "the same answer" means the same top class.
    classifies = False
    #: If not, the job checks that a row's answer does not depend on the rest of its batch.
    knows_the_graph = True

    def for_model(self, model: Model) -> tuple["Task", Model]:
        """The task that will run, and the model as that task needs it loaded."""
        return self, model

    @abstractmethod
    def prepare(self, model: Model, data: Dataset | None) -> None:
        """Read the model's files and choose the columns. The task is pickled afterwards."""

    @abstractmethod
    def encode(self, rows: Rows) -> Encoded: ...

    @abstractmethod
    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        """What a build must get right, one row to an input row."""

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        return self.answer(feeds, graph.run(feeds))

    def columns(self, answer: Arrays) -> dict[str, Any]:
        """The output's columns, as NumPy or Arrow arrays."""
        return dict(answer)

    def classes(self, answer: Arrays) -> NDArray[Any] | None:
        """The class predicted for each row, as an index or a name."""
        return None

    def class_names(self) -> Sequence[str] | None:
        return None

    def hints(self, given: InputHints) -> InputHints:
        """Add what the data shows about inputs that the model leaves open."""
        return given

    def files_of(self, rows: Rows) -> Sequence[Path]:
        """The file that each row names, if `encode` reads any. On a cluster it gets them in `rows.files`."""
        return ()

    def natural_rows(self) -> Rows | None:
        """Rows to verify a build on when there is no data."""
        return None

    def identity(self) -> Any:
        """Everything besides the model and the data's own files that decides the answers, as JSON."""
        return [self.name, {key: value for key, value in vars(self).items() if not key.startswith("_")}]


class BundledTask(TaskConfig, Task):
    """These tasks share one schema, and each refuses the options that are another's."""

    takes: tuple[str, ...] = ()

    def for_model(self, model: Model) -> tuple[Task, Model]:
        for option in fields(TaskConfig):
            if option.name not in ("_target_", *self.takes) and getattr(self, option.name) != option.default:
                raise RequestError(f"task.{option.name} does not apply to the task {self.name}. Remove it.")
        return self, model
