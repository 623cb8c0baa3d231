"""A run's answers as Arrow tables: its whole output, in blocks, or its stored sample."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.cache.digest import file_digest
from pipeline.config.steps import steps_in
from pipeline.data.rows import as_names, plain_name
from pipeline.files import is_uri, read_json_if_present
from pipeline.records.answers import Answers
from pipeline.records.parts import MARKER, Marker
from pipeline.records.run import ANSWERS_NAME, RunRecord

#: The columns of a block besides the results.
ERROR, LABEL, INPUT = ":error", ":label", ":input"
BLOCK_BYTES, MOST_BLOCK_ROWS = 8 << 20, 1 << 16
# Arrow's readers of text fail on a row that is longer than their block.
TEXT_BLOCK_BYTES = 32 << 20
PARTS = "part-*.parquet"
READABLE = (".parquet", ".csv", ".jsonl", ".npy")
USUAL_INPUTS = ("text", "sentence", "prompt", "messages", "question", "query", "image", "audio", "path", "file")
#: The fields of a column of records, in the order that a sample has them. A box is four values.
RECORDS = {
    "objects": ("label", "score", "xmin", "ymin", "xmax", "ymax"),
    "entities": ("label", "text", "start", "end", "score"),
    "segments": ("start", "end", "text"),
}
#: How a sample spells what JSON has no number for.
NO_NUMBER = {"None": math.nan, "nan": math.nan, "inf": math.inf, "-inf": -math.inf}


def stored_sample(run: RunRecord) -> Answers:
    return dict(read_json_if_present(run.folder / ANSWERS_NAME).get("outputs") or {})


def sample_column(rows: Sequence[list[Any]], fields: Sequence[str] | None, length: int) -> pa.Array:
    """The sample's flat rows as the column that they came from, as nearly as can be told."""
    cells = [None if row == ["None"] else row for row in [*rows, *[["None"]] * (length - len(rows))]]
    if fields:
        return pa.array([row and _records(row, fields) for row in cells])
    values = [value for row in cells for value in row or ()]
    if any(isinstance(value, str) and value not in NO_NUMBER for value in values):
        cells = [row and list(map(str, row)) for row in cells]
    elif not all(type(value) is int and abs(value) < 2**63 for value in values):
        cells = [row and [float(NO_NUMBER.get(value, value)) for value in row] for row in cells]
    return pa.array([row and row[0] for row in cells] if all(row is None or len(row) == 1 for row in cells) else cells)


def _records(row: list[Any], fields: Sequence[str]) -> list[dict[str, Any]]:
    whole = range(0, len(row) - len(fields) + 1, len(fields))
    records = (zip(fields, row[start:], strict=False) for start in whole)
    return [{k: v if k in ("label", "text") else NO_NUMBER.get(v, v) for k, v in record} for record in records]


def find_output(run: RunRecord) -> Path | str:
    """The output as the run wrote it, or else why it is not at hand."""
    place = str(run.data.output)
    if is_uri(place):
        return f"{place} is not on this machine"
    if "parts" in run.metrics:
        return _find_parts(run, Path(place))
    if Path(place).suffix.lower() not in READABLE:
        return f"{Path(place).name} is no table"
    # The run's folder may have been moved, with the output in it.
    files = [file for file in (Path(place), run.folder / Path(place).name) if file.is_file()]
    found = (file for file in files if file_digest(file) == run.data.get("output_sha256"))
    return next(found, f"{place} {'has been written again' if files else 'is gone'} since run {run.id}")


def _find_parts(run: RunRecord, place: Path) -> Path | str:
    folders = [folder for folder in (place, run.folder / place.name) if (folder / MARKER).is_file()]
    for folder in folders:
        marker = Marker.read((folder / MARKER).read_bytes())
        if marker and marker.sha256 == run.data.get("output_sha256"):
            found = {file.name: file_digest(file) for file in folder.glob(PARTS)}
            if found == {part.name: part.sha256 for part in marker.parts}:
                return folder
    return f"{place} {'has been written again' if folders else 'is gone'} since run {run.id}"


