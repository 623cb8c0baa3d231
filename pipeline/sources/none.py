"""`model=none`: only a server has the model."""

from pathlib import Path

from pipeline.models.model import Format, Model
from pipeline.sources.base import Source


class NoSource(Source):
    def load(self) -> Model:
        return Model(Format.NONE, Path(), sha256="", name="the server's model", source="endpoint")
