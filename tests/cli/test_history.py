import json
from pathlib import Path

import pytest

from pipeline.cli.main import main
from pipeline.records.run import folder_lock
from tests.nights import BENCHMARK, PREDICT, chain, failure, night, worked

EVEN = {"NEGATIVE": 250, "POSITIVE": 250}
NAMED = {"config.tracking.run_name": "nightly"}
OUTPUT = {"config.job.output": "out.parquet"}


@pytest.fixture
def history(capsys):
    def run(*arguments, expect=0):
        assert main(["history", "--json", *map(str, arguments)]) == expect
        return json.loads(capsys.readouterr().out)

    return run


def usual_nights(changes=None, base=PREDICT, nights=5):
    return [night(day, changes, base)["id"] for day in range(nights)]


def ids(found):
    return [run["id"] for run in found["runs"]]


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({}, {"model.sha256": "0" * 64, "config.model.revision": "v2", "data.sha256": "1" * 64}, True),
        ({}, {"config.job.update": True, "config.job.on_error": "skip", "config.data.label": "mood"}, True),
        ({}, {"config.task._target_": "pipeline.tasks.auto.AutoTask", "config.task.top_k": 1}, True),
        ({}, {"config.data.path": "/project/texts.csv", "config.model.path": "/project/classifier"}, True),
        ({}, {"environment.working_dir": "/elsewhere"}, True),
        ({}, failure(), True),
        ({"config.data.path": "2026-03-01/monday.csv"}, {"config.data.path": "2026-04-02/tuesday.csv"}, True),
        ({"config.job.output": "first.csv"}, {"config.job.output": "second.csv"}, True),
        ({"config.model.path": "v1/classifier"}, {"config.model.path": "v2/classifier"}, True),
        (OUTPUT, OUTPUT | {"config.data.path": "more.csv", "config.precision": "int8"}, True),
        ({"config.tracking.run_name": "a"}, {"config.tracking.run_name": "a", "config.model.path": "other"}, True),
        ({"config.tracking.run_name": "a 2026-03-01"}, {"config.tracking.run_name": "a 2026-03-02"}, True),
        ({"config.tracking.run_name": "shop1"}, {"config.tracking.run_name": "shop2"}, False),
        ({}, {"config.data.path": "tickets.csv"}, False),
        ({}, {"config.precision": "int8"}, False),
        ({}, {"config.data.column": "title"}, False),
        (OUTPUT, OUTPUT | {"task.name": "embed"}, False),
        (OUTPUT, OUTPUT | {"config.job._target_": "pipeline.jobs.benchmark.Benchmark"}, False),
        ({"config.model.path": "resnet18/net.onnx"}, {"config.model.path": "resnet50/net.onnx"}, False),
        (chain(a=(worked(9), {}), b=(worked(9), {})), chain(a=(worked(9), {}), b=(worked(9), {})), True),
        (chain(a=(worked(9), {})) | OUTPUT, chain(a=(worked(9), {}), b=(worked(9), {})) | OUTPUT, False),
    ],
)
def test_what_makes_runs_one_job(first, second, is_same, history):
    earlier, later = night(0, first)["id"], night(1, second)["id"]
    assert ids(history(expect=int("error" in second))) == [earlier, later][not is_same :]


def test_a_sweeps_variants_stay_apart_even_under_one_name(history):
    runs = {
        (day, threads): night(day + threads / 100, {"sweep_id": f"{day:012}", "config.threads": threads, **NAMED})["id"]
        for day in range(3)
        for threads in (1, 2)
    }
    assert ids(found := history()) == [runs[day, 2] for day in range(3)]
    assert "threads=2" in found["job"]
    assert ids(history(runs[0, 1])) == [runs[day, 1] for day in range(3)]


def test_picking_another_job(history, capsys):
    first, second = (night(day, base=BENCHMARK) for day in range(2))
    newest = night(2)["id"]
    assert ids(history()) == [newest]
    for arguments in ([first["id"]], [first["folder"]], ["--job", "benchmark"], ["outputs", "--model", "net.onnx"]):
        assert ids(history(*arguments)) == [first["id"], second["id"]]
    main(["history"])
    assert "Runs of other jobs: 2." in capsys.readouterr().out
    for arguments in (["0" * 12], ["--model", "absent"], [first["id"], newest]):
        assert main(["history", *arguments]) == 2


def test_with_no_runs_cron_does_not_hear_zero():
    assert main(["history"]) == 2
    usual_nights()
    assert main(["history", "--since", "1d"]) == 2


@pytest.mark.parametrize(
    ("base", "metric", "factor", "code"),
    [
        (PREDICT, "throughput_per_s", 0.5, 3),
        (PREDICT, "throughput_per_s", 2, 3),
        (PREDICT, "throughput_per_s", 0.8, 0),
        (BENCHMARK, "latency_p50_ms", 1.3, 3),
        (BENCHMARK, "throughput_per_s", 0.7, 3),
        (BENCHMARK, "latency_p50_ms", 1.01, 0),
    ],
)
def test_the_newest_runs_speed_sets_the_exit_code(base, metric, factor, code, history):
    usual_nights(base=base)
    night(5, {f"metrics.{metric}": base["metrics"][metric] * factor}, base)
    moved = history(expect=code)["runs"][-1]["moved"]
    assert [(each["name"], each["usual"]) for each in moved] == [(metric, pytest.approx(base["metrics"][metric]))][
        :code
    ]
    night(6, base=base)
    assert history()["verdict"] == "usual"


