"""The folder that holds one output's unfinished work, and its lock."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline.cache.store import key_of
from pipeline.errors import RequestError
from pipeline.files import is_uri, user_path

# A killed job's workers need a moment to notice.
LOCK_WAIT_S = 5
LOCK_POLL_S = 0.05
LOCK_NAME = "lock"


def progress_folder(output: str | None, output_dir: Any, job_key: str) -> Path:
    if output and not is_uri(output):
        return (path := user_path(output)).with_name(f".{path.name}.partial")
    # With no job.output the file goes in the run's own folder, where a later run could not look.
    return user_path(output_dir) / ".partial" / (key_of(output) if output else job_key)[:32]


@contextmanager
def holding(home: Path, is_worth_keeping: Callable[[], bool]) -> Iterator[None]:
    """Have the folder alone, and delete it afterwards unless it holds saved rows."""
    with _locked(home):
        try:
            yield
        finally:
            if not is_worth_keeping():
                empty(home)
                # Last, since another job may move in once the lock is gone.
                (home / LOCK_NAME).unlink(missing_ok=True)
                with suppress(OSError):
                    home.rmdir()


def has_saved_rows(home: Path) -> bool:
    """Whether any journal in it has a chunk, be it a job's or a step's."""
    return any(home.glob("**/*.arrow"))


def empty(home: Path) -> None:
    """Delete all that is saved for this output. The lock stays until it is let go."""
    for entry in home.glob("*"):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name != LOCK_NAME:
            entry.unlink(missing_ok=True)


def _locked(home: Path) -> AbstractContextManager[object]:
    """Take the output's lock. A job that ends deletes it with its folder, so each try makes both anew."""
    deadline, path = time.monotonic() + LOCK_WAIT_S, home / LOCK_NAME
    while True:
        with suppress(Timeout, FileNotFoundError, FileExistsError):
            home.mkdir(parents=True, exist_ok=True)
            held = (lock := FileLock(path)).acquire(blocking=False)
            if path.exists():
                return held
            lock.release()
        if time.monotonic() > deadline:
            raise RequestError("Another job is writing the same output. Wait for it, or change job.output.")
        time.sleep(LOCK_POLL_S)
