import json

import pytest

from tests.makers import records, stored_run, write

BASE = [9.95, 10, 10.05]


def compared(command, *arguments, expect=0):
    return json.loads(command("compare", *arguments, "--json", expect=expect).stdout)


@pytest.mark.parametrize(
    ("factor", "flags", "verdict", "code"),
    [
        (1.2, [], "slower", 3),
        (0.8, [], "faster", 0),
        (1.05, [], "inconclusive", 0),
        (1.2, ["--threshold=30%"], "same", 0),
    ],
)
@pytest.mark.slow
def test_verdicts_and_exit_codes(command, factor, flags, verdict, code):
    stored_run("base", BASE)
    stored_run("new", [ms * factor for ms in BASE])
    result = compared(command, "base", "new", *flags, expect=code)
    assert (result["verdict"], result["ratio"]) == (verdict, pytest.approx(factor))
    assert result["interval"][0] < factor < result["interval"][1]


def test_sweeps_are_matched_case_by_case(command):
    for size in (1, 2, 4):
        stored_run(f"base/{size}", BASE, batch_size=size)
    for size, factor in {8: 1, 2: 1.5, 1: 1}.items():
        stored_run(f"new/{size}", [ms * factor for ms in BASE], batch_size=size, engine="another")
    result = compared(command, "base", "new", expect=3)
    assert [(case["settings"]["batch_size"], case["verdict"]) for case in result["cases"]] == [
        ("1", "same"),
        ("2", "slower"),
    ]
    assert (result["missing"], result["added"]) == ([{"batch_size": "4"}], [{"batch_size": "8"}])
    assert "engine" in [difference["key"] for difference in result["differences"]]


def test_a_case_that_broke_fails_the_gate(command):
    for size in (1, 2):
        stored_run(f"base/{size}", BASE, batch_size=size)
        last = stored_run(f"new/{size}", BASE, batch_size=size)
    last.end("failed", "build", "it broke")
    last.save()
    assert "it broke" in command("compare", "base", "new", expect=1).stdout


def test_different_hardware_is_judged_only_when_told_to(command):
    stored_run("base", BASE)
    stored_run("new", BASE, cpu="Another CPU")
    assert "Another CPU" in command("compare", "base", "new", expect=2).stderr
    assert compared(command, "base", "new", "--allow-different-hardware")["verdict"] == "same"


@pytest.mark.slow
def test_live_measures_both_sides_again_in_fresh_processes(command, quick):
    write("mine/engine/sleepy.yaml", "_target_: tests.plugins.outside.Slow\ndelay_s: 0")
    for side, delay_s in {"base": 0, "new": 0.02}.items():
        command(
            "--config-dir=mine",
            *quick,
            "engine=sleepy",
            f"engine.delay_s={delay_s}",
            "tracking=none",
            f"output_dir={side}",
        )
    assert "--trust" in command("compare", "base", "new", "--live", expect=2).stderr

    result = compared(command, "base", "new", "--live", "--trust", "--budget=30", "tracking=none", expect=3)
    assert result["verdict"] == "slower"
    live = {record.config.tracking.tags.compare_side: record for record in records()}
    assert [record.reproduces.id for record in (live["base"], live["new"])] == [
        records(s)[0].id for s in ("base", "new")
    ]
    assert len(live["base"].processes) == len(live["new"].processes) >= 2
