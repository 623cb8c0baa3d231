"""Inputs and outputs in an object store, through Arrow's file systems."""

import fnmatch
import logging
import posixpath
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
from pyarrow import fs

from pipeline.cache.store import cached_folder, key_of
from pipeline.data.rows import in_windows
from pipeline.errors import PipelineError, RequestError, RunError, brief
from pipeline.files import is_uri, replacing

log = logging.getLogger(__name__)

SCHEMES = ("s3", "gs", "abfs")
OBJECT = re.compile(rf"((?:{'|'.join(SCHEMES)})://[\w.@-]+)/([^\0]+)", re.ASCII)
LONGEST_KEY_BYTES = 1024
CHECK_ACCESS = "Check the bucket's name, the credentials and the endpoint."
WILDCARD = re.compile(r"[*?\[]")
# A store gives times in whole seconds, so an object this new could change again unseen.
SETTLED_AFTER_S = 5
# A small object's time is nearly all waiting.
REQUESTS_AT_ONCE = 16


def exists(uri: str) -> bool:
    with opened(uri) as (store, path):
        return bool(store.get_file_info(path).type != fs.FileType.NotFound)


def check_writable(uri: str) -> None:
    """Write and delete an empty object, so that a refusal comes now and not after the last row."""
    with opened(uri, "write to") as (store, path):
        probe = f"{path}.{uuid.uuid4().hex[:8]}.probe"
        store.open_output_stream(probe).close()
        try:
            # Arrow then leaves a marker for the prefix, as it does for any folder.
            store.delete_file(probe)
        except OSError:
            log.warning("Cannot delete the empty object %s, which showed that the bucket can be written.", probe)


def upload(file: Path, uri: str) -> None:
    """Copy the file to the store, where it appears whole or not at all."""
    advice = "Finished rows are kept: run the same command again."
    with opened(uri, "write to", RunError, advice) as (store, path):
        copy_to = partial(
            fs.copy_files, str(file), source_filesystem=fs.LocalFileSystem(), destination_filesystem=store
        )
        if not uri.startswith("abfs:"):
            copy_to(path)
            return
        # Arrow empties an Azure blob when it opens it, so the bytes go to a hidden one first.
        draft = posixpath.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.tmp")
        try:
            copy_to(draft)
            try:
                store.move(draft, path)
            except NotImplementedError:
                # Only an account with a hierarchical namespace can rename.
                store.copy_file(draft, path)
        finally:
            with suppress(OSError):
                store.delete_file(draft)


def download_if_there(uri: str, file: Path) -> None:
    if exists(uri):
        file.parent.mkdir(parents=True, exist_ok=True)
        with opened(uri) as (store, path), replacing(file) as draft:
            _fetch(store, path, draft)


def download_all(prefix: str, names: Sequence[str], folder: Path) -> None:
    with opened(prefix) as (store, path):
        in_parallel(lambda name: _fetch(store, f"{path}/{name}", folder / name), names)


