"""The saved rows of an interrupted update whose input has changed since, as it does from one night to the next."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.data.arrays import to_arrow
from pipeline.errors import RequestError
from pipeline.files import read_json, replacing, write_json
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.matching import KeyFile
from pipeline.jobs.predict.result_file import KEY, NUMBER, key_column
from pipeline.jobs.predict.settings import why_not_reusable

KEYS_NAME, SETTINGS_NAME = "keys", "settings.json"


@dataclass(frozen=True)
class Interrupted:
    journal: Journal

    @property
    def files(self) -> str | None:
        return self.journal.waiting_files

    def keyed(self) -> Iterator[pa.Table]:
        return self.tables()

    def tables(self) -> Iterator[pa.Table]:
        with (self.journal.folder / KEYS_NAME).open("rb") as file:
            for numbers, table in self.journal.succeeded():
                first, last = int(numbers[0]), int(numbers[-1])
                keys = KeyFile(file).read(first, last - first + 1)["key"][numbers - first]
                yield table.append_column(NUMBER, to_arrow(numbers.astype(np.int64))).append_column(
                    KEY, key_column(keys)
                )

    def delete(self) -> None:
        shutil.rmtree(self.journal.folder, ignore_errors=True)


def save_keys(journal: Journal, keys: KeyFile, settings: dict[str, str]) -> None:
    """Say what the journal's rows are known by, and what made their results."""
    if not (journal.folder / SETTINGS_NAME).exists():
        with replacing(journal.folder / KEYS_NAME) as draft, draft.open("wb") as file:
            keys.copy_to(file)
        write_json(journal.folder / SETTINGS_NAME, settings)


def interrupted_beside(journal: Journal, settings: dict[str, str], keep_nan: bool) -> list[Interrupted]:
    """The other journals of this output that have these settings."""
    found = []
    for other in journal.others():
        with suppress(RequestError):
            if not why_not_reusable(read_json(other.folder / SETTINGS_NAME), settings):
                other.recover(keep_failures=True, keep_nan=keep_nan)
                found.append(Interrupted(other))
    return found
