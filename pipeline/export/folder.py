"""The folder of an exported model, which appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import RequestError
from pipeline.files import explaining_full_disk

DATA, CODE, ORIGIN = "data", "code", "run.json"
LOADER = "pipeline_loader"


@dataclass(frozen=True)
class Saved:
    """What a folder was found to hold."""

    inputs: list[str]
    results: list[str]
    #: The task, engine, device and precision.
    settings: dict[str, str]
    size_bytes: int


def check_target(target: Path, overwrite: bool) -> None:
    if Path.cwd().is_relative_to(target):
        raise RequestError(f"The working folder is in {target}, so that cannot be replaced. Name a new folder in --to.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not (target / CODE / f"{LOADER}.py").is_file():
        raise RequestError(f"{target} exists, and is no exported model, so it is never replaced. Name a new folder.")
    if not overwrite:
        raise RequestError(f"{target} already holds an exported model. Add --overwrite, or name a new folder.")


@contextmanager
def drafting(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a draft, in a scratch folder of its own. It takes the target's place if the block ends well."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".export.", dir=target.parent)
    except OSError as error:
        raise RequestError(f"Cannot write to {target.parent}: {error.strerror}. Change --to.") from error
    with scratch, explaining_full_disk(target.parent, "Free some space, or change --to."):
        draft, former = Path(scratch.name, "model"), Path(scratch.name, "former")
        yield draft
        # A build takes minutes, in which another command may have written there.
        check_target(target, overwrite)
        try:
            if overwrite and target.exists():
                target.rename(former)
            draft.rename(target)
        finally:
            if former.exists() and not target.exists():
                former.rename(target)
