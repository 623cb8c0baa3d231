"""File helpers that every stored format shares."""

import errno
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import DiskFullError, RequestError, brief

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path made absolute, with symlinks kept: a linked model's side files lie beside the link."""
    return Path(str(path)).expanduser().absolute()


def is_uri(place: object) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", str(place)) is not None


@contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yield a draft that becomes `path` in one step, so no reader sees half a file."""
    draft = (drafts or path.parent) / f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    except OSError as error:
        # A failed write, unlike a failed open, names no file.
        if error.errno in DISK_FULL and error.filename is None:
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def explaining_full_disk(folder: Path, remedy: str) -> Iterator[None]:
    """Name the folder when writing there fails for lack of room, however the library that wrote has worded it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskFullError) or not _is_for_lack_of_room(error, folder):
            raise
        raise DiskFullError(f"The disk that holds {folder} is full. {remedy}") from error


def _is_for_lack_of_room(error: BaseException | None, folder: Path) -> bool:
    with suppress(OSError):
        if (space := os.statvfs(folder)).f_blocks and not space.f_bavail:
            return True
    while error is not None:
        if any(os.strerror(code) in str(error) for code in DISK_FULL):
            file = getattr(error, "filename", None)
            return not isinstance(file, str) or user_path(file).is_relative_to(folder)
        error = error.__cause__ or error.__context__
    return False


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path, as_mapping: type[dict[str, Any]] | None = None) -> Any:
    try:
        return json.loads(path.read_bytes(), object_hook=as_mapping)
    except (OSError, ValueError, RecursionError) as error:
        raise RequestError(f"Cannot read {path} as JSON: {brief(error)}. Restore the file.") from error


def read_json_if_present(path: Path) -> Any:
    return read_json(path) if path.is_file() else {}
