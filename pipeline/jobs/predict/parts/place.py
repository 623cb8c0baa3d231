"""A folder on a disk or a prefix in an object store, behind the few operations that parts need."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs

from pipeline.cache.digest import file_digest
from pipeline.data.objects import in_parallel, opened_anywhere, upload
from pipeline.files import replacing


@dataclass(frozen=True)
class Place:
    #: As a string, it is a URI.
    where: Path | str

    def __truediv__(self, name: str) -> "Place":
        return Place(self.where / name if isinstance(self.where, Path) else f"{self.where}/{name}")

    def __str__(self) -> str:
        return str(self.where)

    def sizes(self) -> dict[str, int | None]:
        """What lies directly in it. A folder has no size."""
        with opened_anywhere(self.where) as (store, path):
            return {each.base_name: each.size for each in store.get_file_info(fs.FileSelector(path, True))}

    def exists(self) -> bool:
        with opened_anywhere(self.where) as (store, path):
            return bool(store.get_file_info(path).type != fs.FileType.NotFound)

    def is_damaged(self, sha256: str) -> bool:
        """Whether the file is there with other content. A store guards its objects itself."""
        return isinstance(self.where, Path) and self.where.is_file() and file_digest(self.where) != sha256

    def contents(self, names: Iterable[str]) -> list[bytes]:
        with opened_anywhere(self.where) as (store, path):

            def read(name: str) -> bytes:
                with store.open_input_file(f"{path}/{name}") as file:
                    return bytes(file.read())

            return in_parallel(read, list(names))

    def write(self, content: bytes, scratch: Path) -> None:
        (draft := scratch / "draft").write_bytes(content)
        self.put(draft)

    def put(self, file: Path) -> None:
        """Copy the file here, where it appears whole or not at all."""
        if isinstance(self.where, str):
            upload(file, self.where)
            return
        self.where.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.where) as draft:
            shutil.copyfile(file, draft)

    def move(self, names: dict[str, str]) -> None:
        """Give files within it other names."""
        with opened_anywhere(self.where) as (store, path):

            def move(name: str) -> None:
                source, target = f"{path}/{name}", f"{path}/{names[name]}"
                if isinstance(self.where, Path):
                    Path(target).parent.mkdir(exist_ok=True)
                try:
                    store.move(source, target)
                except NotImplementedError:
                    # Only an Azure account with a hierarchical namespace can rename.
                    store.copy_file(source, target)

            in_parallel(move, list(names))

    def delete(self, names: Iterable[str]) -> None:
        with opened_anywhere(self.where) as (store, path):
            in_parallel(lambda name: store.delete_file(f"{path}/{name}"), list(names))

    def remove(self) -> None:
        """Delete it with all that it holds. What cannot be deleted only takes room."""
        with opened_anywhere(self.where) as (store, path), suppress(OSError):
            store.delete_dir(path)
