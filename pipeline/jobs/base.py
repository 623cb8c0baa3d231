from abc import ABC, abstractmethod

from pipeline.runs.context import RunContext


class Job(ABC):
    """What the execute stage does with a build."""

    #: Whether `batch_size` is the size of every batch, rather than a ceiling.
    exact_batches = True

    def check(self, context: RunContext) -> None:  # noqa: B027 - optional
        """Refuse a wrong request before any model is loaded."""

    def check_task(self, context: RunContext) -> None:  # noqa: B027 - optional
        """Refuse what does not fit the model or the task, before anything is built."""

    def get_ready(self, context: RunContext) -> None:  # noqa: B027 - optional
        """The last step of the build stage. What is done here overlaps MLflow's start-up."""

    @abstractmethod
    def run(self, context: RunContext) -> None:
        """Put the results in `context.record.metrics`, and files in `context.folder`."""
