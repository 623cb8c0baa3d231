from pathlib import Path

import pytest

from pipeline.cli.summary import print_run
from pipeline.records.run import RunRecord, sections
from tests.makers import PLUGINS, stored_run
from tests.two_steps import stored_chain, stored_job, two_steps


@pytest.mark.parametrize(
    ("reference", "line"),
    [
        ({"checked": True, "rows": 4, "max_error": 2e-7}, "same answers on 4 test rows (err 2e-07)"),
        ({"checked": False, "reason": "it has none"}, "not compared (it has none)"),
    ],
)
def test_the_reference_check_gets_one_line(reference, line, capsys):
    record = stored_run("run", [1])
    record.build.update(reference=sections(reference))
    print_run(record)
    assert f"Reference library: {line}\n" in capsys.readouterr().out


def test_a_chain_shows_where_its_rows_and_its_time_went(capsys):
    steps = {"heard": {"compute_s": 26, "reused": 990}, "mood": {"compute_s": 12, "rows_failed": 3, "accuracy": 0.75}}
    chain = stored_chain("run", steps)
    mood = RunRecord.load("run/steps/mood")
    mood.engine["precision"], mood.build["parity"] = "int8", sections({"agreement": 0.97})
    mood.save()
    chain.warnings.append("Step 'mood': Mind this.")
    print_run(chain)
    printed = capsys.readouterr()
    lines = [" ".join(line.split()) for line in printed.out.splitlines()]
    assert "mood net.onnx classify_text onnxruntime cpu int8 passed: top-1 97.0% 0.750" in lines
    start = lines.index("step rows computed reused failed load s build s run s all s share") + 2
    assert lines[start : start + 5] == [
        "(check) 2.0 4%",
        "heard 1,000 10 990 0 1.0 2.0 27.0 30.0 60%",
        "mood 1,000 1,000 0 3 1.0 2.0 13.0 16.0 32%",
        "(between) 1.0 2%",
        "(write) 1.0 2%",
    ]
    assert printed.err == "warning: Step 'mood': Mind this.\n"


@pytest.mark.parametrize(
    ("reused", "ending"),
    [(0, "rows\nDevice"), (990, "rows, 10 computed, 990 reused\nDevice"), (1000, "1,000 reused\nNothing was computed")],
)
def test_an_update_says_what_it_computed(reused, ending, capsys):
    print_run(stored_job("run", update=True, reused=reused))
    assert ending in capsys.readouterr().out


@pytest.mark.slow
def test_a_failed_chain_points_to_the_log_of_its_step(command):
    fault = "steps.b.stages.mine={_target_:outside.misbehave,fault:raise,before:build}"
    done = command("--config-dir", PLUGINS, *two_steps(), fault, "tracking=none", expect=1)
    log = done.stderr.partition("The step 'b' failed. Its log: ")[2].strip()
    assert "ValueError: the model is on fire" in Path(log).read_text()
