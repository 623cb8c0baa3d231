import csv
import io
import json
import math
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from pipeline.data import writers
from pipeline.data.text_lines import csv_header, csv_lines, json_lines

EDGES = [0.0, -0.0, 1.0, 1e-4, 1.0001e-4, 1e-5, 1e-7, 1e9, 1e10, 123456789.5, 1e15, 1e16, 1e22, math.inf, math.nan]


def as_json_has_it(value):
    if isinstance(value, list):
        return list(map(as_json_has_it, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def by_python(table):
    """What `json` and `csv` write for these rows."""
    rows = [{name: as_json_has_it(cell) for name, cell in row.items()} for row in table.to_pylist()]
    writer = csv.writer(text := io.StringIO(newline=""))
    writer.writerow(table.column_names)
    writer.writerows([json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), text.getvalue()


def by_us(table):
    return json_lines(table).decode(), (csv_header(table.column_names, False) + csv_lines(table, False)).decode()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_kind_of_float_has_its_shortest_spelling(dtype):
    random, edges = np.random.default_rng(0), np.array(EDGES, dtype)
    scaled = random.standard_normal(4000) * 10.0 ** random.integers(-8, 18, 4000)
    any_bits = np.frombuffer(random.bytes(8000), dtype)
    near = [np.nextafter(edges, dtype(side)) for side in (-math.inf, math.inf)]
    values = np.concatenate([edges, -edges, *near, scaled.astype(dtype), any_bits])
    line = json_lines(pa.table({"y": pa.array([values])})).decode()
    shortest = json.dumps({"y": as_json_has_it([float(str(value)) for value in values])}) + "\n"
    assert line.split(", ") == shortest.split(", ")


def maybe(values):
    return st.none() | values


FLOATS = st.lists(maybe(st.floats() | st.sampled_from(EDGES)), max_size=3)
COLUMNS = {
    "vector": (pa.list_(pa.float64()), FLOATS),
    'the "grid", é': (pa.list_(pa.list_(pa.float64())), st.lists(maybe(FLOATS), max_size=2)),
    "ids": (pa.list_(pa.int64()), st.lists(maybe(st.integers(-(2**63), 2**63 - 1)), max_size=3)),
    "text": (pa.string(), st.text(',"\r\n {}é', max_size=4)),
    "words": (pa.list_(pa.string()), st.lists(st.text('a,"'), max_size=2)),
    "count": (pa.int64(), st.integers(0, 9)),
}


@settings(max_examples=60, derandomize=True)
@given(st.data(), st.lists(st.sampled_from(list(COLUMNS)), min_size=1, unique=True), st.integers(2, 5))
def test_lines_are_those_of_pythons_own_modules(data, names, rows):
    cells = {name: data.draw(st.lists(maybe(COLUMNS[name][1]), min_size=rows, max_size=rows)) for name in names}
    whole = pa.table({name: pa.array(cells[name], COLUMNS[name][0]) for name in names})
    for table in (whole, whole.slice(1), pa.concat_tables([whole.slice(1), whole.slice(0, 1)])):
        assert by_us(table) == by_python(table)


@pytest.mark.parametrize(("row_values", "asked", "most"), [(1000, 1, 1), (1000, 6, 6), (700_000, 6, 2)])
def test_text_takes_no_more_threads_than_are_allowed_or_fit_in_memory(monkeypatch, row_values, asked, most):
    seen = set()

    def slowly(piece):
        seen.add(threading.get_ident())
        time.sleep(0.01)
        return b"." * len(piece)

    monkeypatch.setattr(writers, "json_lines", slowly)
    table = pa.table({"y": list(np.zeros((4_200_000 // row_values, row_values), np.float32))})
    output = writers.Output(lambda: iter([table]), len(table), ["y"], escape_formulas=False, threads=asked)
    writers.writer_for(file := Path("out.jsonl"))(file, output)
    assert len(seen) <= most and file.stat().st_size == len(table)
