"""A frozen folder's format number, and the checksums of its files."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.errors import RequestError, UnsupportedError, brief
from pipeline.files import write_json
from pipeline.frozen.codec import inside
from pipeline.models.layout import FROZEN_MANIFEST

FORMAT = 1
EXAMPLE_FILE = "example.arrow"
CHUNK_BYTES = 1 << 20
COPY_AGAIN = "Copy the whole folder again, or export the run again."


def write_manifest(folder: Path, summary: dict[str, Any]) -> None:
    found = sorted(file for file in folder.rglob("*") if file.is_file())
    files = {file.relative_to(folder).as_posix(): _checksum(file) for file in found}
    write_json(folder / FROZEN_MANIFEST, {"format": FORMAT, **summary, "files": files})


def read_manifest(folder: Path) -> dict[str, Any]:
    with reading(file := folder / FROZEN_MANIFEST):
        manifest: dict[str, Any] = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT:
            raise UnsupportedError(
                f"{folder} has format {manifest['format']}, and this version reads up to {FORMAT}. "
                "Upgrade inference-pipeline."
            )
    return manifest


def read_example(folder: Path) -> pa.Table:
    with reading(file := folder / EXAMPLE_FILE):
        return pa.ipc.open_stream(file.read_bytes()).read_all()


def check_files(folder: Path) -> None:
    """Refuse a folder with a file that is missing or altered. A changed weight may spare the examples."""
    with reading(folder / FROZEN_MANIFEST):
        files = {inside(folder, name): stored for name, stored in read_manifest(folder)["files"].items()}
    for file, stored in files.items():
        with reading(file):
            if _checksum(file) != stored:
                raise ValueError("it is not as it was exported")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot read the exported model's {file}: {error.strerror}. {COPY_AGAIN}") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error)
        raise RequestError(f"The exported model's {file} is damaged: {cause}. {COPY_AGAIN}") from error


def _checksum(file: Path) -> dict[str, int]:
    """CRC-32 finds damage, and is several times quicker than sha256. Every load waits for it."""
    size = crc = 0
    with file.open("rb", buffering=0) as opened:
        while chunk := opened.read(CHUNK_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}
