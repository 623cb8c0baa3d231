"""Inputs and outputs in an object store, through Arrow's file systems."""

import logging
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from pipeline.errors import PipelineError, RequestError, RunError, brief
from pipeline.files import is_uri

log = logging.getLogger(__name__)

SCHEMES = ("s3", "gs", "abfs")
OBJECT = re.compile(rf"((?:{'|'.join(SCHEMES)})://[\w.@-]+)/([^\0]+)", re.ASCII)
LONGEST_KEY_BYTES = 1024
CHECK_ACCESS = "Check the bucket's name, the credentials and the endpoint."


def exists(uri: str) -> bool:
    with opened(uri) as (store, path):
        return bool(store.get_file_info(path).type != fs.FileType.NotFound)


def check_writable(uri: str) -> None:
    """Better now than after the last row."""
    with opened(uri, "write to") as (store, path):
        probe = f"{path}.{uuid.uuid4().hex[:8]}.probe"
        store.open_output_stream(probe).close()
        try:
            # Arrow then leaves a marker for the prefix, as it does for any folder.
            store.delete_file(probe)
        except OSError:
            log.warning("Cannot delete the empty object %s, which showed that the bucket can be written.", probe)


def upload(file: Path, uri: str) -> None:
    """The object appears whole or not at all."""
    advice = "Finished rows are kept: run the same command again."
    with opened(uri, "write to", RunError, advice) as (store, path):
        fs.copy_files(str(file), path, source_filesystem=fs.LocalFileSystem(), destination_filesystem=store)


def object_named(name: str, origin: str | None) -> str | None:
    """The URI that a table's cell stands for, if any. `origin` is the prefix that holds the table."""
    is_relative = origin and not is_uri(name) and not name.startswith("/")
    if not (match := OBJECT.fullmatch(f"{origin}/{name}" if is_relative else name)):
        return None
    key = posixpath.normpath(match[2].lstrip("/"))
    is_key = key.partition("/")[0] not in (".", "..") and len(key.encode(errors="replace")) <= LONGEST_KEY_BYTES
    return f"{match[1]}/{key}" if is_key else None


@contextmanager
def opened(
    uri: str, verb: str = "read", kind: type[PipelineError] = RequestError, advice: str = CHECK_ACCESS
) -> Iterator[tuple[Any, str]]:
    """A key is taken as it is typed, with no percent-encoding."""
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    if scheme not in SCHEMES:
        raise RequestError(f"{uri} is in no object store that is known here. Use {', '.join(SCHEMES)} or a path.")
    if not bucket or ":" in bucket or "?" in bucket:
        raise RequestError(
            f"Write {uri} as {scheme}://BUCKET/KEY. Credentials and the endpoint come from the environment: "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, for S3."
        )
    with explained(uri, verb, kind, advice):
        store, root = fs.FileSystem.from_uri(f"{scheme}://{bucket}")
        yield store, f"{root}/{key}".rstrip("/")


@contextmanager
def explained(
    what: str, verb: str = "read", kind: type[PipelineError] = RequestError, advice: str = CHECK_ACCESS
) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise kind(f"Cannot {verb} {what}: {brief(error)}. {advice}") from error
