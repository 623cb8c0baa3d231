"""What a benchmark times. Each timed process imports this, so it keeps clear of Arrow, whose memory would count."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.build.graph import Graph
from pipeline.build.inputs import InputHints
from pipeline.models.model import Arrays
from pipeline.records.answers import Answers, corner_of

if TYPE_CHECKING:
    from pipeline.data.dataset import Dataset
    from pipeline.tasks.base import Task

#: In an answer under load: for each row, the clock as each of its tokens arrived.
TOKEN_CLOCKS = ":token_clocks"


@dataclass(frozen=True)
class WorkloadRequest:
    batch_size: int
    hints: InputHints
    seed: int
    data: "Dataset | None"
    #: Makes real rows into batches of a size; None if there are no real rows.
    rows: Callable[[int], list[Arrays]] | None
    #: Under load, the batches are taken apart, and the rows batched again as they arrive.
    under_load: bool


@dataclass(frozen=True)
class TuningHints:
    """How `tune` should search and measure for a task."""

    #: Options of the task that decide the build, each with the values to try, the likeliest to be fastest first.
    #: A later value is tried only where the earlier ones failed.
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: What `tune.objective=throughput` stands for.
    rate: str = "throughput_per_s"
    first_batch_size: int = 8
    #: If not, the task runs each row alone, and no batch size is faster than another.
    gains_from_batches: bool = True
    #: The rows in a trial of the predict job.
    trial_rows: int = 256


@dataclass
class Workload:
    #: Whether its batches differ so much that only whole passes over them compare.
    in_whole_passes: ClassVar[bool] = False

    batches: list[Arrays]
    batch_size: int
    #: For the record's `data`.
    facts: dict[str, Any]
    #: What the predictor runs under load.
    task: "Task | None"

    def checked_call(self, graph: Graph, feeds: Arrays) -> Any:
        # Under load, a task's feeds still hold what it keeps beside the graph's inputs.
        return graph.run({name: array for name, array in feeds.items() if not name.startswith(":")})

    def answers(self, outputs: Any) -> Answers:
        """The sample of a checked call's outputs that `reproduce` compares."""
        return corner_of(outputs)

    def bind(self, graph: Graph, feeds: Arrays) -> Callable[[], Any]:
        """The call to time, with nothing left to check or convert."""
        return graph.bind_answer(feeds)

    def warm_up_calls(self, asked: int, streams: int) -> int:
        """For each stream, given `job.warmup`."""
        return asked

    def fewest_calls(self, asked: int) -> int:
        """For each stream, given `job.min_calls`."""
        return asked

    def token_clocks(self, calls: int) -> list[list[int]]:
        """For each of the last `calls`, the clock at its start and at each token. Empty if no tokens are made."""
        return []

    def audio_s(self, calls: int) -> float | None:
        """The seconds of audio heard or made in the last `calls`. None if it is not speech."""
        return None

    def timed_answers(self) -> Answers:
        """What the timed calls answered, where that is a better sample than the checked call's."""
        return {}


class LoopWorkload(Workload):
    """The task's whole `infer`, with all the calls that it makes."""

    def checked_call(self, graph: Graph, feeds: Arrays) -> Any:
        return self.bind(graph, feeds)()

    def bind(self, graph: Graph, feeds: Arrays) -> Callable[[], Any]:
        assert self.task
        return partial(self.task.infer, graph, feeds)
