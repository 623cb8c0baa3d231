from abc import ABC, abstractmethod

from pipeline.models.model import Model


class Source(ABC):
    """Where a model's bytes come from. Most sources fetch files and hand them to `read_model`."""

    @abstractmethod
    def load(self) -> Model: ...