def _fetch(store: Any, path: str, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    fs.copy_files(path, str(copy), source_filesystem=store, destination_filesystem=fs.LocalFileSystem())


def opened_anywhere(place: Path | str) -> AbstractContextManager[tuple[Any, str]]:
    """As `opened`, for a job's own files, which may as well be on this machine."""
    if is_uri(place):
        return opened(str(place), "use", RunError, "Finished rows are kept: run the same command again.")
    return nullcontext((fs.LocalFileSystem(), str(place)))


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
    """The store and the path in it. A key is taken as it is typed, with no percent-encoding."""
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


class ObjectListing:
    """The objects that a URI names: one, or those under a prefix or a glob."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        with opened(uri) as (self._store, path):
            named = self._store.get_file_info(path)
            self.is_one_file = bool(named.is_file)
            root, pattern, self.found = _listed(self._store, path, named)
        #: The URI of the prefix that the names start from.
        self.origin = uri.rstrip("/").rsplit("/", len(PurePosixPath(path).relative_to(root).parts))[0]
        matching = sorted(name for name in self.found if self.is_one_file or _matches(name.parts, pattern))
        if not matching:
            raise RequestError(f"data.path {uri} does not exist. Check the path.")
        # Hidden names are passed over, as in a folder. That also keeps a key with `..` inside the cache.
        is_hidden = {name: not self.is_one_file and any(p.startswith(".") for p in name.parts) for name in matching}
        self.names = [name for name in matching if not is_hidden[name]]
        self.hidden = [name for name in matching if is_hidden[name]]

    def download(self, names: Iterable[PurePosixPath]) -> Path:
        """A folder in the cache that holds these objects. The data is read more than once."""
        return _downloaded(self._uri, {str(name): (self._store, self.found[name]) for name in names})


def local_copies(uris: Iterable[str]) -> Path:
    """A folder in the cache that holds each of these objects that exists, as its `copy_name`."""
    buckets, found = defaultdict(list), dict[str, tuple[Any, Any]]()
    for uri in uris:
        buckets["/".join(uri.split("/")[:3])].append(uri)
    for bucket, members in buckets.items():
        with opened(bucket) as (store, root):
            infos = in_parallel(store.get_file_info, [root + uri.removeprefix(bucket) for uri in members])
        found |= {copy_name(uri): (store, info) for uri, info in zip(members, infos, strict=True) if info.is_file}
    return _downloaded(f"the files named in {', '.join(sorted(buckets))}", found)


def copy_name(uri: str) -> str:
    """A file name for the object's copy, since not every key can be one."""
    return key_of(uri)[:32]


def _downloaded(what: str, objects: Mapping[str, tuple[Any, Any]]) -> Path:
    """The folder of copies. `objects` has the store and the listing of each, by the name that its copy gets."""

    def fill(folder: Path) -> None:
        def fetch(name: str) -> None:
            store, info = objects[name]
            _fetch(store, info.path, folder / "objects" / name)

        log.info("downloading %s", what)
        with explained(what):
            in_parallel(fetch, list(objects))

    stamps = sorted((name, info.size, info.mtime_ns) for name, (_, info) in objects.items())
    is_settled = all(time.time() - (stamp or 0) / 1e9 > SETTLED_AFTER_S for _, _, stamp in stamps)
    return cached_folder("downloads", key_of(what, stamps, is_settled or uuid.uuid4()), fill)[0] / "objects"


def in_parallel(request: Callable[[str], Any], names: Sequence[str]) -> list[Any]:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return [result for window in in_windows(names, len) for result in pool.map(request, window)]


def _listed(store: Any, path: str, named: Any) -> tuple[PurePosixPath, Sequence[str], dict[PurePosixPath, Any]]:
    """The prefix above any wildcard, the pattern below it, and every object that may match."""
    if named.is_file:
        return PurePosixPath(path).parent, (), {PurePosixPath(named.base_name): named}
    wildcard = None if named.type == fs.FileType.Directory else WILDCARD.search(path)
    root = PurePosixPath(path[: wildcard.start()].rpartition("/")[0] if wildcard else path)
    pattern = PurePosixPath(path).relative_to(root).parts if wildcard else ("**",)
    selector = fs.FileSelector(str(root), allow_not_found=True, recursive=len(pattern) > 1 or "**" in pattern)
    infos = (info for info in store.get_file_info(selector) if info.is_file)
    return root, pattern, {PurePosixPath(info.path).relative_to(root): info for info in infos}


def _matches(name: Sequence[str], pattern: Sequence[str]) -> bool:
    if not name or not pattern:
        return not name and not pattern
    if pattern[0] == "**":
        return any(_matches(name[start:], pattern[1:]) for start in range(len(name) + 1))
    return fnmatch.fnmatchcase(name[0], pattern[0]) and _matches(name[1:], pattern[1:])
