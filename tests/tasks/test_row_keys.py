import os
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from pipeline import Encoded, Task
from pipeline.config.schema import DataConfig
from pipeline.data.dataset import Dataset
from pipeline.data.memory import TableDataset
from pipeline.data.rows import Rows, json_column, json_field
from pipeline.devices.device import Device
from pipeline.models.reader import read_model
from pipeline.tasks.embed import Embed
from pipeline.tasks.generate import Generate
from pipeline.tasks.row_keys import equal_rows_agree, row_keys
from pipeline.tasks.samples import TaskSamples
from pipeline.tasks.table import bundled_tasks
from pipeline.tasks.tensors import Tensors
from tests.makers import photo, write


class Silent(Task):
    name = "silent"

    def prepare(self, model, data):
        pass

    def encode(self, rows):
        return Encoded(np.ones(len(rows), np.int64), lambda at: {"x": np.array(rows.values("x"), object)[at]})

    def answer(self, feeds, outputs):
        return outputs


class ReadsX(Silent):
    def row_content(self, rows):
        return [rows.values("x")]


def keys_of(task, table):
    return row_keys(task, TableDataset(table, DataConfig()), Rows(table)).tolist()


def keys_in(task, model, path, **settings):
    data = Dataset(DataConfig(path=str(path), **settings), task.wants())
    task, model = task.for_model(read_model(model))
    task.prepare(model, data)
    return [key for rows in data.windows() for key in row_keys(task, data, rows).tolist()]


def test_every_bundled_task_says_what_it_reads():
    assert [kind.name for kind in bundled_tasks() if kind.row_content is Task.row_content] == []


SCALARS = (
    st.none() | st.booleans() | st.integers(-1, 1) | st.sampled_from([1.0, -0.0, 0.0]) | st.text("a1,", max_size=2)
)
CELLS = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner))


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=30))
def test_keys_are_equal_only_for_equal_rows(rows):
    table = pa.table(list(map(json_column, zip(*rows, strict=True))), schema=pa.schema(map(json_field, "xy")))
    keys, spelt = keys_of(Silent(), table), list(map(repr, rows))
    assert list(map(keys.index, keys)) == list(map(spelt.index, spelt))
    assert keys_of(Silent(), table.slice(len(rows) - 1)) == keys[-1:]


def test_text_is_known_as_the_model_reads_it(bert):
    write("a.jsonl", '{"text": 1}\n{"text": "1"}\n{"text": ""}\n{"text": null}\n{"text": "a b c"}\n{"text": "1 "}\n')
    number, text, empty, null, long, spaced = keys_in(Embed(), bert, "a.jsonl", max_cell_bytes=4)
    assert number == text and len({text, empty, spaced, b""}) == 4 and null == long == b""
    assert keys_in(Embed(), bert, write("b.csv", "id,body\n7,1\n"), column="body") == [text]


def test_a_bad_row_has_no_key_and_stays_as_it_was():
    table = pa.table({"x": ["a", "b", None]})

    class ReadsText(Silent):
        def row_content(self, rows):
            return [rows.texts("x", 9)]

    keys = row_keys(ReadsText(), TableDataset(table, DataConfig()), rows := Rows(table, {0: "torn"}))
    assert (keys.dtype, (keys == b"").tolist(), rows.problems) == ("S16", [True, False, True], {0: "torn"})


def test_a_decimal_mark_counts_only_where_it_is_used(net):
    write("a.csv", "a;b;c;d\n1,500;2;3;4\n1;2;3;4\n")
    point, comma = (keys_in(Tensors(), net, "a.csv", decimal=mark) for mark in ("point", "comma"))
    assert (point[0] != comma[0], point[1] == comma[1]) == (True, True)
    write("parts/1.csv", "a;b;c;d\n1,500;2;3;4\n0,5;2;3;4\n")
    write("parts/2.csv", "a;b;c;d\n1,500;2;3;4\n0.5;2;3;4\n")
    assert keys_in(Tensors(), net, "parts")[::2] == [comma[0], point[0]]


