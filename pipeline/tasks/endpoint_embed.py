"""`embed` through OpenAI's embeddings."""

from typing import Any

import numpy as np

from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows
from pipeline.engines.endpoint import embeddings
from pipeline.engines.endpoint.client import Client
from pipeline.errors import UnsupportedError
from pipeline.models.formula import normalise
from pipeline.models.model import Arrays, Model
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.endpoint import EndpointTask, objects
from pipeline.tasks.endpoint_workload import Exchange
from pipeline.tasks.ranks import note_missing_groups
from pipeline.tasks.similarity import SIDES, ComparesPairs, Similarity, pair_in, reads_pairs


class EndpointEmbed(EndpointTask):
    obeys = ("prompt", "prompt_name", "normalize", "passage_prompt")
    takes_groups = True
    # The most that text-embeddings-inference takes by default.
    usual_batch = 32

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        task = EndpointEmbedPairs(self.local, self.protocol, model) if reads_pairs(run) else self
        task.files = self.files  # type: ignore[misc]
        return task.for_model(model)

    def for_model(self, model: Model) -> tuple[EndpointTask, Model]:
        if self.local.normalize is False:
            raise UnsupportedError("task.normalize=false cannot be sent: the server decides that. Remove it.")
        if self.local.prompt_name and not self.has_model:
            raise UnsupportedError("task.prompt_name is looked up in a local model. Name one, or write task.prompt.")
        return self, model

    def prepare(self, model: Model, data: Dataset | None) -> None:
        super().prepare(model, data)
        self._prompt = self.local.encoder.prompt if self.local.prompt_name else self.local.prompt or ""
        if data:
            self.local.check_data({}, data)
            self.columns_read = data.chosen_columns or [data.main_column(TEXT_COLUMNS, "text")]

    def row_content(self, rows: Rows) -> RowContent:
        return [[self._prompt + text for text in rows.texts(self.columns_read[0], self._max_cell_bytes)]]

    def encode(self, rows: Rows) -> Encoded:
        texts = objects(self.row_content(rows)[0])
        return Encoded(np.fromiter(map(len, texts), np.int64), lambda positions: {"text": texts[positions]})

    def exchange(self, client: Client, feeds: Arrays) -> Exchange:
        reply = client.send(embeddings.request(client, feeds["text"].ravel().tolist()))
        return Exchange.of(self._answer(normalise(reply.value) if self.local.normalize else reply.value), reply)

    def _answer(self, vectors: Any) -> Arrays:
        return {"embedding": vectors}


class EndpointEmbedPairs(ComparesPairs, EndpointEmbed):
    """Both texts of a row go in one request. With no local model to say otherwise, the similarity is the cosine."""

    usual_batch = 16

    def prepare(self, model: Model, data: Dataset | None) -> None:
        EndpointTask.prepare(self, model, data)
        if data:
            self.local.check_data({}, data)
        self.columns_read = (pair_in(data) if data else None) or self.list_columns(model)
        if self.has_model:
            self.similarity, self._prompts = self.local.similarity, self.local.prompts
            return
        self.similarity = Similarity(tuple(self.columns_read), data.group_column if data else None)
        first, second = self.local.prompt or "", self.local.passage_prompt
        self._prompts = [first, second if second is not None else "" if self.similarity.group else first]

    def deciding_settings(self) -> dict[str, Any]:
        return {"the similarity": self.similarity.measure}

    def row_content(self, rows: Rows) -> RowContent:
        note_missing_groups(rows, self.similarity.group)
        sides = zip(self._prompts, self.columns_read, strict=True)
        return [[prompt + text for text in rows.texts(column, self._max_cell_bytes)] for prompt, column in sides]

    def encode(self, rows: Rows) -> Encoded:
        pairs = np.stack(list(map(objects, self.row_content(rows))), axis=1)
        costs = np.fromiter((len(first) + len(second) for first, second in pairs), np.int64)
        return Encoded(costs, lambda positions: {"text": pairs[positions]})

    def _answer(self, vectors: Any) -> Arrays:
        return {side: vectors[at::2] for at, side in enumerate(SIDES)}

    def identity(self) -> Any:
        return [super().identity(), self._prompts, self.columns_read]
