"""sha256 of files, remembered for as long as a file is untouched."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pipeline.bundled import is_bundled
from pipeline.cache.store import cached_fact, key_of

# A file changed this recently could change again within the same timestamp.
SETTLED_AFTER_S = 2.0
WORTH_REMEMBERING_BYTES = 1 << 20


def file_digest(path: Path) -> str:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    stat = path.stat()
    if stat.st_size < WORTH_REMEMBERING_BYTES or time.time() - stat.st_ctime < SETTLED_AFTER_S:
        return compute()
    # ctime moves on every write, even when a tool restores mtime.
    identity = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return cached_fact(key_of("sha256", identity), compute)


def files_digest(files: Mapping[str, Path]) -> str:
    """One file's own sha256; for several, the sha256 of what `sha256sum` prints for them in name order."""
    if len(files) == 1:
        return file_digest(*files.values())
    listing = "".join(f"{file_digest(files[name])}  {name}\n" for name in sorted(files))
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def as_values(part: Any) -> Any:
    """`part` as plain data, for a key that must outlive our code: it names no class of ours, and no file's place."""
    if is_dataclass(part) and not isinstance(part, type) and is_bundled(type(part)):
        part = {field.name: getattr(part, field.name) for field in fields(part) if field.repr}
    if isinstance(part, Mapping):
        return {key: as_values(value) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return list(map(as_values, part))
    if isinstance(part, Path):
        return file_digest(part) if part.is_file() else str(part)
    # An array's repr leaves most of its values out.
    return part.tolist() if hasattr(part, "tolist") else part
