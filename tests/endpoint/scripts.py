"""What the tests of engine=endpoint share: small servers' scripts, and jobs that run in this process."""

import itertools
from unittest import mock

from pipeline.config.composer import Composer
from pipeline.config.targets import stage_order
from pipeline.records.run import RunRecord, sections
from pipeline.runs.worker import run_stages
from tests.makers import BRIEF, predict, write
from tests.servers import Reply, vectors

TEXTS = [f"row {'x' * number}" for number in range(1, 13)]
DOWN = Reply({"error": "loading"}, 503)


def vector_of(text):
    return [float(len(text)), 1.0, 0.5]


def lengths(seen):
    return vectors(map(vector_of, seen.json["input"]))


def records_of(answer):
    """A script for /invocations that gives each row back, with what `answer` makes of it."""

    def script(seen):
        given = seen.json["dataframe_split"]
        rows = (dict(zip(given["columns"], row, strict=True)) for row in given["data"])
        return {"predictions": [row | answer(row) for row in rows]}

    return script


def failing_every(count, script, reply=DOWN):
    numbers = itertools.count(1)
    return lambda seen: script(seen) if next(numbers) % count else reply


def at(url):
    return ["engine=endpoint", f"engine.options.url={url}"]


def send(url, *overrides, model="none", data=None, **options):
    """The predict job. Returns the output's columns and the record."""
    data = data or write("rows.txt", "\n".join(TEXTS))
    return predict(model, data, "device=auto", *at(url), *overrides, **options)


def benchmark(url, *overrides):
    with Composer([*at(url), *BRIEF, "tracking=none", *overrides]) as composer:
        config = composer.config()
    record = RunRecord()

    def here(function, *arguments, **_):
        return function(*arguments)

    with mock.patch("pipeline.jobs.benchmark.in_fresh_process", here):
        run_stages(sections(config), stage_order(config["stages"]), record)
    return record
