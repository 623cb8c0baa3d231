"""`embed` through OpenAI's embeddings."""

import numpy as np

from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows
from pipeline.engines.endpoint import embeddings
from pipeline.engines.endpoint.client import Client
from pipeline.errors import UnsupportedError
from pipeline.models.model import Arrays, Model
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.endpoint import EndpointTask, objects
from pipeline.tasks.endpoint_workload import Exchange
from pipeline.tasks.pooling import normalise


class EndpointEmbed(EndpointTask):
    obeys = ("prompt", "prompt_name", "normalize")
    # The most that text-embeddings-inference takes by default.
    usual_batch = 32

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
        reply = client.send(embeddings.request(client, feeds["text"].tolist()))
        return Exchange.of({"embedding": normalise(reply.value) if self.local.normalize else reply.value}, reply)