@dataclass(frozen=True)
class Output:
    run: RunRecord
    path: Path
    #: Its sample, which names the columns of results and shows which of them hold text.
    sample: Answers

    @property
    def block_rows(self) -> int:
        size = sum(file.stat().st_size for file in self._files)
        return min(MOST_BLOCK_ROWS, 1 + BLOCK_BYTES * int(self.run.data.get("rows", 1)) // (size + 1))

    def blocks(self, names: Sequence[str], rows: int, with_inputs: bool) -> Iterator[pa.Table]:
        """So many rows at a time of these results, under their own names."""
        if self._format == ".npy":
            return self._arrays(names, rows)
        wanted = {name: self._results[name] for name in (*names, ERROR) if name in self._results}
        wanted |= self._inputs if with_inputs else {}
        read = {".parquet": self._parquet, ".csv": self._csv, ".jsonl": self._json_lines}[self._format]
        tables = read(list(dict.fromkeys(wanted.values())), rows)
        return (pa.table({name: table[column] for name, column in wanted.items()}) for table in tables)

    @property
    def has_inputs(self) -> bool:
        return self._format != ".npy"

    @property
    def _format(self) -> str:
        return self._files[0].suffix.lower()

    @cached_property
    def _files(self) -> list[Path]:
        return sorted(self.path.glob(PARTS)) if self.path.is_dir() else [self.path]

    @cached_property
    def _columns(self) -> list[str]:
        if self._format == ".parquet":
            from pyarrow.parquet import read_schema

            return list(read_schema(self._files[0]).names)
        with self.path.open(encoding="utf-8", newline="") as file:
            if self._format == ".csv":
                return next(csv.reader(file), [])
            return list(_parsed(file.readline().encode()).column_names)

    @cached_property
    def _results(self) -> dict[str, str]:
        """Each result's column. It follows the input's, and gives way to one of those with the same name."""
        skips = self.run.config.get("job", {}).get("on_error") == "skip"
        patterns = {name: re.escape(name.removeprefix(":")) + "(_output)*" for name in (*self.sample, *[ERROR] * skips)}
        last = self._columns[-len(patterns) :]
        found = {
            name: [column for column in last if re.fullmatch(f"'?{each}", column)] for name, each in patterns.items()
        }
        return {name: min(columns, key=len) for name, columns in found.items() if columns}

    @cached_property
    def _inputs(self) -> dict[str, str]:
        config = self.run.config
        given = [each.get("data") or {} for each in (config, *(steps_in(config) or {}).values())]
        own = {plain_name(name): name for name in self._columns if name not in self._results.values()}
        labels = [own[key] for each in given if (key := plain_name(str(each.get("label") or ":"))) in own]
        named = [own[key] for each in given for n in as_names(each.get("column")) if (key := plain_name(n)) in own]
        others = [own[name] for name in USUAL_INPUTS if name in own] + [n for n in own.values() if n not in labels]
        shown = list(dict.fromkeys(named))[:2] or others[:1]
        return {f"{INPUT}{n}": name for n, name in enumerate(shown)} | ({LABEL: labels[0]} if labels else {})

    def _is_text(self, column: str) -> bool:
        """Whether to take the cells as they are. A label such as 1 or 2020-01-01 must not become a number or a date."""
        name = next((name for name, own in self._results.items() if own == column), ERROR)
        if name == ERROR:
            return True
        rows = [row for row in self.sample[name] if row != ["None"]]
        is_plain = all(len(row) == 1 and isinstance(row[0], str) and row[0] not in NO_NUMBER for row in rows)
        return (
            is_plain and not name.endswith(("top_predictions", *RECORDS)) and bool(rows or name.endswith("prediction"))
        )

    def _parquet(self, columns: list[str], rows: int) -> Iterator[pa.Table]:
        from pyarrow.parquet import ParquetFile

        def batches() -> Iterator[pa.RecordBatch]:
            for path in self._files:
                with ParquetFile(path) as file:
                    yield from file.iter_batches(rows, columns=columns, use_threads=False)

        return _in_blocks(batches(), rows)

    def _csv(self, columns: list[str], rows: int) -> Iterator[pa.Table]:
        from pyarrow import csv as arrow_csv

        as_text = arrow_csv.ConvertOptions(include_columns=columns, column_types=dict.fromkeys(columns, pa.string()))
        layout = arrow_csv.ParseOptions(newlines_in_values=True)
        with arrow_csv.open_csv(
            self.path, arrow_csv.ReadOptions(block_size=TEXT_BLOCK_BYTES), layout, as_text
        ) as reader:
            for table in _in_blocks(reader, rows):
                yield pa.table({name: self._from_csv(table[name], self._is_text(name)) for name in columns})

    def _from_csv(self, cells: pa.ChunkedArray, is_text: bool) -> pa.ChunkedArray:
        if is_text:
            is_escaped = self.run.config.get("job", {}).get("escape_formulas")
            return pc.replace_substring_regex(cells, r"^'([\t\r]|\s*[=+@-])", r"\1") if is_escaped else cells
        as_json = {"": "null", "nan": "NaN", "inf": "Inf", "-inf": "-Inf", "True": "true", "False": "false"}
        lines = "".join(f'{{"cell":{as_json.get(cell, cell)}}}\n' for cell in cells.to_pylist())
        try:
            return _parsed(lines.encode())["cell"]
        except pa.ArrowInvalid:
            # Text, of which the sample showed none.
            return self._from_csv(cells, is_text=True)

    def _json_lines(self, columns: list[str], rows: int) -> Iterator[pa.Table]:
        texts = [(column, pa.string()) for column in self._results.values() if self._is_text(column)]
        with self.path.open("rb") as file:
            while lines := b"".join(islice(file, rows)):
                yield _parsed(lines, pa.schema(texts)).select(columns)

    def _arrays(self, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        whole = np.load(self.path, mmap_mode="r")
        fields: Mapping[str, Any] = dict(zip(self.sample, whole.dtype.names or [None], strict=True))
        for start in range(0, len(whole), rows):
            block = whole[start : start + rows]
            yield pa.table({name: _from_numpy(block[fields[name]] if fields[name] else block) for name in names})


def _from_numpy(values: Any) -> pa.Array:
    flat = pa.array(np.ascontiguousarray(values).ravel())
    if values.ndim == 1:
        return flat
    # A row that failed holds NaN throughout.
    failed = np.isnan(values.reshape(len(values), -1)).all(axis=1) if values.dtype.kind == "f" else None
    offsets = pa.array(np.arange(len(values) + 1) * values[0].size)
    return pa.LargeListArray.from_arrays(offsets, flat, mask=None if failed is None else pa.array(failed))


def _parsed(lines: bytes, known: pa.Schema | None = None) -> pa.Table:
    from pyarrow import json as arrow_json

    whole = arrow_json.ReadOptions(block_size=len(lines) + 1, use_threads=False)
    return arrow_json.read_json(io.BytesIO(lines), whole, arrow_json.ParseOptions(explicit_schema=known))


def _in_blocks(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
    held = None
    for batch in batches:
        held = pa.Table.from_batches([*(held.to_batches() if held else ()), batch])
        while len(held) >= rows:
            yield held.slice(0, rows)
            held = held.slice(rows)
    if held:
        yield held
