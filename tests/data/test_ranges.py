import gzip
import json
import pickle
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from pipeline import RequestError
from pipeline.config.schema import DataConfig
from pipeline.data.dataset import Dataset
from pipeline.data.parquet import ParquetReader
from pipeline.data.ranges import RangeReader, Ranges
from tests.makers import write

TEXTS = [f"row {n}" for n in range(90)]


@pytest.fixture
def ranges(monkeypatch):
    """Files of four formats, under folders that give a column. One row group is empty, and one line is broken."""
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", 7)
    write("in/day=1/a.csv.gz", gzip.compress("\n".join(["text", *TEXTS[:20]]).encode()))
    Path("in/day=2").mkdir()
    with pq.ParquetWriter("in/day=2/b.parquet", pa.schema([("text", pa.string())])) as writer:
        for start, stop in [(20, 31), (31, 31), (31, 32), (32, 60)]:
            writer.write_table(pa.table({"text": pa.array(TEXTS[start:stop], pa.string())}))
    write("in/day=2/c.jsonl", "".join("{oops\n" if n == 70 else f'{{"text": "{TEXTS[n]}"}}\n' for n in range(60, 89)))
    write("in/day=3/d.json", json.dumps([{"text": TEXTS[89]}]))
    return Ranges(Dataset(DataConfig(path="in")))


def reader(ranges):
    return RangeReader(pickle.loads(pickle.dumps(ranges)), Path("scratch"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sets(st.integers(0, 90), min_size=2, max_size=2).map(sorted), max_size=6))
def test_ranges_in_any_order_give_their_rows(ranges, bounds):
    reading = reader(ranges)
    for span in (range(*each) for each in bounds):
        windows = list(reading.read(span).windows())
        found = [row for rows in windows for row in zip(rows.numbers, *map(rows.values, ("text", "day")), strict=True)]
        assert found == [(n, None if n == 70 else TEXTS[n], str(1 + (n >= 20) + (n >= 89))) for n in span]
        assert [span[rows.first + at] for rows in windows for at in rows.problems] == [70] * (70 in span)


def test_only_the_row_groups_of_a_range_are_read(ranges, monkeypatch):
    real, asked = ParquetReader._small_batches, []
    monkeypatch.setattr(ParquetReader, "_small_batches", lambda self, first: asked.append(first) or real(self, first))
    reading = reader(ranges)
    assert [reading.read(span).rows for span in (range(35, 40), range(45, 50))] == [5, 5]
    assert asked == [3]


def test_another_file_of_the_same_name_and_one_out_of_sight_are_refused(ranges):
    Path("in/day=2/c.jsonl").write_text(Path("in/day=2/c.jsonl").read_text().replace("row", "ROW"))
    with pytest.raises(RequestError, match=r"c.jsonl has changed, or is another file on"):
        reader(ranges).read(range(60, 65))
    shutil.rmtree("in")
    with pytest.raises(RequestError, match=r"cannot see .*a.csv.gz"):
        reader(ranges).read(range(5))
