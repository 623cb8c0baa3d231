"""Everything between the reader and the output, with the parts passed by hand in place of by Ray."""

import pickle
import random
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from PIL import Image

from pipeline import RequestError
from pipeline.devices.device import DeviceType
from pipeline.jobs.predict.attempt import attempting
from pipeline.jobs.ray.cluster import ClusterRequest, Pool, check_cluster, pool_for
from pipeline.jobs.ray.collector import ResultCollector
from pipeline.jobs.ray.driver import save_results, worker_plan_for
from pipeline.jobs.ray.packing import PackedModel
from pipeline.jobs.ray.parts import parts_of
from pipeline.jobs.ray.worker import Worker
from tests.makers import free_port, predict, write


@contextmanager
def in_parts(size, seed=0, away=(), stop_after=None):
    """They arrive in any order, some twice. The worker cannot see the folders in `away`."""

    def run(plan):
        job = worker_plan_for(plan, Pool(1, 1))
        parcel = pickle.dumps(PackedModel.of(job, job.build, bytes))
        with attempting(plan) as attempt:
            collector = ResultCollector(partial(save_results, plan, attempt), attempt.watch)
            for _ in attempt.rounds():
                parts = list(map(pickle.dumps, parts_of(plan, size)))
                parts += parts[::3]
                random.Random(seed).shuffle(parts)
                for folder in away:
                    folder.rename(f"{folder}.away")
                worker = Worker(lambda: pickle.loads(parcel).open(bytes))
                finished = [worker.run(pickle.loads(part)) for part in parts[:stop_after]]
                for folder in away:
                    Path(f"{folder}.away").rename(folder)
                collector.take(finished)
                if stop_after:
                    raise InterruptedError
            return attempt.finish(collector.largest_batch)

    with mock.patch("pipeline.jobs.predict.job.predict", run), mock.patch("sys.path", [*sys.path]):
        yield


def numbers(count, bad=()):
    return "a,b,c,d\n" + "".join(f"{'x' if n in bad else n},1,2,3\n" for n in range(count))


@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=st.integers(1, 40), other=st.integers(1, 40), bad=st.sets(st.integers(1, 59), max_size=4), seed=st.integers()
)
@pytest.mark.slow
def test_any_cut_order_and_interruption_gives_the_local_result(net, monkeypatch, size, other, bad, seed):
    monkeypatch.setattr("pipeline.data.rows.WINDOW_ROWS", 25)
    write("rows.csv", numbers(60, bad))
    expected, _ = predict(net, "rows.csv", "job.on_error=skip")
    with in_parts(size, seed, stop_after=2), pytest.raises(InterruptedError):
        predict(net, "rows.csv", "job.on_error=skip")
    with in_parts(other, seed):
        found, record = predict(net, "rows.csv", "job.on_error=skip")
    assert record.metrics.rows_resumed > 0
    assert record.metrics.rows_failed == len(bad)
    assert found.pop("y") == [row and pytest.approx(row) for row in expected.pop("y")]
    assert found == expected


@pytest.mark.parametrize("seed", range(3))
def test_the_first_bad_row_is_the_one_reported_and_the_local_executor_goes_on(net, seed):
    write("rows.csv", numbers(60, bad=(17, 31, 58)))
    with in_parts(5, seed), pytest.raises(RequestError, match=r"Row 18 of .*rows.csv"):
        predict(net, "rows.csv")
    _, record = predict(net, "rows.csv", "job.on_error=skip")
    assert (record.metrics.rows_failed, record.metrics.rows_resumed >= 15) == (3, True)


def test_images_and_the_model_travel_and_nothing_else_does(resnet, empty_cache):
    model = Path(shutil.copytree(resnet, "model")).absolute()
    write("model/private notes.csv", "not the model's")
    write("photos/broken.png", b"no image")
    for number in range(5):
        Image.new("RGB", (40, 30), (50 * number, 9, 200)).save(f"photos/{number}.png")
    write("list.csv", "image\n" + "".join(f"photos/{name}.png\n" for name in (0, 1, "broken", 2, "absent", 3, 4)))
    job = (model, "list.csv", "engine=torch", "job.on_error=skip")
    expected, _ = predict(*job)
    with in_parts(2, away=[model, Path("photos")]):
        found, _ = predict(*job)
    assert found.pop("score") == pytest.approx(expected.pop("score"), abs=1e-5)
    assert found == expected and sum(map(bool, found["error"])) == 2
    sent = {file.name for file in (empty_cache / "downloads").rglob("*")}
    assert "model.safetensors" in sent and "private notes.csv" not in sent


def test_sampled_replies_do_not_depend_on_the_cut(llama):
    write("prompts.txt", "".join(f"tell me {'a ' * number}story\n" for number in range(7)))
    job = (llama, "prompts.txt", "engine=torch", "threads=1", "task.temperature=1", "task.max_new_tokens=5")
    expected, _ = predict(*job)
    with in_parts(3):
        assert predict(*job)[0] == expected


CPUS = [{"CPU": 8.0}, {"CPU": 4.0}, {"memory": 1e9}]
GPUS = [{"CPU": 32.0, "GPU": 2.0}, {"CPU": 4.0, "GPU": 1.0}, {"CPU": 64.0}]


@pytest.mark.parametrize(
    ("threads", "streams", "nodes", "usual", "expected"),
    [
        (None, None, CPUS, 1, Pool(12, 1)),
        (None, None, CPUS, 3, Pool(3, 3)),
        (None, None, CPUS, 16, Pool(1, 8)),
        (None, 3, CPUS, 1, Pool(3, 4)),
        (6, None, CPUS, 1, Pool(6, 1)),
        (7, None, CPUS, 2, Pool(1, 7)),
        (6, 2, CPUS, 1, Pool(2, 3)),
        (None, None, GPUS, 16, Pool(3, 4, 1)),
        (None, 2, GPUS, 16, Pool(2, 4, 1)),
    ],
)
def test_workers_fill_the_cluster_or_are_what_was_asked(threads, streams, nodes, usual, expected):
    device = DeviceType.CUDA if nodes is GPUS else DeviceType.CPU
    assert pool_for(ClusterRequest(None, threads, streams), nodes, device, usual) == expected


@pytest.mark.parametrize(
    ("wanted", "device", "message"),
    [
        (ClusterRequest(None, None, 13), DeviceType.CPU, "room for 12 workers"),
        (ClusterRequest(None, 9, 1), DeviceType.CPU, "room for 0 workers"),
        (ClusterRequest(None, 5, 2), DeviceType.CPU, "do not divide"),
        (ClusterRequest(None), DeviceType.CUDA, "offers no GPU"),
        (ClusterRequest(None), DeviceType.VULKAN, "cpu or cuda"),
    ],
)
def test_what_the_cluster_cannot_give_is_refused(wanted, device, message):
    with pytest.raises(RequestError, match=message):
        pool_for(wanted, CPUS, device, 1)


def test_a_wrong_address_is_refused_at_once(net, monkeypatch):
    monkeypatch.setattr("pipeline.jobs.ray.cluster.require_package", lambda *_: None)
    with pytest.raises(RequestError, match="No Ray cluster answers"):
        check_cluster(f"127.0.0.1:{free_port()}")
    with pytest.raises(RequestError, match="one of the cluster's nodes"):
        check_cluster("ray://127.0.0.1:10001")
    np.save("rows.npy", np.ones((1, 4)))
    with pytest.raises(RequestError, match=r"Add job.executor=ray"):
        predict(net, "rows.npy", "job.address=auto")
