"""An exported model as MLflow's `python_function`: a frame of raw rows in, the columns of job=predict out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import BAD_REQUEST, INTERNAL_ERROR

from pipeline.config.rules import check_fields
from pipeline.config.schema import RunConfig
from pipeline.data.arrays import is_text
from pipeline.data.memory import to_table
from pipeline.data.rows import AS_JSON
from pipeline.errors import PipelineError, RequestError
from pipeline.export.cells import as_json, cells_of, json_cells
from pipeline.export.chain import CHAIN_NAME, ChainPredictor, FrozenChain
from pipeline.export.frozen import Frozen
from pipeline.export.thaw import thaw
from pipeline.predictor.predictor import Predictor

#: What `model_config` may set. With `auto`, the streams follow the machine's cores.
MODEL_CONFIG = {"streams": "auto", "merge_calls": "auto"}
#: Where MLflow's scoring server names the model that it serves.
SERVED_MODEL = "__pyfunc_model_path__"
#: A job's advice on a bad row, which a caller cannot follow.
FOR_A_JOB = " Correct it, or set job.on_error=skip"
LOST_IN_CSV = " If it came as CSV: MLflow reads NA, null, None and the like there as gaps. JSON keeps them."


class ExportedModel:
    def __init__(self, data: Path, streams: int | None = None, is_served: bool = False) -> None:
        self.frozen: Frozen | FrozenChain
        self.predictor: Predictor | ChainPredictor
        if (data / CHAIN_NAME).is_file():
            self.frozen = FrozenChain(data)
            self.predictor = ChainPredictor(self.frozen, streams)
        else:
            self.frozen = Frozen.read(data)
            self.predictor = thaw(data, streams, files_as_bytes=True)
        self._is_served = is_served
        self._reads_text = any(is_text(each.type) and each.metadata != AS_JSON for each in self.frozen.example.schema)

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame | list[dict[str, Any]]:
        """MLflow has left in the frame just the signature's columns. Its server gets the records that it will send."""
        given = {str(name): cells_of(column, name in self.frozen.file_inputs) for name, column in frame.items()}
        if not self._is_served and len(frame) == 1 and self._reads_text and all(map(_is_folded, given.values())):
            given = {name: cells for name, (cells,) in given.items()}
        table = self._answer(given)
        if self._is_served:
            results = map(json_cells, table.columns[len(given) :])
            rows, names = zip(*map(as_json, given.values()), *results, strict=True), table.column_names
            return [dict(zip(names, row, strict=True)) for row in rows]
        answered = table.to_pandas()
        for name in (name for name in given if table.field(name).metadata == AS_JSON):
            answered[name] = pd.Series(given[name], dtype=object)
        return answered.set_axis(frame.index) if len(answered) == len(frame) else answered

    def get_raw_model(self) -> Predictor | ChainPredictor:
        return self.predictor

    def _answer(self, given: Mapping[str, list[Any]]) -> pa.Table:
        try:
            return self.predictor.predict(to_table(given, ()))
        except PipelineError as error:
            message = str(error).partition(FOR_A_JOB)[0]
            message += LOST_IN_CSV * (self._is_served and message.endswith("has no value."))
            # The server answers any other exception with a traceback.
            raise MlflowException(
                message, BAD_REQUEST if isinstance(error, RequestError) else INTERNAL_ERROR
            ) from error


def _is_folded(cells: list[Any]) -> bool:
    """MLflow makes one row of a dict whose columns are all lists of texts."""
    return isinstance(cells[0], list) and all(isinstance(cell, str) for cell in cells[0])


def load(data: Path, model_config: Mapping[str, Any]) -> ExportedModel:
    streams = model_config.get("streams", "auto")
    check_fields(RunConfig, {"streams": streams})
    is_served = os.environ.get(SERVED_MODEL, "").rstrip("/") == data.absolute().parent.as_uri()
    model = ExportedModel(data, None if streams == "auto" else int(streams), is_served)
    if (merges := model_config.get("merge_calls", "auto")) != "auto":
        whole = model.predictor
        for predictor in whole.predictors.values() if isinstance(whole, ChainPredictor) else [whole]:
            predictor.merge_calls = merges
    return model
