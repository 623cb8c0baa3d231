import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from pipeline.cli.main import main
from pipeline.config.settings import leaves
from pipeline.records.run import folder_lock
from tests.nights import BENCHMARK, FIXTURES, PREDICT, chain, failure, night, worked

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture
def listed(capsys):
    def run(*arguments, key="id"):
        assert main(["runs", "--json", *map(str, arguments)]) == 0
        return [entry[key] for entry in json.loads(capsys.readouterr().out)["runs"]]

    return run


def test_newest_first_and_filtered(listed):
    hours_ago = (datetime.now(UTC) - timedelta(hours=5)).isoformat()
    hub = night(2, {"model.name": SST2, "config.model": {"repo": SST2}, "config.tracking.run_name": "moods"})["id"]
    failed = night(3, failure())["id"]
    timed = night(1, {"overrides": ["experiment=smoke"]}, BENCHMARK)["id"]
    recent = night(0, {"started": hours_ago, "model.name": "classifier2", "config.model.path": "classifier2"})["id"]
    chained = night(5, chain(heard=(worked(9), {}), mood=(worked(9), {})))["id"]
    expected = {
        "": [recent, chained, failed, hub, timed],
        "--limit 2": [recent, chained],
        "--model sst2": [hub],
        "--model DistilBERT": [hub],
        "--model classifier": [failed],
        "--model classi": [recent, failed],
        "--model mood-net": [chained],
        "--job benchmark": [timed],
        "--job moods": [hub],
        "experiment=smoke": [timed],
        "--status failed,killed": [failed],
        "--since 6h": [recent],
        "--since 4h": [],
        "--since 2024-03-03T12:00+00:00 --status finished": [recent, chained],
    }
    assert {flags: listed(*flags.split()) for flags in expected} == expected


def test_the_table_says_what_it_hides_and_json_hides_nothing(listed, capsys):
    ids = [night(day)["id"] for day in range(25)][::-1]
    assert listed() == ids
    main(["runs"])
    _, *rows, note = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows] == ids[:20]
    assert "20 of 25" in note


def test_where_runs_are(listed, monkeypatch):
    assert listed() == []
    here, there = night(0, root="a b")["id"], night(1, root="c")["id"]
    monkeypatch.setenv("PLACE", "c")
    assert listed("a b", "c", "./c") == listed("a b", "output_dir=c") == [there, here]
    assert listed("output_dir='a b'") == [here]
    assert listed("output_dir=${oc.env:PLACE}") == listed(*Path("c").glob("*/result.json")) == [there]


@pytest.mark.parametrize(
    ("argument", "fix"),
    [
        ("--since=yesterday", "3d"),
        ("--since=99999999999d", "3d"),
        ("--status=faild", "Did you mean 'failed'"),
        ("--limit=-1", "Give 0"),
        ("model=sst2", "--model"),
        ("output_dir=${oc.env:NOT_SET}", "NOT_SET"),
        ("nowhere", "There is no"),
        ("output_dir=nowhere", "Check output_dir"),
    ],
)
def test_wrong_requests(argument, fix, capsys):
    assert main(["runs", argument]) == 2
    assert fix in capsys.readouterr().err


def test_a_run_whose_command_is_gone_is_abandoned(listed):
    _, alive = (night(day, {"status": "running", "ended": None}) for day in range(2))
    with folder_lock(alive["folder"]):
        assert listed(key="status") == ["running", "abandoned"]
    assert json.loads((alive["folder"] / "result.json").read_text())["status"] == "running"


def test_the_releases_runs_and_a_sweeps_jobs(capsys):
    assert main(["runs", str(FIXTURES)]) == 0
    _, *rows, note = capsys.readouterr().out.splitlines()
    assert [row.split()[4] for row in rows] == ["benchmark"] * 3 + ["predict"] * 2
    assert rows[0].endswith("sweep 420d5a9f7848 batch_size=2")
    assert "67.8 rows/s" in rows[-1]
    assert f"output_dir={FIXTURES}" in note


def test_a_chain_is_one_run(listed):
    record = night(0, chain(heard=(worked(9), {}), mood=(worked(9), {})))
    night(0, root=record["folder"] / "steps")
    assert listed() == listed(record["folder"]) == [record["id"]]
    assert [step["name"] for step in listed(key="steps")[0]] == ["heard", "mood"]


def test_records_that_cannot_be_read_are_named_and_hide_no_others(capsys):
    sound = night(0)["id"]
    (night(1)["folder"] / "result.json").write_text("{")
    night(2, {"format": 2})
    night(3, {"metrics": None})
    assert main(["runs"]) == 0
    out, err = capsys.readouterr()
    assert [row.split()[0] for row in out.splitlines()] == ["id", sound]
    assert [text in err for text in ("as JSON", "newer release", "'metrics'")] == [True] * 3


@pytest.mark.parametrize("command", ["runs", "history"])
def test_names_stay_on_their_line(command, capsys):
    name = "\x1b[2J\n[red]" + "長" * 5000
    night(0, {"model.name": name, "config.tracking.run_name": name, "label_counts": {name: 5}})
    assert main([command]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert "\\x1b[2J [red]長" in out
    assert max(map(len, out.splitlines())) < 400


CHAIN = PREDICT | {key: value for key, value in chain(mood=(worked(9), {"a": 1})).items() if "." not in key}
PATHS = sorted({".".join(path.split(".")[:depth]) for path, _ in leaves(CHAIN) for depth in (1, 2, 3)})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([PREDICT, CHAIN]),
    st.sampled_from([path for path in PATHS if path != "sweep_id"]),
    st.sampled_from([None, 0, -1.5, "text", [], [1], {}, {"name": 1}, float("nan")]),
)
def test_no_damage_to_a_record_brings_a_traceback(tmp_path_factory, base, path, junk):
    root = tmp_path_factory.mktemp("runs")
    for day in range(4):
        night(day, base=base, root=root)
    night(4, {path: junk}, base, root)
    assert main(["runs", str(root)]) == 0
    assert main(["history", str(root)]) in (0, 1, 3)


@pytest.mark.parametrize(("command", "unwanted"), [("runs", {"numpy"}), ("history", set())])
def test_folders_are_read_without_mlflow_or_hydra(command, unwanted):
    our_id = night(0, root="there")["id"]
    arguments = [sys.executable, "-Ximporttime", "-m", "pipeline", command, "output_dir=there"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert our_id in done.stdout
    assert "pipeline.records.run" in imported
    assert not imported & {"mlflow", "hydra", "torch", "pyarrow", "scipy", *unwanted}


def test_compare_takes_the_ids_as_printed(capsys):
    for day in range(2):
        night(day, base=BENCHMARK, root="there")
    main(["runs", "there"])
    _, new, base, note = (line.split() for line in capsys.readouterr().out.splitlines())
    assert main(["compare", base[0], new[0], note[-1].removesuffix(".")]) == 0
    assert "NEW takes 1.00x" in capsys.readouterr().out
