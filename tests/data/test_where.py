from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from pipeline.data.rows import Rows, json_column, json_field
from pipeline.data.where import describe, picks
from pipeline.errors import RequestError


def picked(column, *values):
    return picks(Rows(pa.table({"c": column})), {"c": values}).nonzero()[0].tolist()


@pytest.mark.parametrize(
    ("column", "values", "rows"),
    [
        (["5", "5.0", "05", "50", " 5", "5\n", None], [5], [0, 1]),
        (["7", "007", "1.1", "1.10"], ["007", "1.10"], [1, 3]),
        (["No", "no", "false", "n.", "NEGATIVE"], ["no", "negative", "n."], [1, 3]),
        (["true", "TRUE", "1", "false"], [True], [0, 1]),
        (["", None, " ", "null"], [None], [0, 1]),
        ([5, 7, None, -1], [5.0, "007", 0.5, 2**70, "1e80"], [0, 1]),
        (pa.array([2**63 + 1, 2**63, 255], pa.uint64()), [2**63 + 1, -1], [0]),
        (pa.array([0.1, 5, float("nan"), None, -0.0], pa.float32()), [0.1, 5, 0], [0, 1, 4]),
        ([1.0, float("nan"), None], [None], [1, 2]),
        ([True, False, None], [True], [0]),
        ([True, False, None], ["no"], [1]),
        ([Decimal("1.10"), Decimal("2.00")], [1.1, 2.001], [0]),
        ([date(2024, 1, 2), date(2024, 2, 1)], ["2024-01-02"], [0]),
        (pa.array(["a", "b", None]).dictionary_encode(), ["b", None], [1, 2]),
        (pa.nulls(2), ["a"], []),
        (pa.chunked_array([["a"], [], ["b", "a"]]), ["a"], [0, 2]),
    ],
)
def test_a_value_picks_the_cells_that_a_reader_would_call_equal(column, values, rows):
    assert picked(column, *values) == rows


def test_a_json_column_of_mixed_types_is_read_cell_by_cell():
    rows = Rows(pa.table([json_column([5, "5", 5.0, True, "x", None])], schema=pa.schema([json_field("c")])))
    assert picks(rows, {"c": [5]}).tolist() == [True, True, True, False, False, False]
    assert picks(rows, {"c": [True, None]}).tolist() == [False, False, False, True, False, True]


@pytest.mark.parametrize(
    ("column", "message"),
    [([[1]], "lists or mappings"), ([{"a": 1}], "lists or mappings"), ([1], "holds int64"), ([True], "holds bool")],
)
def test_a_column_that_could_never_match_is_refused(column, message):
    with pytest.raises(RequestError, match=message):
        picked(column, "high")


WORDS, NUMBERS = st.text("aA.*", min_size=1, max_size=2), st.integers(-2, 2)


@given(st.lists(st.tuples(WORDS, NUMBERS), min_size=1), st.lists(WORDS, min_size=1), st.lists(NUMBERS, min_size=1))
def test_every_column_must_hold_one_of_its_values_typed_or_as_text(cells, words, numbers):
    expected = [word in words and number in numbers for word, number in cells]
    for as_stored in (int, float, str):
        table = pa.table({"w": [word for word, _ in cells], "n": [as_stored(number) for _, number in cells]})
        assert picks(Rows(table), {"w": words, "n": numbers}).tolist() == expected


def test_conditions_read_as_words():
    assert describe({"mood": ["sad", None], "paid": [True]}) == "mood is 'sad' or empty and paid is true"
