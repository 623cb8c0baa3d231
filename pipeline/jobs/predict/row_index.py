"""What an update needs to know of an output: each row's key and results, and the settings that made them.

An index is a folder. `DIGEST.json` describes the output that has this sha256, so one that was edited has none, and the
old index and the new lie side by side until the output has been replaced.
"""

import json
import posixpath
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import fs

from pipeline.cache.digest import file_digest
from pipeline.data.arrays import is_list, taken, to_arrow
from pipeline.data.objects import download_if_there, opened_anywhere, upload
from pipeline.errors import RunError
from pipeline.files import is_uri, replacing, write_json
from pipeline.jobs.predict.result_file import KEY, NUMBER, Cursor, numbers_of, tables_of

INDEX_FORMAT = 1
#: The name under which a job with no steps is filed.
WHOLE_JOB = ""
BLOCK_BYTES = 8 << 20


class NoIndexError(Exception):
    """Says, of the output, why none of its results can be used."""


@dataclass(frozen=True)
class StoredResults:
    """Those of one job, or of one step."""

    #: A result file.
    file: Path
    settings: dict[str, str]
    #: The columns that are only in the output, each with its name there.
    in_output: dict[str, str] = field(default_factory=dict)
    output: Path | None = None
    #: The folder of the rows' own files, if it is not the job's.
    files: str | None = None
    #: What the int8 search chose, for the next update to try first.
    int8: dict[str, Any] | None = None
    #: The number of the first row in `output`, if that is one of several parts.
    first: int = 0

    def keyed(self) -> Iterator[pa.Table]:
        return tables_of(self.file, [NUMBER, KEY])

    def tables(self) -> Iterator[pa.Table]:
        if not self.in_output:
            yield from tables_of(self.file)
            return
        assert self.output is not None
        cursor, start = Cursor(self.file), self.first
        for block in _read_back(self.output, list(self.in_output.values())):
            if len(table := cursor.until(start + len(block))):
                picked = taken(block, numbers_of(table) - start)
                for name, theirs in self.in_output.items():
                    table = table.set_column(
                        table.column_names.index(name), name, picked[theirs].cast(table[name].type)
                    )
                yield table
            start += len(block)


def left_to_output(suffix: str, schema: pa.Schema, names: Mapping[str, str]) -> dict[str, str]:
    """Those of the columns that are too large to keep twice, if this format gives them back bit for bit."""

    def is_array(kind: pa.DataType) -> bool:
        return is_list(kind) and (pa.types.is_floating(kind.value_type) or is_array(kind.value_type))

    is_exact = suffix.lower() in (".parquet", ".npy")
    return {name: theirs for name, theirs in names.items() if is_exact and is_array(schema.field(name).type)}


def index_beside(output: Path | str) -> Path | str:
    if isinstance(output, Path):
        return output.with_name(f".{output.name}.rows")
    prefix, name = posixpath.split(output)
    return f"{prefix}/.{name}.rows"


def write_index(folder: Path | str, output_sha256: str, parts: Mapping[str, StoredResults], scratch: Path) -> set[str]:
    """Move the parts' files into the index, and return the names of all that belongs to this output."""
    files, steps = {}, {}
    for name, part in parts.items():
        files[stored := f"{file_digest(part.file)}.arrows"] = part.file
        steps[name] = {"file": stored, "settings": part.settings, "in_output": part.in_output, "int8": part.int8}
    write_json(manifest := scratch / "index.json", {"format": INDEX_FORMAT, "steps": steps})
    for name, file in (files := files | {f"{output_sha256}.json": manifest}).items():
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as draft:
                shutil.move(file, draft)
        else:
            upload(file, f"{folder}/{name}")
    return set(files)


def prune_index(folder: Path | str, keep: set[str]) -> None:
    """Delete what describes earlier outputs. Whatever cannot be deleted only takes room."""
    with suppress(RunError, OSError), opened_anywhere(folder) as (store, path):
        for file in store.get_file_info(fs.FileSelector(path)):
            if file.is_file and file.base_name not in keep:
                store.delete_file(file.path)


def read_index(output: Path, folders: Iterable[Path | str], scratch: Path) -> dict[str, StoredResults]:
    """Each step's results, from the first folder that describes this very file. Objects are copied to `scratch`."""
    name = f"{file_digest(output)}.json"
    for folder in folders:
        if (manifest := local_file(folder, name, scratch)).is_file():
            try:
                return _parts(json.loads(manifest.read_bytes()), output, folder, scratch)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise NoIndexError(f"its index in {folder} is damaged") from error
    raise NoIndexError("no index matches it, so it was edited, or written by an earlier release, or its index is gone")


def local_file(folder: Path | str, name: str, scratch: Path) -> Path:
    """The file, or a copy of the object. It does not exist if the object does not."""
    if not is_uri(folder):
        return Path(folder, name)
    if not (copy := scratch / name).exists():
        download_if_there(f"{folder}/{name}", copy)
    return copy


def _parts(manifest: Any, output: Path, folder: Path | str, scratch: Path) -> dict[str, StoredResults]:
    if manifest["format"] != INDEX_FORMAT:
        raise NoIndexError(f"its index has format {manifest['format']}, from a newer release")
    parts = {}
    for step, part in manifest["steps"].items():
        file = local_file(folder, Path(part["file"]).name, scratch)
        if file_digest(file) != file.stem:
            raise ValueError(file)
        parts[step] = StoredResults(file, dict(part["settings"]), dict(part["in_output"]), output, int8=part["int8"])
    return parts


def _read_back(output: Path, columns: list[str]) -> Iterator[pa.Table]:
    if output.suffix.lower() == ".parquet":
        from pyarrow.parquet import ParquetFile

        with pa.OSFile(str(output)) as file:
            reader = ParquetFile(file, pre_buffer=False)
            # Each group is one slice of the job that wrote it, and so of bounded size.
            yield from (reader.read_row_group(group, columns) for group in range(reader.num_row_groups))
        return
    with output.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_2_0(file, max_header_size=BLOCK_BYTES)
        row = dtype if dtype.names else np.dtype([(columns[0], dtype, shape[1:])])
        while len(block := np.fromfile(file, row, max(1, BLOCK_BYTES // max(1, row.itemsize)))):
            yield pa.table({name: to_arrow(block[name]) for name in columns})
