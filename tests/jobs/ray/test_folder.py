"""Workers that read and write for themselves, on a real cluster whose second node shares only the object store."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.hosts import Host, needs_namespaces
from tests.makers import PLUGINS, WEIGHT, photo, predict, records, wait_until, write

pytestmark = [pytest.mark.slow, needs_namespaces]

FETCH = "import sys, pyarrow.parquet as pq; pq.write_table(pq.read_table(sys.argv[1]), sys.argv[2])"


def save_numbers(values):
    """The first thousand in a CSV file, and the rest in Parquet."""
    write("in/0.csv", "a,b,c,d\n" + "".join(f"{n},1,2,3\n" for n in values[:1000]))
    rest = {"a": values[1000:], **{name: [n] * len(values[1000:]) for n, name in enumerate("bcd", 1)}}
    pq.write_table(pa.table(rest), "in/1.parquet", row_group_size=700)
    return np.float32([[n, 1, 2, 3] for n in values]) @ WEIGHT


@pytest.mark.thorough
def test_a_node_that_shares_only_the_store_writes_updates_and_says_what_it_cannot_see(net, resnet, tmp_path):
    job = ["job=predict", "job.executor=ray", "job.address=auto", "device=cpu", "tracking=none", "model=files"]
    numbers, images = [*job, f"model.path={net}"], [*job, f"model.path={resnet}", "job.on_error=skip"]
    Path("photos").mkdir()
    for seed in range(6):
        photo(seed).save(f"photos/{seed}.png")
    write("list/all.csv", "image\n" + "".join(f"s3://data/photos/{seed}.png\n" for seed in range(6)))
    scores = predict(resnet, "photos")[0]["score"]

    def run(*arguments):
        head.pipeline(*arguments, "job.output=s3://data/out/", "job.update=true")
        head.python(FETCH, "s3://data/out", "found.parquet")
        assert {worker.host for worker in records()[-1].workers} == {"second"}
        return pq.read_table("found.parquet").to_pydict(), records()[-1].metrics

    with Host("head") as head, Host("second", [Path(os.environ["PIPELINE_CACHE"]).parent]) as second:
        head.link(second)
        head.start_s3("data")
        second.env |= head.env
        head.start_ray(cores=0)
        second.start_ray(cores=1, head=head)
        for values, reused in [([*range(4000)], 0), ([*range(4100, 50, -1)], 3949)]:
            expected = save_numbers(values)
            head.copy(tmp_path / "in", "s3://data/in")
            found, metrics = run(*numbers, "data.path=s3://data/in")
            np.testing.assert_allclose(found["y"], expected, rtol=1e-6)
            assert (metrics.rows_reused, metrics.parts) == (reused, 4)
        for folder in ("photos", "list"):
            head.copy(tmp_path / folder, f"s3://data/{folder}")
        for folder in ("photos", "list"):
            found, _ = run(*images, f"data.path=s3://data/{folder}", f"data.max_pixels={10**6 - len(folder)}")
            assert found["score"] == pytest.approx(scores, abs=1e-5)
        for data, output, unseen in [("in", "s3://data/new/", "in/0.csv"), ("s3://data/in", "new/", "new/.partial")]:
            done = head.pipeline(*numbers, f"data.path={data}", f"job.output={output}", expect=2)
            assert f"second cannot see {tmp_path / unseen}" in done.stderr


def test_a_lost_worker_is_replaced_and_a_killed_command_resumes(net, open_folder):
    rows = np.arange(4000, dtype=np.float32).reshape(-1, 4)
    rows[700] = -1
    np.save("rows.npy", rows)
    job = ["--config-dir", PLUGINS, "model=files", f"model.path={net}", "job=predict", "data.path=rows.npy"]
    job += ["job.executor=ray", "tracking=none", "streams=1", "threads=1", "batch_size=10"]
    with Host("laptop") as host:
        done = host.pipeline(*job, "engine=crashing", f"engine.once={Path('crashed').absolute()}", "job.output=first")
        assert "lost and replaced: 1" in done.stderr
        wait_until(lambda: not host.processes())

        job += ["engine=stalling", f"engine.flags={open_folder}", "+engine.calls=60", "job.output=second"]
        (open_folder / "laptop.stall").touch()
        command = host.start(sys.executable, "-m", "pipeline", *job)
        wait_until(lambda: len([*Path().glob("second/.partial/*/part*.json")]) == 2 or command.poll() is not None, 300)
        host.command().kill()
        wait_until(lambda: not host.processes())
        (open_folder / "laptop.stall").unlink()
        host.pipeline(*job, "job.executor=local")
    assert records()[-1].metrics.rows_resumed == 500
    for folder in ("first", "second"):
        np.testing.assert_allclose(pq.read_table(folder)["y"].to_pylist(), rows @ WEIGHT, rtol=1e-6)