def test_filters_hide_rows_and_leave_the_verdict(history):
    usual_nights({"metrics": worked(100)})
    newest = night(9, {"metrics": worked(80)})["id"]
    assert ids(history("--since", "2024-03-08", expect=3)) == ids(history("-n", 1, expect=3)) == [newest]


def test_too_few_runs_are_not_judged(history):
    usual_nights({"label_counts": EVEN}, nights=2)
    night(2, {"metrics.throughput_per_s": 1, "label_counts": {"NEGATIVE": 500}})
    found = history()
    assert found["verdict"] == "unjudged"
    assert found["conclusion"][0].endswith("takes 3 earlier runs, and it has 2.")


def test_a_share_that_moved_is_named_with_what_changed(capsys):
    usual_nights({"label_counts": EVEN, "metrics.accuracy": 0.91})
    night(5, {"label_counts": {"NEGATIVE": 350, "POSITIVE": 150}, "model.sha256": "f" * 64, "metrics.rows_failed": 7})
    assert main(["history"]) == 3
    _, headers, first, *_, last = capsys.readouterr().out.partition("\n\n")[0].splitlines()
    assert " ".join(headers.split()) == "id started rows failed speed peak MB accuracy top label marks"
    assert first.split()[3:] == ["6", "0", "67.8", "rows/s", "448", "0.910", "NEGATIVE", "50%"]
    assert last.split()[4] == "7"
    assert last.endswith("MOVED: NEGATIVE 50% -> 70%; changed: model (sha256 645e2038 -> ffffffff)")


def test_changes_are_marked_across_a_run_that_failed(history):
    night(0, OUTPUT)
    night(1, OUTPUT | failure())
    changes = {"model.sha256": "f" * 64, "environment.packages.torch": "3", "engine.version": "3", "data.sha256": "0"}
    changes |= {"environment.cpu_model": "Xeon", "config.threads": 4, "engine.threads": 4, "config.job.update": True}
    for day in (2, 3):
        night(day, OUTPUT | changes)
    marks = [[(each["kind"], each["key"]) for each in run["changed"]] for run in history()["runs"]]
    kinds = {"model": "sha256", "library": "torch", "machine": "hardware", "input": "sha256", "setting": "threads"}
    assert marks == [[], [], list(kinds.items()), []]


@pytest.mark.parametrize("changes", [failure(), failure("killed"), {"status": "running", "ended": None}])
def test_a_newest_run_that_did_not_finish_is_a_failure(changes, history):
    usual_nights()
    night(5, changes)
    assert history(expect=1)["verdict"] == "failed"


def test_a_run_that_is_still_going_is_passed_over(history):
    usual_nights()
    slow = night(5, {"metrics.throughput_per_s": 1})["id"]
    with folder_lock(night(6, {"status": "running", "metrics": {}})["folder"]):
        assert history(expect=3)["newest"] == slow


@pytest.mark.parametrize(
    ("metrics", "verdict"),
    [
        (worked(40, 10, 10_000, overhead_s=2), "unjudged"),
        (worked(2, 10, 10_000, overhead_s=2), "unjudged"),
        (worked(100, 0, 10_000, overhead_s=2), "unjudged"),
        (worked(100, 1000, 10**6, overhead_s=60), "usual"),
        (worked(50, 1000, 10**6, overhead_s=60), "moved"),
    ],
)
def test_an_update_is_judged_by_the_rows_it_computed(metrics, verdict, history):
    usual_nights({"metrics": worked(100)})
    night(5, {"metrics": metrics})
    assert history(expect=3 * (verdict == "moved"))["verdict"] == verdict


def test_small_updates_are_judged_against_each_other(history):
    night(-1, {"metrics": worked(100)})
    usual_nights({"metrics": worked(5, 10, 10_000)})
    night(5, {"metrics": worked(2, 12, 10_000)})
    assert history(expect=3)["runs"][-1]["speed"]["usual"] == pytest.approx(5)


def test_a_chain_shows_which_step_moved(history, capsys):
    usual_nights(chain(heard=(worked(10), {}), mood=(worked(500), EVEN)))
    changes = chain(heard=(worked(10, 1000, 9000), {}), mood=(worked(200), EVEN))
    changes["steps"][1]["model"]["sha256"] = "f" * 64
    night(5, changes)
    newest = history(expect=3)["runs"][-1]
    assert [(each["step"], each["what"]) for each in newest["moved"]] == [("mood", "speed")]
    assert [each["key"] for each in newest["changed"]] == ["steps.mood.sha256"]
    main(["history"])
    assert "Step mood: 2.50x slower: 200 rows/s, usually 500" in capsys.readouterr().out


def charts_in(page):
    line = next(line for line in Path(page).read_text().splitlines() if line.endswith(".forEach((charts, job) => {"))
    return json.loads(line.rpartition(".forEach((charts")[0])


def test_the_report_and_the_page_chart_the_job():
    rates = [100, 101, 99, 100, 40]
    night(-1, base=BENCHMARK)
    for day, rate in enumerate(rates):
        night(day, {"metrics": worked(rate), "label_counts": EVEN})
    assert main(["report"]) == 0
    assert main(["history", "--html", "page.html"]) == 3
    (charts,) = charts_in("outputs/report.html")
    assert [charts] == charts_in("page.html")
    assert [chart["title"] for chart in charts] == ["Speed", "Predicted labels", "Memory", "Failed rows"]
    lines = {line.get("name"): line["y"] for line in charts[0]["data"]}
    assert (lines["speed"], lines["moved"]) == (pytest.approx(rates), [40])
    assert main(["history", "--html", "absent/page.html"]) == 2
