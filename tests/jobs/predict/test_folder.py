"""A folder as job.output. The right rows are those of the same job with one file, or NumPy's."""

import hashlib
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from PIL import Image

from pipeline import RequestError
from pipeline.analysis.answers import answer_changes
from pipeline.jobs.predict.parts import attempt
from pipeline.jobs.predict.parts.folder import is_whole
from pipeline.jobs.predict.parts.place import Place
from pipeline.sweeps.outputs import tagged
from pipeline.tasks.row_keys import row_keys
from tests.makers import WEIGHT, predict, records, write

pytestmark = pytest.mark.slow
SAME_METRICS = ("rows", "rows_failed", "rows_truncated", "accuracy", "macro_f1", "rows_scored")


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(attempt, "MOST_ROWS", 10)


def numbers(values, name="rows.csv"):
    return write(name, "a,b,c,d\n" + "".join(f"{value},1,2,3\n" for value in values))


def expected(values):
    return [None if n == "x" else pytest.approx(list(np.float32([n, 1, 2, 3]) @ WEIGHT)) for n in values]


def into_folder(model, data, *overrides):
    _, record = predict(model, data, *overrides, output="out/")
    return in_folder(), record


def in_folder():
    return pa.concat_tables(map(pq.read_table, sorted(Path("out").glob("*.parquet")))).to_pydict()


def everything():
    return {str(file): file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}


def failing_at(method, call):
    """As if the job were killed just before this call."""
    real, calls = getattr(*method), iter(range(10**6))

    def interrupted(*arguments):
        if next(calls) == call:
            raise InterruptedError
        return real(*arguments)

    return mock.patch.object(*method, interrupted)


def test_the_parts_are_the_single_files_rows_with_the_same_record(sentiment):
    words = ["a", "cat", "sat", "on", "the", "mat"]
    texts = [" ".join(random.Random(n % 40).choices(words, k=1 + n % 40 * 20)) for n in range(75)]
    texts[10:20] = [None] * 10
    labels = [("NEGATIVE", "POSITIVE", "NEUTRAL")[n % 3] for n in range(75)]
    pq.write_table(pa.table({"text": texts, "score": range(75), "mood": labels}), "rows.parquet", row_group_size=16)
    job = (sentiment, "rows.parquet", "job.on_error=skip", "data.label=mood", "engine=torch")
    single, before = predict(*job)
    with mock.patch.object(attempt, "MOST_ROWS", 5):
        found, after = into_folder(*job)
    assert pyarrow.dataset.dataset("out").schema == pq.read_schema("out.parquet")
    assert pq.read_table("out").to_pydict() == found
    assert found.pop("score_output") == pytest.approx(single.pop("score_output"), abs=1e-5)
    assert found == single
    assert {name: after.metrics[name] for name in SAME_METRICS} == {name: before.metrics[name] for name in SAME_METRICS}
    assert (after.label_counts, after.intervals, after.metrics.parts) == (before.label_counts, before.intervals, 15)


def test_the_marker_lists_the_parts_and_nothing_else_is_left(net):
    _, record = into_folder(net, numbers(range(25)))
    marker, parts = json.loads(Path("out/_SUCCESS").read_text()), sorted(Path("out").glob("part-*"))
    listing = [(hashlib.sha256(part.read_bytes()).hexdigest(), part.name) for part in parts]
    assert (marker["rows"], [(part["sha256"], part["name"]) for part in marker["parts"]]) == (25, listing)
    assert record.data.output_sha256 == hashlib.sha256("".join(f"{a}  {b}\n" for a, b in listing).encode()).hexdigest()
    assert {entry.name for entry in Path("out").iterdir()} == {"_SUCCESS", ".rows", *(part.name for part in parts)}
    assert not list(Path().glob(".out*"))
    assert predict(net, "out/", "data.column=[a,b,c,d]")[0]["y_output"] == expected(range(25))


