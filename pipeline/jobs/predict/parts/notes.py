"""The list of what is done: beside each waiting part lies a note, which only the command writes."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipeline.jobs.predict.parts.folder import INDEXES, WAITING
from pipeline.jobs.predict.parts.place import Place
from pipeline.records.answers import Answers
from pipeline.records.parts import PartFile

NOTES_FORMAT = 1
JOB_NAME = "job.json"


@dataclass(frozen=True)
class PartNote:
    """A part, and its share of what the record says of the whole output."""

    file: PartFile
    #: Its columns and their types, as text.
    columns: list[str]
    counts: dict[str, float]
    failures: list[dict[str, object]]
    labels: dict[str, int]
    answers: Answers


@dataclass(frozen=True)
class WaitingParts:
    """Those of one job: one model, input and config."""

    root: Place
    #: Of their folder, from the output's.
    path: str

    @classmethod
    def of_job(cls, root: Place, key: str, skips_errors: bool) -> "WaitingParts":
        # Parts that mark their failed rows have one column more.
        return cls(root, f"{WAITING}/v{NOTES_FORMAT}-{key[:32]}-{'skip' if skips_errors else 'fail'}")

    @property
    def place(self) -> Place:
        return self.root / self.path

    def others(self) -> Iterator["WaitingParts"]:
        for name, size in sorted((self.root / WAITING).sizes().items()):
            if size is None and name.startswith(f"v{NOTES_FORMAT}-") and f"{WAITING}/{name}" != self.path:
                yield WaitingParts(self.root, f"{WAITING}/{name}")

    def begin(self, key: str, settings: dict[str, str], scratch: Path) -> None:
        (self.place / JOB_NAME).write(json.dumps({"key": key, "settings": settings}).encode(), scratch)

    def job(self) -> dict[str, Any]:
        """What `begin` was told; nothing if that is lost."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(*self.place.contents([JOB_NAME]))) if (self.place / JOB_NAME).exists() else {}
        return {}

    def keep(self, note: PartNote, scratch: Path) -> None:
        (self.place / f"{note.file.name}.json").write(json.dumps(asdict(note)).encode(), scratch)

    def notes(self) -> list[PartNote]:
        """In the order of their rows, with no row twice. A part may have been moved to its place already."""
        waiting, found = self.place.sizes(), list[PartNote]()
        sizes = self.root.sizes() | (self.root / INDEXES).sizes() | waiting
        for content in self.place.contents(sorted(name for name in waiting if name.endswith(".parquet.json"))):
            with suppress(ValueError, LookupError, TypeError):
                stored = json.loads(content)
                note = PartNote(**stored | {"file": (file := PartFile.read(stored["file"]))})
                is_whole = sizes.get(file.name) == file.size and file.index_name in sizes
                is_whole = is_whole and self._is_intact(file, waiting)
                found += [note] * (is_whole and (not found or found[-1].file.stop <= file.start))
        return found

    def _is_intact(self, file: PartFile, waiting: Collection[str]) -> bool:
        for name, sha256, home in (
            (file.name, file.sha256, self.root),
            (file.index_name, file.index_sha256, self.root / INDEXES),
        ):
            if ((self.place if name in waiting else home) / name).is_damaged(sha256):
                return False
        return True
