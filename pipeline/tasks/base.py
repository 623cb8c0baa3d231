"""A task owns all that depends on what a model is for: its options, files and graphs, rows to columns, and scores."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from pipeline.build.build import Build
from pipeline.build.decoder.in_flight import Entry
from pipeline.build.graph import Graph
from pipeline.build.inputs import InputHints, batch_size_of, fixed_batch_of, synthetic_inputs
from pipeline.build.kinds import TENSORS, GraphKind
from pipeline.build.parity import Parity, compare
from pipeline.build.samples import FREE_SIZE
from pipeline.bundled import is_bundled
from pipeline.data.dataset import Dataset
from pipeline.data.listing import Wants
from pipeline.data.rows import Rows
from pipeline.devices.device import Device
from pipeline.engines.base import Engine
from pipeline.errors import RequestError
from pipeline.models.model import Arrays, Model
from pipeline.models.processing import PixelScaling, Postprocess
from pipeline.tasks.batches import Batching, Encoded, RowContent
from pipeline.tasks.scoring import ClassScorer, Scorer
from pipeline.tasks.workload import LoopWorkload, TuningHints, Workload, WorkloadRequest

#: A column whose name starts with a colon is saved with the results, and left out of the output.
TRUNCATED = ":truncated"
#: In an answer and its columns: the seconds of audio heard or made for each row.
AUDIO_S = ":audio_s"


class RowError(RequestError):
    """One row cannot be run; the others can."""


class Total(NamedTuple):
    """A metric that is the sum of a hidden column."""

    metric: str
    #: Logged, with the sum for its %d, unless that is 0.
    warning: str = ""
    #: Whether METRIC_per_s is reported too.
    has_rate: bool = False


@dataclass(frozen=True)
class RunFacts:
    """The rest of the request, as a task may see it."""

    config: Any
    data: Dataset | None
    engines: Sequence[Engine]
    #: False for a job that is known to work only on graphs of tensors.
    job_takes_any_graph: bool
    #: Whether a caller will give rows to the open predictor, though the config names no data.
    rows_come_later: bool = False


class Task(ABC):
    """Only `prepare`, `encode` and `answer` have no default. A dataclass's fields are the task's options."""

    name: str
    #: Glob patterns of the files that it reads, beyond the libraries' own. They arrive in `model.task_files`.
    files: ClassVar[Collection[str]] = ()
    kind: ClassVar[GraphKind] = TENSORS
    totals: ClassVar[Mapping[str, Total]] = {
        TRUNCATED: Total("rows_truncated", "Rows cut to the length limit: %d. Split long texts to use all of them.")
    }
    #: A column of bytes that job=predict saves as a file for each row, and those files' suffix.
    file_column: ClassVar[tuple[str, str] | None] = None
    #: Whether `answer` holds class scores, so that "the same answer" means the same top class.
    classifies = False
    #: Whether a label may be a class's index. Not where the user lists the classes: 1 would be the `no` of [yes,no].
    classes_have_ids = True
    #: If not, the predictor checks that a row's answer does not depend on the rest of its batch.
    knows_the_graph = True
    #: Whether equal rows are known to get equal results. If not, each of them is run.
    is_repeatable = True
    #: Whether NaN and infinity are results, with a warning. If not, they make a bad row.
    keeps_nan = False
    #: True only for `task=auto`, whose `wants` needs the model.
    follows_the_model = False
    #: Whether the reference check takes `reference_rows`. If not, it takes the first rows of the data.
    has_reference_rows = False
    #: Whether a benchmark takes real rows through `infer`, the task's own if need be, and scores the data's labels.
    times_whole_rows = False
    #: Whether it can add `segments`, from which subtitles are written.
    gives_segments = False
    #: Whether it reads `data.group`. If not, that key is refused.
    takes_groups = False
    #: Once prepared, its `postprocess`.
    _postprocess: Postprocess | None = None

    @classmethod
    def wants(cls) -> Wants:
        """Which files of a folder it reads: "tables", "images" or "audio". With None, any images first."""
        # A user's task that does not say may have been written for a folder of images.
        return "tables" if is_bundled(cls) else None

    @classmethod
    def matches(cls, model: Model) -> bool:
        """Whether the model's files say that it is for this task."""
        return False

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        """Whether a transformers model with this config.json is for this task. It is asked before any weights come."""
        return False

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:  # noqa: B027 - optional
        """Before any weights come, refuse a missing column or a label that cannot be scored.

        `config` is the model's config.json. Not every source calls this, so `prepare` refuses the same.
        """

    @classmethod
    def applies(cls, model: Model, options: Mapping[str, Any], run: RunFacts | None) -> bool:
        """Whether a request on a model that matches may be for this task. If not, `task=auto` passes over it."""
        return True

    def former_task(self) -> "Task | None":
        """What `task=auto` chose before it had this task. A job that has saved rows of that one is finished with it."""
        return None

    @classmethod
    def objection(cls, model: Model, options: Mapping[str, Any], run: RunFacts) -> str | None:
        """A warning that says why `task=auto` should pass over this task, though the model matches it."""
        return None

    def for_run(self, model: Model, run: RunFacts) -> tuple["Task", Model]:
        return self.for_model(model)

    def for_model(self, model: Model) -> tuple["Task", Model]:
        """The task that will run, and the model as that task needs it loaded."""
        return self, model

    def graphs(self, model: Model) -> Mapping[str, Model]:
        """The model's further graphs. Each is built and gated, and `infer` finds it in `graph.parts`."""
        return {}

    def build_settings(self) -> dict[str, Any]:
        """Those of its options that decide the build, as `GraphBuilder.with_config` takes them."""
        return {}

    @property
    def is_bundled(self) -> bool:
        """If not, it may read more of a call than its base class does, and so gets a graph's own inputs and outputs."""
        return is_bundled(type(self))

    @property
    def has_processing(self) -> bool:
        """Whether some of it may run with the model."""
        kind = type(self)
        return self.is_bundled and (kind.pixel_scaling, kind.postprocess) != (Task.pixel_scaling, Task.postprocess)

    def pixel_scaling(self) -> PixelScaling | None:
        """Once prepared: how the build is to scale the bytes of `Encoded.feeds_in_bytes`."""
        return None

    def postprocess(self, model: Model) -> Postprocess | None:
        """What is to run after the model, on its device, in place of `answer`. The task may be unprepared."""
        return None

    def for_build(self, build: Build) -> Build:
        """Take on the finished build's limits, and return it with the task's own."""
        return build

    def list_columns(self, model: Model) -> list[str]:
        """The columns that a bare list of rows stands for."""
        return ["text"]

    @abstractmethod
    def prepare(self, model: Model, data: Dataset | None) -> None:
        """Read the model's files and choose the columns. The task is pickled afterwards."""

    def hints(self, given: InputHints) -> InputHints:
        """Add what the data shows about inputs that the model leaves open."""
        return given

    def files_of(self, rows: Rows) -> Sequence[Path]:
        """The file that each row names, if `encode` reads any. On a cluster it gets them in `rows.files`."""
        return ()

    def named_files_sha256(self) -> str | None:
        """For the record, once prepared: the digest of the files that the data names, which its own does not cover."""
        return None

    def row_content(self, rows: Rows) -> RowContent:
        """All that `encode` reads of the rows, cheaply. Rows that are equal in it are computed once.

        With nothing, or in a user's subclass that only inherits this, a row is known by all its columns and its file.
        """
        return []

    @property
    def is_seeded_by_row(self) -> bool:
        """Whether a row's answer depends on its place in the input, `rows.numbers`, as a sampled reply does."""
        return False

    @abstractmethod
    def encode(self, rows: Rows) -> Encoded: ...

    def batching(self, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> Batching:
        return Batching.for_model(weights, device, max_rows, fixed_rows)

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        """The answers to one batch. A task may call its graphs in a loop here."""
        if graph.postprocess_key and self.is_bundled and graph.postprocess_key == getattr(self._postprocess, "key", ""):
            return graph.answer(feeds)
        return self.answer(feeds, graph.run(feeds))

    def batches_continuously(self, graph: Graph) -> bool:
        """Whether its rows can join a language model's running batch, as `entries`, in place of `infer`."""
        return False

    def entries(self, graph: Graph, feeds: Arrays) -> list[Entry]:
        """One for each row. Its result is what `infer` would answer to that row alone."""
        raise NotImplementedError

    @abstractmethod
    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        """What a build must get right, one row to an input row."""

    def columns(self, answer: Arrays) -> dict[str, Any]:
        """The output's columns, as NumPy or Arrow arrays."""
        return dict(answer)

    def final_columns(self, results: Iterable[tuple[Rows, pa.Table]]) -> dict[str, pa.Array]:
        """Columns that depend on other rows, such as a rank, for the whole input. They may replace some of `columns`.

        `results` gives all rows in their order, each part with its columns. Those of a row that failed are null.
        """
        return {}

    def example_answer(self, graph: Graph) -> Arrays:
        """Any answer to the smallest batch, from which a table with no rows gets its columns."""
        hints = InputHints(sequence_length=8, free_size=FREE_SIZE)
        noise = synthetic_inputs(graph.inputs, hints, batch_size_of(graph.inputs, hints, None), 0)
        return self.infer(graph, graph.scaling.rounded(noise) if graph.scaling else noise)

    def natural_rows(self) -> Rows | None:
        """Rows to verify a build on when there is no data."""
        return None

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        """The reference library's own columns for these rows, by our names. None if it is absent or cannot judge.

        A None in a column leaves that value out of the comparison.
        """
        return None

    def why_no_reference(self, model: Model) -> str:
        """For the record: why `reference` gave None."""
        return f"the reference library is not installed, or cannot judge this {model.format} model with these options"

    def reference_rows(self) -> Rows | None:
        """Rows in the prepared columns that show up a wrong reading of the model's files."""
        return None

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays], origin: str) -> Parity:
        """For the gate: how close a build's answers are to its source's."""
        return compare(expected, actual, origin, self.classifies, ranks=True)

    def shows_enough(self, answers: Sequence[Arrays]) -> bool:
        """Whether the source's answers to the data give the gate enough to judge. If not, `natural_rows` are added."""
        return True

    def scorer(self, data: Dataset, skip_unknown: bool) -> Scorer:
        """What scores the results against `data.label`. By default accuracy and F1, from the next two methods."""
        return ClassScorer(self, data, skip_unknown)

    def classes(self, answer: Arrays) -> NDArray[Any] | None:
        """The class predicted for each row, as an index or a name."""
        return None

    def class_names(self) -> Sequence[str] | None:
        return None

    def check_workload(self, sequence_length: int | None, batch_size: int) -> None:  # noqa: B027 - optional
        """Refuse a benchmark that cannot run, before anything is built."""

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        """What a benchmark times: bare calls of one graph, or `infer` where there are several."""
        if request.rows and (request.data or build.parts):
            size = (fixed_batch_of(build.inputs) or 1) if request.under_load else request.batch_size
            batches = list(map(build.as_fed, request.rows(size)))
            facts = {"timed_rows": len(batches) * size} | ({} if request.data else {"source": "built-in"})
            return (LoopWorkload if build.parts else Workload)(batches, size, facts, self)
        if build.parts:
            raise RequestError(f"The task {self.name} has several graphs, which noise cannot drive. Set data.path.")
        from pipeline.tasks.tensors import TimedCalls

        batch = synthetic_inputs(build.inputs, request.hints, size := request.batch_size, request.seed)
        shapes = {name: list(array.shape) for name, array in batch.items()}
        return Workload([build.as_fed(batch)], size, {"source": "synthetic", "shapes": shapes}, TimedCalls())

    def tuning_hints(self, model: Model, data: Dataset | None) -> TuningHints:
        """For `tune`. The task has been prepared only if there is data or it `times_whole_rows`."""
        return TuningHints()

    def deciding_settings(self) -> dict[str, Any]:
        """For an update: what decides its answers besides the model, its options and `row_content`, by name."""
        return {}

    def identity(self) -> Any:
        """Everything besides the model and the data's own files that decides the answers."""
        return [self.name, {key: value for key, value in vars(self).items() if not key.startswith("_")}]


def check_group(task: Task, group: str | None) -> None:
    if group is not None and not task.takes_groups:
        raise RequestError(f"data.group is for the tasks rerank and embed, and this is {task.name}. Remove it.")
