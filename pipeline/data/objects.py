"""Inputs and outputs in an object store, through Arrow's file systems."""

import fnmatch
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
from pyarrow import fs

from pipeline.cache.store import cached_folder, key_of
from pipeline.errors import PipelineError, RequestError, RunError, brief

log = logging.getLogger(__name__)

SCHEMES = ("s3", "gs", "abfs")
WILDCARD = re.compile(r"[*?\[]")
# A store gives times in whole seconds, so an object this new could change again unseen.
SETTLED_AFTER_S = 5
CHECK_ACCESS = "Check the bucket's name, the credentials and the endpoint."

Names = Sequence[PurePosixPath]


def exists(uri: str) -> bool:
    with _opened(uri) as (store, path):
        return bool(store.get_file_info(path).type != fs.FileType.NotFound)


def check_writable(uri: str) -> None:
    """Better now than after the last row."""
    with _opened(uri, "write to") as (store, path):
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
    with _opened(uri, "write to", RunError, advice) as (store, path):
        fs.copy_files(str(file), path, source_filesystem=fs.LocalFileSystem(), destination_filesystem=store)


def local_copy(uri: str, choose: Callable[[Names], Names]) -> Path:
    """An object, or those that `choose` takes of a prefix or a glob, in the cache. The data is read more than once."""
    with _opened(uri) as (store, path):
        named = store.get_file_info(path)
        found = {PurePosixPath(named.base_name): named} if named.is_file else _listed(store, path, named, choose)
        if not found:
            raise RequestError(f"data.path {uri} does not exist, or holds no data files. Check the path.")

        def fill(folder: Path) -> None:
            log.info("downloading %s", uri)
            for name, info in found.items():
                (copy := folder / "objects" / name).parent.mkdir(parents=True, exist_ok=True)
                fs.copy_files(
                    info.path, str(copy), source_filesystem=store, destination_filesystem=fs.LocalFileSystem()
                )

        stamps = [(str(name), info.size, info.mtime_ns) for name, info in sorted(found.items())]
        is_settled = all(time.time() - (stamp or 0) / 1e9 > SETTLED_AFTER_S for _, _, stamp in stamps)
        copies = cached_folder("downloads", key_of(uri, stamps, is_settled or uuid.uuid4()), fill)[0] / "objects"
    return copies / named.base_name if named.is_file else copies


def origins(uri: str, names: Sequence[str]) -> list[str]:
    """Where the files of a local copy may have come from, if `uri` is a prefix or a glob."""
    roots = {uri.rstrip("/"), *([WILDCARD.split(uri)[0].rpartition("/")[0]] if WILDCARD.search(uri) else [])}
    return [f"{root}/{name}" for root in roots for name in names]


def _listed(store: Any, path: str, named: Any, choose: Callable[[Names], Names]) -> dict[PurePosixPath, Any]:
    wildcard = None if named.type == fs.FileType.Directory else WILDCARD.search(path)
    root = PurePosixPath(path[: wildcard.start()].rpartition("/")[0] if wildcard else path)
    pattern = PurePosixPath(path).relative_to(root).parts if wildcard else ("**",)
    selector = fs.FileSelector(str(root), allow_not_found=True, recursive=len(pattern) > 1 or "**" in pattern)
    found = {PurePosixPath(info.path).relative_to(root): info for info in store.get_file_info(selector) if info.is_file}
    # Hidden names are passed over, as in a folder. That also keeps a key with `..` inside the cache.
    visible = (name for name in found if not any(part.startswith(".") for part in name.parts))
    return {name: found[name] for name in choose([name for name in visible if _matches(name.parts, pattern)])}


def _matches(name: Sequence[str], pattern: Sequence[str]) -> bool:
    if not name or not pattern:
        return not name and not pattern
    if pattern[0] == "**":
        return any(_matches(name[start:], pattern[1:]) for start in range(len(name) + 1))
    return fnmatch.fnmatchcase(name[0], pattern[0]) and _matches(name[1:], pattern[1:])


@contextmanager
def _opened(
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
    try:
        store, root = fs.FileSystem.from_uri(f"{scheme}://{bucket}")
        yield store, f"{root}/{key}".rstrip("/")
    except (OSError, pa.ArrowException) as error:
        raise kind(f"Cannot {verb} {uri}: {brief(error)}. {advice}") from error
