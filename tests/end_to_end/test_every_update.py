"""For each task: keys follow what it reads and nothing else, and settings follow its options and not the rows."""

import copy
import shutil
from pathlib import Path

import pytest

from pipeline.config.bundled import task_keys
from pipeline.data.dataset import Dataset
from pipeline.jobs.predict.settings import deciding_settings, why_not_reusable
from pipeline.tasks.row_keys import equal_rows_agree, row_keys
from pipeline.tasks.table import TASKS
from tests.makers import write
from tests.task_cases import CASES, built, clip, picture, saved_rows

#: What `prepare` leaves on a task, besides its options. One that it infers from the rows belongs in `row_content` or
#: in `deciding_settings`, since an update will not compare it.
FROM_THE_MODEL = {"encoder", "pooling", "dimensions", "classifies", "activation", "entailment", "contradiction"}
FROM_THE_MODEL |= {"context", "specs"}
IN_KEYS = {"column", "sources", "reader", "group", "decimal", "images", "recordings", "corrected"}
IN_SETTINGS = {"seed", "grammar"}


def test_every_task_has_a_case():
    assert {case.task for case in CASES.values()} == set(TASKS)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def model(case, tmp_path_factory):
    return case.make(tmp_path_factory.mktemp("model"))


def keys_in(context, rows):
    saved_rows(rows)
    data = Dataset(context.data_config)
    return row_keys(context.task, data, next(data.windows())).tolist()


@pytest.mark.slow
def test_keys_and_settings(case, model):
    context = built(model, saved_rows(rows := [case.row(seed) for seed in range(3)]), *case.overrides)
    task, is_sampled = context.task, "task.temperature=5" in case.overrides
    assert (task.name, equal_rows_agree(task)) == (case.task, not is_sampled)
    keys = keys_in(context, rows)
    assert len({*keys, b""}) == 4
    assert keys_in(context, [row | {"note": "b", "more": 1} for row in rows]) == keys
    assert (keys_in(context, rows[::-1]) == keys[::-1]) != is_sampled

    for column, make in case.cells.items():
        edited = keys_in(context, [rows[0] | {column: make(5)}, rows[1] | {column: None}, rows[2]])
        assert edited[0] not in [*keys, b""] and edited[2] == keys[2]
        assert edited[1] == b"" or (case.task == "tensors" and edited[1] not in keys)
        if make in (picture, clip):
            shutil.copy(name := rows[0][column], "renamed")
            assert keys_in(context, [rows[0] | {column: "renamed"}, rows[0] | {column: "none"}]) == [keys[0], b""]
            make(5, name)
            assert keys_in(context, rows) == [edited[0], *keys[1:]]
    if len(case.cells) == 2:
        pairs = [dict(zip(case.cells, pair, strict=True)) | {"note": "a"} for pair in [("ab", "c"), ("a", "bc")]]
        assert len(set(keys_in(context, pairs))) == 2
    if case.task == "rerank":
        assert keys_in(context, [rows[0] | {"note": None}]) == [b""]

    before, options = deciding_settings(context, task), set(task_keys()[case.task]) - {"_target_"}
    assert {name for name in vars(task) if name[0] != "_"} - options - FROM_THE_MODEL - IN_KEYS - IN_SETTINGS == set()
    for option in options - {"json_schema"}:
        setattr(changed := copy.copy(task), option, "another")
        assert why_not_reusable(before, deciding_settings(context, changed)).startswith(f"task.{option} was ")

    grown = saved_rows([case.row(seed, more=seed) for seed in range(7, 0, -1)], "grown.jsonl")
    other = built(model, grown, *case.overrides, "threads=1", "batch_size=2", "seed=1")
    is_seeded = is_sampled or case.task == "speak"
    assert why_not_reusable(before, deciding_settings(other, other.task)) == (
        "seed was 0, and is 1" if is_seeded else None
    )


@pytest.mark.slow
def test_a_schema_counts_by_its_content(llama):
    def settings(name, kind):
        write(name, f'{{"type": "{kind}"}}')
        context = built(llama, write("in.txt", "a"), "engine=torch", f"task.json_schema={Path(name).absolute()}")
        return deciding_settings(context, context.task)

    before = settings("a.json", "integer")
    assert settings("b.json", "integer") == before
    assert why_not_reusable(before, settings("a.json", "boolean")).startswith("task.json_schema was ")
