"""A language model's reply to each prompt."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.build.graph import Graph
from pipeline.build.text_convert import context_of
from pipeline.build.text_graph import TextGraph, require_room
from pipeline.config.schema import GenerateConfig
from pipeline.data.arrays import text_column
from pipeline.data.dataset import PROMPT_COLUMNS, TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError
from pipeline.generation.options import Options
from pipeline.generation.reply import CONTEXT, LENGTH
from pipeline.generation.vocabulary import vocabulary_of
from pipeline.models.language import require_language_model
from pipeline.models.model import Arrays, Model
from pipeline.tasks.base import Encoded, Positions, Task

#: Columns that the job counts, and does not write.
OUTPUT_TOKENS, UNFINISHED = ":output_tokens", ":unfinished"


class Generate(GenerateConfig, Task):
    name = "generate"
    #: The run's own.
    seed = 0

    def for_model(self, model: Model) -> tuple[Task, Model]:
        for option in ("prompt_name", "normalize", "outputs"):
            if getattr(self, option) is not None:
                raise RequestError(f"task.{option} does not apply to the task generate. Remove it.")
        require_language_model(model)
        stop = self.stop if isinstance(self.stop, list) else [] if self.stop is None else [self.stop]
        # A command line has no easy way to hold a line break.
        stop = [text.replace("\\n", "\n").replace("\\t", "\t") if isinstance(text, str) else text for text in stop]
        drawing = {name: getattr(self, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p")}
        self._options = Options.of("task.", stop=stop, **drawing)
        self.context = context_of(model, self.max_length, "task.max_length")
        return self, model

    @property
    def options(self) -> Options:
        return replace(self._options, seed=self.seed)

    def prepare(self, model: Model, data: Dataset | None) -> None:
        self._vocabulary = vocabulary_of(model)
        self._chat = self._vocabulary.uses_chat(self.chat, self.system)
        if data is None:
            return
        if data.label_column:
            raise RequestError("The task generate predicts no class, so it has no accuracy. Remove data.label.")
        usual = PROMPT_COLUMNS if any(map(data.find_column, PROMPT_COLUMNS)) else TEXT_COLUMNS
        self.column, *others = data.chosen_columns or [data.main_column(usual, "prompt")]
        self._max_cell_bytes = data.config.max_cell_bytes
        if others:
            raise RequestError("The task generate takes one column. Name just one in data.column.")

    def texts(self, rows: Rows) -> Iterator[str]:
        """What the rows say, with no template around it."""
        for prompt in self._prompts(rows):
            messages = [{"content": prompt}] if isinstance(prompt, str) else prompt
            yield from (str(message.get("content") or "") for message in messages if isinstance(message, dict))

    def encode(self, rows: Rows) -> Encoded:
        prompts = np.empty(len(rows), object)
        for position, prompt in enumerate(self._prompts(rows)):
            prompts[position] = []
            if position not in rows.problems:
                try:
                    prompts[position] = self._vocabulary.prompt_ids(prompt, self._chat, self.system)
                    require_room(len(prompts[position]), self.context)
                except RequestError as problem:
                    rows.problems[position] = f"the prompt cannot be used: {problem}"
        lengths = np.fromiter(map(len, prompts), np.int64, len(prompts))
        counts = np.minimum(self._options.max_new_tokens, self.context - lengths)

        def feeds(positions: Positions) -> Arrays:
            return {"prompts": prompts[positions], "numbers": rows.first + positions}

        return Encoded(lengths + counts, feeds, groups=counts.tolist())

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        assert isinstance(graph, TextGraph)
        replies = graph.complete(feeds["prompts"].tolist(), self.options, feeds["numbers"].tolist())
        return {
            "prediction": np.array([reply.text for reply in replies], object),
            "finish_reason": np.array([reply.finish_reason for reply in replies], object),
            "prompt_tokens": np.array([len(prompt) for prompt in feeds["prompts"]]),
            "output_tokens": np.array([len(reply.ids) for reply in replies]),
        }

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return outputs

    def columns(self, answer: Arrays) -> dict[str, Any]:
        shown = dict(answer) if self.details else {"prediction": answer["prediction"]}
        shown = {name: text_column(v.tolist()) if v.dtype == object else v for name, v in shown.items()}
        unfinished = np.isin(answer["finish_reason"], [LENGTH, CONTEXT]).astype(np.int64)
        return shown | {OUTPUT_TOKENS: answer["output_tokens"], UNFINISHED: unfinished}

    def _prompts(self, rows: Rows) -> list[Any]:
        """A cell holds text, or a list: of messages, or of token ids."""
        values = rows.values(self.column)
        cells = Rows(rows.table.select([self.column]))
        texts = cells.texts(self.column, self._max_cell_bytes)
        for position, problem in cells.problems.items():
            if not isinstance(values[position], list):
                rows.problems.setdefault(position, problem)
        pairs = zip(values, texts, strict=True)
        return [value if isinstance(value, list) else (self.prompt or "") + text for value, text in pairs]
