"""A finished build of a language model."""

from dataclasses import dataclass
from typing import Any

from pipeline.build.build import Build
from pipeline.build.graph import Graph
from pipeline.build.text_graph import TextGraph
from pipeline.engines.base import Target
from pipeline.generation.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class TextBuild(Build):
    vocabulary: Vocabulary
    #: The most tokens in a prompt and its reply together.
    context: int

    def open(self, metadata: Any = None) -> TextGraph:
        return self._text_graph(self.target, metadata)

    def open_streams(self, count: int) -> list[Graph]:
        return [self._text_graph(self._share(count)) for _ in range(count)]

    def _text_graph(self, target: Target, metadata: Any = None) -> TextGraph:
        decoder = self.engine.open_decoder(self.model, target)
        return TextGraph(decoder, self.vocabulary, self.context, target, self.engine.name, metadata)