def test_a_folder_compares_with_a_file_row_by_row(net, command):
    job = ["model=files", f"model.path={net}", "job=predict", "tracking=none", f"data.path={numbers(range(99))}"]
    for output in ("out.parquet", "out"):
        done = command(*job, f"job.output={output}")
    assert "Wrote out: 99 rows in 1 part" in done.stdout
    runs = records()
    assert (found := answer_changes(*runs)).verdict == "same" and (found.rows, found.is_sample) == (99, False)
    next(Path("out").glob("part-*")).unlink()
    assert (found := answer_changes(*runs)).verdict == "same" and "has been written again" in found.detail


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    nights=st.lists(st.lists(st.integers(0, 40) | st.just("x"), max_size=35), min_size=2, max_size=2),
    sizes=st.lists(st.integers(1, 12), min_size=3, max_size=3),
    kill=st.integers(0, 4),
)
def test_any_interruption_and_any_change_of_input_gives_a_fresh_runs_rows(net, nights, sizes, kill):
    shutil.rmtree("out", ignore_errors=True)
    first, second = ([41, *night] for night in nights)
    job = (net, "rows.csv", "job.on_error=skip", "job.update=true")
    numbers(first)
    with mock.patch.object(attempt, "MOST_ROWS", sizes[0]):
        into_folder(*job)
    numbers(second)
    with mock.patch.object(attempt, "MOST_ROWS", sizes[1]), failing_at((attempt.FolderAttempt, "keep"), kill):
        try:
            into_folder(*job)
            first = second
        except InterruptedError:
            assert in_folder()["y"] == expected(first)
    with mock.patch.object(attempt, "MOST_ROWS", sizes[2]):
        found, record = into_folder(*job)
    assert (found["a"], found["y"]) == (list(map(str, second)), expected(second))
    assert record.metrics.rows_computed <= sum(n == "x" or n not in first for n in second)
    assert [bool(error) for error in found["error"]] == [n == "x" for n in second]


def test_an_update_computes_only_the_new_rows_wherever_the_others_went(net):
    into_folder(net, numbers(range(60)))
    values = random.Random(0).sample(range(5, 67), 62)
    found, record = into_folder(net, numbers(values), "job.update=true")
    assert (found["y"], record.metrics.rows_reused, record.metrics.rows_computed) == (expected(values), 55, 7)
    assert len(list(Path("out/.rows").iterdir())) == record.metrics.parts
    assert into_folder(net, "rows.csv")[1].metrics.rows_computed == 62


def test_an_interrupted_update_keeps_its_rows_for_the_next_input(net):
    with failing_at((attempt.FolderAttempt, "keep"), 2), pytest.raises(InterruptedError):
        into_folder(net, numbers(range(50)), "job.update=true")
    found, record = into_folder(net, numbers(values := [77, *range(50)]), "job.update=true")
    assert (found["y"], record.metrics.rows_resumed) == (expected(values), 20)


def test_a_bad_row_stops_the_job_and_the_parts_before_it_serve_under_skip(net):
    values = [*range(34), "x", *range(35, 40)]
    with pytest.raises(RequestError, match=r"Row 35 of .*rows.csv"):
        into_folder(net, numbers(values))
    assert not list(Path("out").glob("[!.]*"))
    found, record = into_folder(net, "rows.csv", "job.on_error=skip")
    assert (found["y"], record.metrics.rows_resumed) == (expected(values), 30)
    assert [failure["row"] for failure in json.loads(Path("failures.json").read_text())] == [35]


@pytest.mark.parametrize(("step", "call"), [("move", 0), ("delete", 1), ("delete", 2), ("write", 5)])
def test_a_kill_while_the_parts_move_in_leaves_no_marker_and_loses_nothing(net, step, call):
    into_folder(net, numbers(range(100, 140)))
    with failing_at((Place, step), call), pytest.raises(InterruptedError):
        into_folder(net, numbers(range(25)))
    assert not Path("out/_SUCCESS").exists()
    found, record = into_folder(net, "rows.csv", "job.overwrite=false")
    assert (found["y"], record.metrics.rows_resumed) == (expected(range(25)), 25)


@pytest.mark.parametrize("kind", ["parquet", "arrows"])
@pytest.mark.parametrize("damage", [lambda content: content[:4], lambda content: bytes(len(content))])
def test_a_saved_part_that_is_damaged_is_made_again(net, kind, damage):
    with failing_at((attempt.FolderAttempt, "keep"), 3), pytest.raises(InterruptedError):
        into_folder(net, numbers(range(50)))
    file = sorted(Path("out").glob(f".partial/*/*.{kind}"))[1]
    file.write_bytes(damage(file.read_bytes()))
    found, record = into_folder(net, "rows.csv")
    assert (found["y"], record.metrics.rows_resumed) == (expected(range(50)), 20)


@pytest.mark.parametrize("method", [(attempt.FolderAttempt, "keep"), (Place, "move")])
def test_another_jobs_interruption_is_no_leave_to_overwrite(net, method):
    into_folder(net, numbers(range(30)))
    with failing_at(method, 0), pytest.raises(InterruptedError):
        into_folder(net, numbers(range(20)))
    Path("out/_SUCCESS").unlink(missing_ok=True)
    before = everything()
    with pytest.raises(RequestError, match="already exists"):
        into_folder(net, numbers(range(3)), "job.overwrite=false")
    assert everything() == before


