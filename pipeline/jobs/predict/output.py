"""A job's output: a file, or an object in a store. It is replaced in one step, with its index."""

import logging
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow as pa

from pipeline.cache.store import cache_folder, key_of
from pipeline.config.schema import PredictConfig
from pipeline.data.dataset import Dataset
from pipeline.data.objects import check_writable, exists, upload
from pipeline.data.own_outputs import mark_of, write_mark
from pipeline.data.subtitles import is_subtitles
from pipeline.data.writers import Output, writer_for
from pipeline.errors import RequestError
from pipeline.files import is_uri, replacing, user_path
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.row_index import (
    NoIndexError,
    StoredResults,
    index_beside,
    local_file,
    prune_index,
    read_index,
    write_index,
)
from pipeline.records.run import PREDICTIONS_NAME

log = logging.getLogger(__name__)

#: In the run's folder. Hidden, so that it is not sent to a tracking server.
REPLACED_FOLDER = ".replaced"


def already_exists(place: Path | str) -> RequestError:
    return RequestError(
        f"{place} already exists. Choose another job.output, or set job.overwrite=true; job.update=true "
        "also keeps the results that still hold."
    )


@dataclass(frozen=True)
class OutputFile:
    job: PredictConfig
    run_folder: Path
    threads: int | None = None

    @property
    def place(self) -> Path | str:
        """As a string, it is a URI."""
        if self.job.output and is_uri(self.job.output):
            return self.job.output
        return user_path(self.job.output) if self.job.output else self.run_folder / PREDICTIONS_NAME

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.place).suffix.lower()

    @property
    def may_replace(self) -> bool:
        return self.job.overwrite or self.job.update

    def check(self, data: Dataset) -> None:
        """Refuse an output that cannot or must not be written."""
        if self.job.update and not self.job.output:
            raise RequestError("job.update=true brings a file up to date. Name it in job.output.")
        writer_for(Path(output := self.place))
        if is_subtitles(output) and data.rows > 1:
            raise RequestError(
                f"{Path(output).name} would hold the subtitles of one recording, and {data.path} has {data.rows:,} "
                "rows. Name one file in data.path, or end job.output with .jsonl and set task.timestamps=true."
            )
        is_local = isinstance(output, Path) and output.exists()
        if output == data.path or (is_local and any(map(Path(output).samefile, data.files))):
            raise RequestError(f"job.output {output} is the input. Choose another name.")
        if isinstance(output, Path) and output.is_dir():
            raise RequestError(f"job.output {output} is a folder. Name a file, or end it with / to write parts.")
        self.refuse_to_replace()
        if isinstance(output, str):
            if output in data.objects:
                raise RequestError(f"job.output {output} is part of the input. Choose another name.")
            check_writable(output)
            return
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output.parent).close()
        except OSError as error:
            raise RequestError(f"Cannot write to {output.parent}: {error.strerror}. Change job.output.") from error

    def refuse_to_replace(self) -> None:
        is_there = os.path.lexists if isinstance(self.place, Path) else exists
        if not self.may_replace and is_there(str(self.place)):
            raise already_exists(self.place)

    def earlier(self, home: Path, is_first_look: bool = True) -> dict[str, StoredResults]:
        """For an update, the results that the output has, by step. A chain looks once for each of its own."""
        if not self.job.update:
            return {}
        scratch = home / "earlier"
        if is_first_look:
            shutil.rmtree(scratch, ignore_errors=True)
        if not (output := local_file(*posixpath.split(self.place), scratch)).is_file():
            return {}
        try:
            return read_index(
                output, [index_beside(self.place), self._index_in_cache, index_beside(output.resolve())], scratch
            )
        except NoIndexError as reason:
            if is_first_look:
                (kept := self.run_folder / REPLACED_FOLDER).mkdir(exist_ok=True)
                copy = shutil.copy2(output, kept)
                log.warning("Nothing is reused from %s: %s. A copy of it is kept as %s.", self.place, reason, copy)
            return {}

    def publish(
        self,
        data: Dataset,
        tables: Callable[[], Iterator[pa.Table]],
        results: list[str],
        parts: Mapping[str, StoredResults],
        journals: Sequence[Journal],
        home: Path,
        timed: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> str:
        """Write the output, and return its sha256. The files of `parts` must be whole once `tables` has been read."""
        place, index, kept = self.place, self._index, set[str]()
        local = place if isinstance(place, Path) else home / f"output{self.suffix}"
        with ExitStack() as when_written:
            with replacing(local, drafts=home) as draft:
                output = Output(tables, data.rows, results, self.job.escape_formulas, timed, self.threads)
                digest = writer_for(local)(draft, output)
                data.check_unchanged()
                self.refuse_to_replace()
                for journal in journals:
                    when_written.enter_context(journal.publishing(self.may_replace))
                if index:
                    kept = self._write_index(index, digest, parts, home)
                if needs_mark := data.is_beside(place):
                    write_mark(local, digest)
            if isinstance(place, str):
                if needs_mark:
                    prefix, name = posixpath.split(place)
                    upload(mark_of(local), f"{prefix}/{mark_of(PurePosixPath(name))}")
                upload(local, place)
        if index:
            prune_index(index, kept)
        if index != self._index_in_cache:
            shutil.rmtree(self._index_in_cache, ignore_errors=True)
        return digest

    def _write_index(self, index: Path | str, digest: str, parts: Mapping[str, StoredResults], home: Path) -> set[str]:
        try:
            return write_index(index, digest, parts, home)
        except OSError as error:
            if self.job.update:
                raise
            log.warning(
                "Cannot write to %s: %s. A later job.update=true will compute every row.", index, error.strerror
            )
            return set()

    @property
    def _index(self) -> Path | str | None:
        """Only an update leaves anything beside the output. Any other job's index goes in the cache."""
        beside = index_beside(self.place)
        if self.job.update or (isinstance(beside, Path) and beside.is_dir()):
            return beside
        return self._index_in_cache if self.job.output else None

    @property
    def _index_in_cache(self) -> Path:
        place = self.place
        return cache_folder() / "indexes" / key_of(os.path.normpath(place) if isinstance(place, Path) else place)[:32]
