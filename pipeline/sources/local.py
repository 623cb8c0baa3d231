"""Models already on this machine: files, a name in the cache, or bytes."""

import functools
import hashlib
import sys
from pathlib import Path

from pipeline.cache.store import cached_folder, key_of
from pipeline.config.schema import BufferConfig, CacheConfig, FilesConfig
from pipeline.errors import RequestError
from pipeline.files import user_path
from pipeline.models import named
from pipeline.models.layout import locate
from pipeline.models.model import Model
from pipeline.models.reader import read_model
from pipeline.sources.base import Preview, Source, exported, preview_of


class FilesSource(FilesConfig, Source):
    def load(self) -> Model:
        return self._exported() or self._read_screened(locate(self._paths()), self.trust)

    def preview(self) -> Preview | None:
        return None if self._exported() else preview_of(locate(self._paths()))

    def _exported(self) -> Model | None:
        return exported(paths[0], "files", paths[0].name) if len(paths := self._paths()) == 1 else None

    def _paths(self) -> list[Path]:
        return [user_path(path) for path in (self.path if isinstance(self.path, list | tuple) else [self.path])]


class CacheSource(CacheConfig, Source):
    def load(self) -> Model:
        return self._read_screened(named.get(self.name).layout(), self.trust, source="cache", name=self.name)

    def preview(self) -> Preview | None:
        return preview_of(named.get(self.name).layout(), self.name)


class BufferSource(BufferConfig, Source):
    def load(self) -> Model:
        return read_model(self.path or store_standard_input(), self.trust, source="buffer")


def store_buffer(content: bytes, settings: bytes | None = None) -> Path:
    """Store the bytes in the cache under their digest, since workers and engines open files.

    `settings` is the JSON file that goes with a Piper voice.
    """
    if not content:
        raise RequestError("The model buffer is empty. Pipe a model in: pipeline model=buffer < net.onnx")

    def fill(folder: Path) -> None:
        (folder / "buffer").write_bytes(content)
        if settings is not None:
            (folder / "buffer.json").write_bytes(settings)

    key = hashlib.sha256(content).hexdigest()
    key = key if settings is None else key_of(key, hashlib.sha256(settings).hexdigest())
    return cached_folder("buffers", key, fill)[0] / "buffer"


@functools.cache
def store_standard_input() -> Path:
    """Store standard input in the cache. It is read once, however many jobs of a sweep use it."""
    is_piped = hasattr(sys.stdin, "buffer") and not sys.stdin.isatty()
    return store_buffer(sys.stdin.buffer.read() if is_piped else b"")
