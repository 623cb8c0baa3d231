"""`pipeline sync` and `pipeline ui`. Both find the store from the same overrides that a run takes."""

import argparse
import os
import socket
import sys
from typing import Any

from pipeline.cli.arguments import parser_for
from pipeline.cli.terminal import short_path
from pipeline.config.schema import TrackingConfig
from pipeline.config.secrets import Secrets
from pipeline.errors import RequestError
from pipeline.files import user_path
from pipeline.runs.launch import Launch
from pipeline.runs.signals import interruptible
from pipeline.tracking.store import artifact_root, resolve_uri, sqlite_path
from pipeline.tracking.sync import sync

LOOPBACK = "127.0.0.1"
OVERRIDES = "such as output_dir=PATH or tracking.uri=URI"


def sync_main(arguments: list[str]) -> int:
    parser = parser_for("sync", "Upload the runs under output_dir that MLflow does not have yet.", OVERRIDES)
    config = _config(parser.parse_intermixed_args(arguments))
    root, tracking = user_path(config["output_dir"]), config["tracking"]
    if not root.is_dir():
        raise RequestError(f"There are no runs in {root}. Name their folder with output_dir=PATH.")
    experiment = tracking["experiment"] if tracking["experiment"] != TrackingConfig.experiment else None
    uploaded = failed = 0
    with interruptible():
        for result in sync(root, tracking["uri"], experiment, tracking["timeout_s"]):
            if result.problem:
                failed += 1
                print(f"error: {short_path(result.folder)}: {result.problem}", file=sys.stderr)
            else:
                uploaded += 1
                print(f"{short_path(result.folder)} is MLflow run {result.run_id}")
    print(f"Uploaded {uploaded}, still waiting {failed}." if uploaded or failed else "Nothing to upload.")
    return 1 if failed else 0


def ui_main(arguments: list[str]) -> int:
    parser = parser_for("ui", "Serve MLflow's UI for the store that runs go to, on this machine only.", OVERRIDES)
    parser.add_argument("--port", type=int, default=5000)
    flags = parser.parse_intermixed_args(arguments)
    config = _config(flags)
    uri = resolve_uri(config["tracking"]["uri"], config["output_dir"])
    shown = Secrets.found_in(config).mask_text(uri)
    if uri.startswith(("http", "databricks")):
        print(f"Runs go to a server with a UI of its own: {shown}")
        return 0
    if (database := sqlite_path(uri)) and not database.exists():
        raise RequestError(f"There is no MLflow database at {database}. Run `pipeline` first, or set output_dir.")
    try:
        socket.create_server((LOOPBACK, flags.port)).close()
    except (OSError, OverflowError) as error:
        raise RequestError(f"Port {flags.port} is not free. Pick another with --port.") from error
    print(f"MLflow for {shown}: http://{LOOPBACK}:{flags.port} (Ctrl-C stops it)", flush=True)
    command = [
        sys.executable,
        "-Pm",
        "mlflow",
        "server",
        "--host",
        LOOPBACK,
        "--port",
        str(flags.port),
        "--workers",
        "1",
    ]
    if root := artifact_root(uri):
        command += ["--artifacts-destination", str(root)]
    # In the environment, a database password stays out of the process list. The job runner is not needed to browse.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, {**os.environ, **settings})


def _config(flags: argparse.Namespace) -> dict[str, Any]:
    with Launch(flags.overrides, flags.config_dir, flags.config_name) as launch:
        return launch.config()