def test_an_array_has_one_key_whatever_lies_beside_it():
    keys = keys_of(Silent(), pa.table({"x": [[[1.0, 2.0]], [[1.0], [2.0]], [[1.0, None]], None, [[1.0], []]]}))
    assert len(set(keys)) == 5
    assert keys_of(Silent(), pa.table({"x": [[[1.0, 2.0]], [[3.0, 4.0]]]}))[0] == keys[0]


def test_a_task_that_does_not_say_is_known_by_every_column():
    table = pa.table(
        {"x": ["a"] * 3, "day": [date(2020, 1, n) for n in (1, 1, 2)], "y": [Decimal(1), *[Decimal(2)] * 2]}
    )
    assert (len(set(keys_of(Silent(), table))), equal_rows_agree(Silent())) == (3, False)
    assert (len(set(keys_of(ReadsX(), table))), equal_rows_agree(ReadsX())) == (1, True)
    assert keys_of(Silent(), table.rename_columns(["y", "day", "x"])) != keys_of(Silent(), table)
    assert keys_of(Silent(), pa.table({"x": pa.array([2**31 - 1], pa.date32())})) == [b""]


def test_a_subclass_inherits_nothing_but_the_seeding(bert):
    @dataclass
    class Mine(Embed):
        pass

    class Sampler(Generate):
        pass

    first, second = keys_in(Mine(), bert, write("a.csv", "text,title\na,b\na,c\n"))
    assert first != second and not equal_rows_agree(Mine())
    table = pa.table({"prompt": ["a", "a"]})
    assert [len(set(keys_of(Sampler(temperature=t), table))) for t in (0, 1)] == [1, 2]


def test_a_task_that_does_not_say_is_known_by_its_files(net):
    class Named(Silent):
        def files_of(self, rows):
            return [rows.folder / name for name in rows.values("x")]

    Path("photos").mkdir()
    write("list.csv", "x,y\nphotos/a.png,1\nphotos,1\nnone.png,1\n")
    found = []
    for seed in (0, 1):
        photo(seed).save("photos/a.png")
        os.utime("photos/a.png", (0, 0))
        named, *unread = keys_in(Named(), net, "list.csv")
        found += [named, *keys_in(Silent(), net, "photos")]
        assert unread == [b"", b""]
    assert len({*found, b""}) == 5


def drawn(values, rows=200):
    task, data = ReadsX(), TableDataset(pa.table({"x": values}), DataConfig())
    samples = TaskSamples(task, data, None, None, None, 1, None)
    return {value for feeds in samples.checks(rows, Device.cpu(), False) for value in feeds["x"]}


def test_the_gates_rows_outlast_growth_and_reordering():
    before = drawn(values := [str(n) for n in range(10_000)])
    assert len(before) == 200 and np.histogram(list(map(int, before)), 4, (0, 10_000))[0].min() > 30
    assert drawn(values[::-1] + values[:5000]) == before
    assert len(drawn(values + [f"new {n}" for n in range(100)]) & before) > 190
    assert 60 < len(drawn(values + [f"new {n}" for n in range(10_000)]) & before) < 140


@pytest.mark.parametrize("order", [1, -1])
def test_the_gate_holds_few_large_rows(order, monkeypatch):
    values = [f"{n:0500}" for n in range(300)]
    monkeypatch.setattr("pipeline.tasks.samples.DRAWN_BYTES", 5200)
    found = drawn(values[::order])
    monkeypatch.undo()
    assert found == drawn(values, 10)


@pytest.mark.parametrize("cell", ["1", "99999999999999999999"])
def test_a_number_is_read_alike_beside_a_bad_row(net, cell):
    rows, task = Rows(pa.table({name: [cell, "none"] for name in "abcd"})), Tensors()
    task.prepare(read_model(net), TableDataset(rows.table, DataConfig()))
    alone, beside = (task.encode(each).feeds(np.array([0]))["x"] for each in (rows.take(np.array([0])), rows))
    assert alone.tolist() == beside.tolist() == [[np.float32(cell)] * 4]
