from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.files import read_json
from pipeline.models.layout import Layout, frozen_folder
from pipeline.models.model import Format, Model
from pipeline.models.reader import read_layout


class Preview(NamedTuple):
    """A transformers or GGUF model, before its weights are fetched or read."""

    name: str
    format: Format
    #: For a transformers model it holds config.json, and modules.json if there is one.
    folder: Path

    def config(self) -> dict[str, Any]:
        return dict(read_json(self.folder / "config.json")) if self.format is Format.TRANSFORMERS else {}


class Source(ABC):
    """Where a model's bytes come from. Most sources fetch files and hand them to `read_model`."""

    #: Glob patterns of the further files that the task may read. A source that downloads should fetch them too.
    task_files: Collection[str] = ()
    #: Refuses a request that the model cannot serve. The load stage gives the bundled sources one.
    screen: Callable[[Preview], None] | None = None

    @abstractmethod
    def load(self) -> Model: ...

    def preview(self) -> Preview | None:
        """The model as far as it can be seen without its weights."""
        return None

    def _read_screened(self, layout: Layout, trust: bool, **provenance: Any) -> Model:
        if self.screen and (preview := preview_of(layout, provenance.get("name"))):
            self.screen(preview)
        return read_layout(layout, trust, **provenance)


def exported(path: Path, source: str, name: str, revision: str | None = None) -> Model | None:
    """The model at `path` if it is an exported one. The load stage reads it."""
    folder = frozen_folder(path)
    return Model(Format.FROZEN, folder, "", name, source=source, revision=revision) if folder else None


def preview_of(layout: Layout, name: str | None = None) -> Preview | None:
    is_shown = layout.format in (Format.TRANSFORMERS, Format.GGUF)
    return Preview(name or layout.entry.name, layout.format, layout.root) if is_shown else None
