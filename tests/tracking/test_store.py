import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlflow.store.entities import PagedList

import pipeline
from pipeline.tracking import download
from pipeline.tracking.store import connect


def test_a_run_is_found_past_the_first_page_of_experiments_and_of_runs():
    def paged(items, page_token):
        end = (page_token or 0) + 1000
        return PagedList(items[end - 1000 : end], end if end < len(items) else None)

    experiments = [SimpleNamespace(experiment_id=number, name="") for number in range(2500)]
    client = SimpleNamespace(
        search_experiments=lambda page_token=None: paged(experiments, page_token),
        search_runs=lambda ids, _, page_token=None: paged(list(range(1200 if 2499 in ids else 0)), page_token),
    )
    assert list(download.search(client, "")) == list(range(1200))


@pytest.mark.parametrize(
    ("uri", "registry"),
    [("databricks", "databricks-uc"), ("databricks://team", "databricks-uc://team"), ("http://127.0.0.1:1",) * 2],
)
def test_the_registry_is_the_one_that_mlflow_pairs_with_the_store(uri, registry, monkeypatch):
    monkeypatch.delenv("MLFLOW_REGISTRY_URI", raising=False)
    monkeypatch.setattr("mlflow.tracking.client.TrackingServiceClient", lambda uri: None)
    assert connect(uri)._registry_uri == registry


@pytest.mark.slow
def test_a_password_that_reads_as_a_port_is_neither_sent_nor_stored(quick):
    with socket.create_server(("127.0.0.1", 0)) as mistaken:
        port = mistaken.getsockname()[1]
        record = pipeline.run([*quick, f"tracking.uri=http://127.0.0.1:{port}/s3cret@127.0.0.1:{port}"])
        mistaken.setblocking(False)
        with pytest.raises(BlockingIOError):
            mistaken.accept()
    assert any("%2F" in warning for warning in record.warnings)
    assert not [file for file in Path("outputs").rglob("*.*") if b"s3cret" in file.read_bytes()]