def test_a_folder_that_lacks_a_part_is_not_whole(net):
    into_folder(net, numbers(range(30)))
    assert is_whole(Place(Path("out")))
    next(Path("out").glob("part-*")).unlink()
    assert not is_whole(Place(Path("out")))


def test_an_update_keeps_a_copy_of_an_edited_part_and_reuses_none_of_it(net, caplog):
    into_folder(net, numbers(range(30)))
    edited, damaged, _ = sorted(Path("out").glob("part-*"))
    pq.write_table(table := pq.read_table(edited).append_column("checked", [[True] * 10]), edited)
    damaged.write_bytes(content := damaged.read_bytes()[::-1])
    found, record = into_folder(net, "rows.csv", "job.update=true")
    assert (found["y"], record.metrics.rows_reused) == (expected(range(30)), 10)
    assert pq.read_table(Path(".replaced", edited.name)) == table and "edited since" in caplog.text
    assert Path(".replaced", damaged.name).read_bytes() == content


def test_other_settings_reuse_nothing(net, caplog):
    into_folder(net, numbers(range(30)))
    _, record = into_folder(net, "rows.csv", "job.update=true", "+engine.options.enable_mem_pattern=false")
    assert record.metrics.rows_reused == 0 and "enable_mem_pattern was unset" in caplog.text


def test_an_input_that_changes_under_the_job_is_not_saved_as_the_old_one(net):
    real = attempt.FolderAttempt.keep

    def keep(self, written):
        numbers(range(1, 31))
        real(self, written)

    with mock.patch.object(attempt.FolderAttempt, "keep", keep), pytest.raises(RequestError, match="changed while"):
        into_folder(net, numbers(range(30)))
    assert into_folder(net, numbers(range(30)))[1].metrics.rows_resumed == 0


def test_images_and_sampled_replies_do_not_depend_on_the_parts(resnet, llama, monkeypatch):
    monkeypatch.setattr(attempt, "MOST_ROWS", 3)
    write("photos/3.png", b"no image")
    for number in (0, 1, 2, 4, 5):
        Image.new("RGB", (40, 30), (50 * number, 9, 200)).save(f"photos/{number}.png")
    write("prompts.txt", "tell me a story\n" * 7)
    sampled = ("threads=1", "task.temperature=1", "task.max_new_tokens=5")
    for job in [(resnet, "photos", "job.on_error=skip"), (llama, "prompts.txt", *sampled)]:
        single, found = predict(*job, "engine=torch")[0], into_folder(*job, "engine=torch")[0]
        assert found.pop("score", []) == pytest.approx(single.pop("score", []), abs=1e-5)
        assert found == single
    assert len(set(found["prediction"])) > 3


def test_what_would_lose_files_or_split_a_group_is_refused(net):
    into_folder(net, numbers(range(5), "in/rows.csv"))
    before = everything()
    Path("links").mkdir()
    Path("links/rows.parquet").symlink_to(next(Path("out").absolute().glob("part-*")))
    for data, output, extra, message in [
        ("in/rows.csv", "out", "job.overwrite=false", "already exists"),
        ("out", "out/", "job.update=true", "holds the input"),
        ("links", "out/", "job.update=true", "holds the input"),
        ("in", ".parquet", "job.update=true", "or with / for a folder"),
        ("in", "in/results/", "job.update=true", "lies among the input"),
        ("out", "in", "job.update=true", "holds other files: rows.csv"),
        ("in", "in/rows.csv/", "job.update=true", "holds the input"),
        ("out", "in/rows.csv/", "job.update=true", "is a file"),
        ("in/rows.csv", "out", "data.group=a", "parts would split"),
    ]:
        with pytest.raises(RequestError, match=message):
            predict(net, data, extra, output=output)
    with pytest.raises(RequestError, match=r"Every row .* failed"):
        into_folder(net, numbers("xx"), "job.on_error=skip")
    assert everything() == before


def test_the_gate_skims_a_large_input_from_end_to_end(net, monkeypatch):
    monkeypatch.setattr("pipeline.tasks.samples.STRETCHES", 3)
    monkeypatch.setattr("pipeline.tasks.samples.STRETCH_ROWS", 2)
    with mock.patch("pipeline.tasks.samples.row_keys", wraps=row_keys) as keyed:
        _, record = into_folder(net, numbers(range(20)), "precision=int8")
    assert [n for call in keyed.call_args_list for n in call.args[2].numbers] == [0, 1, 9, 10, 18, 19]
    assert record.build.parity.rows == 6


def test_each_job_of_a_sweep_gets_a_folder():
    assert {tagged(name, {"seed": 0.5}) for name in ("a/out", "a/out/")} == {"a/out_seed=0.5/"}
