"""Adds an exported model to MLflow's registry. This runs in a worker."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from pipeline.errors import RequestError, RunError, brief
from pipeline.records.run import new_id
from pipeline.tracking.store import connect, exclusive, fail_fast


def has_run(tracking: dict[str, Any], name: str, run_id: str | None) -> bool:
    """Whether the store has the run. It also refuses a bad name or a silent server, before anything is built."""
    fail_fast(tracking["timeout_s"])
    with _client(tracking["uri"], name) as client:
        _unless_missing(client.get_registered_model, name)
        run = run_id and _unless_missing(client.get_run, run_id)
        return bool(run and run.info.lifecycle_stage == "active")


def register(tracking: dict[str, Any], name: str, run_id: str, folder: Path, tags: dict[str, str]) -> str:
    """Copy the folder among the run's artifacts, and return its version."""
    fail_fast()
    # A version never changes, so each has a folder of its own.
    artifact = f"export_{new_id()}"
    with _client(tracking["uri"], name) as client:
        client.log_artifacts(run_id, str(folder), artifact)
        source = f"{client.get_run(run_id).info.artifact_uri}/{artifact}"
        with exclusive(tracking["uri"]):
            # The name may exist; any other trouble shows on the next line.
            with suppress(MlflowException):
                client.create_registered_model(name)
            return str(client.create_model_version(name, source, run_id, tags=tags).version)


@contextmanager
def _client(uri: str, name: str) -> Iterator[MlflowClient]:
    try:
        yield connect(uri)
    except MlflowException as error:
        kind = RequestError if error.error_code == "INVALID_PARAMETER_VALUE" else RunError
        raise kind(f"Cannot register '{name}' at {uri}: {brief(error)}. Check the name and tracking.uri.") from error


def _unless_missing(get: Any, key: str) -> Any:
    try:
        return get(key)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
