"""A job's output as a folder. New parts wait in a hidden one, so the old output stays whole until all are there."""

import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pipeline.bundled import is_bundled
from pipeline.config.schema import PredictConfig
from pipeline.data.dataset import Dataset
from pipeline.data.listing import some_of
from pipeline.data.objects import check_writable
from pipeline.errors import RequestError, RunError
from pipeline.files import is_uri, user_path
from pipeline.jobs.predict.output import REPLACED_FOLDER, already_exists
from pipeline.jobs.predict.parts.place import Place
from pipeline.jobs.predict.row_index import local_file
from pipeline.records.parts import MARKER, PART_NAME, Marker, PartFile
from pipeline.tasks.base import Task

log = logging.getLogger(__name__)

#: Hidden, so that programs which read a folder of Parquet files pass over them.
INDEXES, WAITING = ".rows", ".partial"
#: Among a job's waiting parts, once it has begun to replace the output.
PUBLISHING = "publishing"
ONE_FILE = "End job.output with .parquet, .jsonl or .csv."


@dataclass(frozen=True)
class OutputFolder:
    job: PredictConfig
    run_folder: Path

    @property
    def place(self) -> Path | str:
        assert self.job.output
        return self.job.output.rstrip("/") if is_uri(self.job.output) else user_path(self.job.output)

    @property
    def root(self) -> Place:
        return Place(self.place)

    def check(self, data: Dataset) -> None:
        """Refuse an output that cannot or must not be written."""
        place = self.place
        if data.group_column:
            raise RequestError(f"A group's ranks need all of its rows, which parts would split. {ONE_FILE}")
        if self._holds(data):
            raise RequestError(f"job.output {place} holds the input. Choose another folder.")
        if not data.is_one_file and data.is_beside((self.root / MARKER).where):
            raise RequestError(f"job.output {place} lies among the input, and would be read next time. Move it.")
        if isinstance(place, Path) and place.exists() and not place.is_dir():
            raise RequestError(f"job.output {place} is a file, but a final / or no suffix names a folder. Change it.")
        if isinstance(place, str):
            check_writable(f"{place}/{WAITING}/probe")
        else:
            try:
                nearest = next(folder for folder in (place, *place.parents) if folder.exists())
                tempfile.TemporaryFile(dir=nearest).close()
            except OSError as error:
                raise RequestError(f"Cannot write to {place}: {error.strerror}. Change job.output.") from error
        self.refuse_to_replace()

    def check_task(self, task: Task) -> None:
        if task.file_column:
            raise RequestError(f"The task {task.name} writes a file for each row, beside one table. {ONE_FILE}")
        if not is_bundled(type(task).final_columns):
            raise RequestError(f"The final_columns of {task.name} need all rows, which parts would split. {ONE_FILE}")

    def refuse_to_replace(self, waiting: str | None = None) -> None:
        """`waiting` is the folder of this job's waiting parts, once that is known."""
        found = self.root.sizes()
        visible = {name for name in found if not name.startswith(".")}
        if others := sorted(name for name in visible - {MARKER} if not PART_NAME.fullmatch(name)):
            raise RequestError(
                f"job.output {self.place} is a folder that holds other files: {some_of(others[:3])}. Name a new or "
                "empty folder, or a file that ends with .parquet, .jsonl or .csv."
            )
        # A job that was ended while it moved its parts in has left some, and no marker.
        is_unfinished = MARKER not in found and self._was_publishing(waiting)
        if visible and not (self.job.overwrite or self.job.update or is_unfinished):
            raise already_exists(self.place)

    def marker(self) -> Marker | None:
        return marker_in(self.root)

    def keep_copies(self, names: list[str], scratch: Path) -> None:
        """An update is about to delete these parts, which are not as a job wrote them."""
        (kept := self.run_folder / REPLACED_FOLDER).mkdir(exist_ok=True)
        for name in names:
            shutil.copy2(local_file(self.place, name, scratch), kept)
        log.warning(
            "Nothing is reused from %s of %s: %s. Copies are kept in %s.",
            *(some_of(names), self.place, "edited since" if self.marker() else f"{MARKER} is gone or damaged", kept),
        )

    def publish(self, marker: Marker, waiting: str, scratch: Path) -> None:
        """Replace what the folder holds by the marker's parts, which are in `waiting` unless they were moved before."""
        self.refuse_to_replace(waiting)
        root, indexes = self.root, self.root / INDEXES
        new, present, indexed = (root / waiting).sizes(), root.sizes(), indexes.sizes()
        for part in marker.parts:
            if new.get(part.name, present.get(part.name)) != part.size:
                raise RunError(f"{root / waiting / part.name} was deleted or changed. Run the same command again.")
        (root / waiting / PUBLISHING).write(b"", scratch)
        root.delete([MARKER] * (MARKER in present))
        targets = {part.name: part.name for part in marker.parts}
        targets |= {part.index_name: f"{INDEXES}/{part.index_name}" for part in marker.parts}
        root.move({f"{waiting}/{name}": target for name, target in targets.items() if name in new})
        root.delete(name for name in present if PART_NAME.fullmatch(name) and name not in targets)
        indexes.delete(name for name, size in indexed.items() if name not in targets and size is not None)
        (root / MARKER).write(marker.content(), scratch)
        (root / WAITING).remove()

    def _holds(self, data: Dataset) -> bool:
        if isinstance(place := self.place, str):
            return any(uri.startswith(f"{place}/") for uri in data.objects)
        folder, paths = place.resolve(), [data.selection.root, *(data.files if place.exists() else ())]
        return any(path.resolve().is_relative_to(folder) for path in paths)

    def _was_publishing(self, waiting: str | None) -> bool:
        jobs = [waiting] if waiting else [f"{WAITING}/{name}" for name in (self.root / WAITING).sizes()]
        return any((self.root / job / PUBLISHING).exists() for job in jobs)


def marker_in(root: Place) -> Marker | None:
    return Marker.read(*root.contents([MARKER])) if (root / MARKER).exists() else None


def intact_parts(root: Place, marker: Marker) -> list[PartFile]:
    sizes = root.sizes()
    present = (part for part in marker.parts if sizes.get(part.name) == part.size)
    return [part for part in present if not (root / part.name).is_damaged(part.sha256)]


def is_whole(root: Place) -> bool:
    return (marker := marker_in(root)) is not None and intact_parts(root, marker) == marker.parts
