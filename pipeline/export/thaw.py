"""Opens a frozen folder, and checks its examples."""

from dataclasses import replace
from pathlib import Path

from pipeline.build.build import Build
from pipeline.build.inputs import fixed_batch_of
from pipeline.devices.cpu import usable_cores
from pipeline.errors import RequestError
from pipeline.frozen.answers import check_answers, machine_here
from pipeline.frozen.manifest import check_files
from pipeline.frozen.stored import StoredBuild
from pipeline.predictor.predictor import Predictor
from pipeline.predictor.tables import TableReader
from pipeline.tasks.base import Task

#: Merged calls keep a stream's threads busy, and a lone call gets them all. Beyond this many, they share work badly.
THREADS_PER_STREAM = 4
#: Each stream holds its own copy of the weights.
MOST_STREAMS = 4


def thaw(folder: Path, streams: int | None = None, files_as_bytes: bool = False) -> Predictor:
    """With `files_as_bytes`, no cell makes the predictor open a path or a URI."""
    check_files(folder := Path(folder).absolute())
    return opened(StoredBuild.read(folder, takes_paths=not files_as_bytes), streams)


def opened(stored: StoredBuild, streams: int | None = None, always_checks: bool = False) -> Predictor:
    if streams is not None and streams < 1:
        raise RequestError(f"streams is {streams}. Use a whole number from 1.")
    build = stored.build_here(cores := usable_cores())
    task, model = stored.own_task()
    batching = task.batching(model.weights, build.target.device, stored.batch_size, fixed_batch_of(build.inputs))
    streams = streams or _usual_streams(task, build)
    # Threads that spin would starve those that read requests.
    target = replace(build.target, threads=max(1, cores // streams) * streams, spin=batching.is_slow)
    graphs = (build := replace(build, target=target)).open_streams(streams)
    tables = TableReader(task, model, stored.rows_config)
    predictor = Predictor(task, graphs, batching, stored.skip_errors, None, tables)
    try:
        # Examples that take seconds are spared where nothing has changed.
        if always_checks or not batching.is_slow or machine_here(stored, build) != stored.machine:
            check_answers(stored, build, task, graphs[0])
    except BaseException:
        predictor.close()
        raise
    return predictor


def _usual_streams(task: Task, build: Build) -> int:
    most = task.kind.best_streams(build.engine, build.model, build.target)
    return max(1, min(most, build.target.threads // THREADS_PER_STREAM, MOST_STREAMS))
