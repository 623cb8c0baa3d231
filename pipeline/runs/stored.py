"""Runs that have ended: found by folder, by our id or by MLflow's."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import RequestError
from pipeline.files import user_path
from pipeline.records.past import ID, checked
from pipeline.records.run import BEST_FILE, RunRecord, SweepRecord, find_records
from pipeline.runs.helpers import Helpers

log = logging.getLogger(__name__)


def runs_under(paths: Sequence[Path]) -> list[RunRecord]:
    """Each run once, oldest first, less those that a resumed sweep has replaced."""
    runs: dict[str, RunRecord] = {}
    for given in paths:
        if not given.exists():
            raise RequestError(f"There is no {given}. Name a run's folder, a sweep's, or one that holds them.")
        path = given.parent if given.name in (SweepRecord.FILE, BEST_FILE) else given
        files = [path] if path.is_file() else find_records(path)
        sweeps = _readable(SweepRecord, find_records(path, SweepRecord.FILE))
        replaced = {our_id for sweep in sweeps for our_id in sweep.superseded}
        found = [_load(RunRecord, files[0])] if len(files) == 1 else _readable(RunRecord, files)
        if not found:
            raise RequestError(f"{path} holds no runs. Name a run's folder, a sweep's, or one that holds them.")
        runs |= {run.id: run for run in found if run.id not in replaced}
    return sorted(runs.values(), key=lambda run: run.started)


@contextmanager
def runs_named(reference: str, config: dict[str, Any], helpers: Helpers) -> Iterator[list[RunRecord]]:
    """The runs of a folder or an id, which `config` says where to find. Downloads last until the block ends."""
    root, path = user_path(config["output_dir"]), user_path(reference)
    if not path.exists() and ID.fullmatch(reference):
        if not (folder := _folder_with(reference, root)):
            with tempfile.TemporaryDirectory() as scratch:
                helpers.call("pipeline.tracking.download:download_runs", config, reference, Path(scratch))
                yield runs_under([Path(scratch)])
            return
        path = folder
    elif not path.exists():
        raise RequestError(f"'{reference}' is neither a folder nor an id. Give a run's folder, id or MLflow id.")
    yield runs_under([path])


def winner_in(folder: Path) -> str | None:
    """The id of the run that won a tuning, which the first line of its best.yaml names."""
    file = folder / BEST_FILE
    found = re.search(rb"confirmed by run (\w+)", file.read_bytes()) if file.is_file() else None
    return found[1].decode() if found else None


def _folder_with(reference: str, root: Path) -> Path | None:
    for kind in (SweepRecord, RunRecord):
        for folder in find_records(root, kind.FILE):
            with suppress(RequestError):
                record = kind.load(folder)
                if reference in (record.id, record.run_id):
                    return folder
    return None


def _load(kind: type[RunRecord], place: Path) -> RunRecord:
    return checked(kind.load(place), str(place))


def _readable(kind: type[Any], folders: Sequence[Path]) -> list[Any]:
    """The records that can be read, since one damaged record among many should not hide the rest."""
    records = []
    for folder in folders:
        try:
            records.append(_load(kind, folder))
        except RequestError as error:
            log.warning("warning: Left out: %s", error)
    return records
