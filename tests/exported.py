"""Exported models made in this process, and requests to them."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from pipeline.export.freeze import freeze
from tests.task_cases import built


def exported(model, data, *overrides, to="model"):
    from pipeline.export.saving import save_model

    context = built(model, data, *overrides)
    freeze(context, Path("frozen").absolute())
    save_model(context.config, Path("frozen").absolute(), Path(to).absolute(), {"run": {"id": "0" * 12}}, [], [])
    return Path(to).absolute()


def loaded(folder, served=False, **options):
    """With `served`, as MLflow's server loads it."""
    import mlflow.pyfunc
    from mlflow.pyfunc.scoring_server import get_cmd

    variables = get_cmd(str(Path(folder).absolute()))[1] if served else {}
    with mock.patch.object(sys, "path", list(sys.path)), mock.patch.dict("os.environ", variables):
        return mlflow.pyfunc.load_model(str(folder), suppress_warnings=True, **options)


def invoke(model, body):
    """The status and the answer of the scoring server's handler, for JSON or for a text of CSV."""
    from mlflow.exceptions import MlflowException
    from mlflow.pyfunc.scoring_server import invocations

    kind, content = ("text/csv", body) if isinstance(body, str) else ("application/json", json.dumps(body))
    try:
        reply = invocations(content.encode(), kind, model, model.metadata.get_input_schema())
    except MlflowException as error:
        return error.get_http_status_code(), json.loads(error.serialize_as_json())
    return reply.status, json.loads(reply.response, parse_constant=lambda name: f"{name} is no JSON")["predictions"]


def json_forms(rows):
    names = list(rows[0])
    split = {"columns": names, "data": [list(row.values()) for row in rows]}
    columns = {name: [row[name] for row in rows] for name in names}
    return [{"dataframe_records": rows}, {"dataframe_split": split}, {"inputs": columns}, {"instances": rows}]


def columns_of(answer):
    """A frame or a list of records, as lists of plain values by name."""
    import pyarrow as pa

    table = pa.Table.from_pylist(answer) if isinstance(answer, list) else pa.Table.from_pandas(answer, None, False)
    return table.to_pydict()


def assert_same(actual, expected, where="the answer"):
    """Equal, but for the rounding that another batch brings."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key, value in expected.items():
            assert_same(actual[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for position, value in enumerate(expected):
            assert_same(actual[position], value, f"{where}[{position}]")
    elif isinstance(expected, float):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=where)
    else:
        assert actual == expected, where
