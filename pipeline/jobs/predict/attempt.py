"""One attempt at a predict job, from the saved progress to the finished file. An executor does the rows in between."""

import errno
import logging
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa

from pipeline.data.dataset import InputChangedError
from pipeline.data.writers import npy_dtype
from pipeline.errors import RequestError, RunError
from pipeline.jobs.predict.assembly import Assembly, SavedJob
from pipeline.jobs.predict.follower import Follower
from pipeline.jobs.predict.interrupted import interrupted_beside, save_keys
from pipeline.jobs.predict.plan import Predicted, PredictPlan
from pipeline.jobs.predict.reuse import Origin, Reuse, keyed
from pipeline.jobs.usage import peak_rss_mb
from pipeline.predictor.batches import ERROR, Stopwatch, shown
from pipeline.process.child import Progress, tell_parent
from pipeline.tasks.base import Task

log = logging.getLogger(__name__)

REPORT_EVERY_S = 0.25
WORK = ("match", "read", "preprocess", "infer", "write")


@contextmanager
def attempting(plan: PredictPlan, watch: Stopwatch | None = None) -> Iterator["Attempt"]:
    with explaining_no_room(plan.journal.home), plan.journal.held(), _watching_the_input(plan):
        # A job that this one waited for may have written it.
        plan.delivery.output.refuse_to_replace()
        began, watch = time.perf_counter(), watch or Stopwatch()
        plan.journal.recover(plan.skip_errors, plan.task.keeps_nan)
        with keyed(plan.task, plan.data, plan.journal) as reuse:
            interrupted = []
            if plan.delivery.output.job.update:
                save_keys(plan.journal, reuse.keys, settings := plan.delivery.settings)
                interrupted = interrupted_beside(plan.journal, settings, plan.task.keeps_nan)
            reuse.take_from(plan.delivery.earlier(), interrupted)
            for each in interrupted:
                each.delete()
            watch.add("match", began)
            deliver = partial(plan.delivery.deliver, data=plan.data)
            job = SavedJob(plan.task, plan.data, plan.journal, reuse, plan.scorer)
            with Follower(job, deliver, watch) as follower:
                # Updates are compared by compute_s, which must not hold the writing of the rows that they reuse.
                if plan.delivery.output.job.update or reuse.count(Origin.REUSED):
                    follower.stay_behind()
                yield Attempt(plan, watch, reuse, follower, began)


@contextmanager
def explaining_no_room(home: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Cannot write to {home.parent}: {error.strerror}. "
            "Finished rows are kept: free some space and run the same command again."
        ) from error


@contextmanager
def _watching_the_input(plan: PredictPlan) -> Iterator[None]:
    """If the job fails and its input has changed, name that as the cause."""
    try:
        yield
    except Exception:
        try:
            plan.data.check_unchanged()
        except InputChangedError:
            # A table is checked before each window is run. Other files are read later, so their results are in doubt.
            if plan.data.media:
                shutil.rmtree(plan.journal.folder, ignore_errors=True)
            raise
        raise


def rated_totals(task: Task, results: pa.Table) -> dict[str, float]:
    """The sums that are also reported for each second, such as that of the tokens made."""
    rated = {name: total for name, total in task.totals.items() if total.has_rate and name in results.column_names}
    return {total.metric: sum(results[name].to_pylist()) for name, total in rated.items()}


def work_done(
    watch: Stopwatch, origins: Mapping[Origin, int], totals: Mapping[str, float], seconds: float, compute_s: float
) -> dict[str, float]:
    """The metrics of one attempt's own work."""
    metrics: dict[str, float] = {f"{work}_s": watch.seconds[work] for work in WORK}
    metrics |= {f"rows_{origin.name.lower()}": origins[origin] for origin in Origin}
    metrics |= {"predict_s": seconds, "compute_s": compute_s, "peak_rss_mb": peak_rss_mb()}
    if computed := origins[Origin.COMPUTED]:
        metrics |= {f"{name}_per_s": count / seconds for name, count in {"throughput": computed, **totals}.items()}
    return metrics


class Attempt:
    def __init__(
        self, plan: PredictPlan, watch: Stopwatch, reuse: Reuse, follower: Follower[str], began: float
    ) -> None:
        self._plan, self.watch, self._reuse, self._follower, self._began = plan, watch, reuse, follower, began
        self._computed, self._compute_s, self._to_compute = 0, 0.0, reuse.count(Origin.COMPUTED)
        self._matched = self._reported = time.perf_counter()
        self._totals = Counter[str]()
        self._first_results: pa.Table | None = None
        total = f"{plan.data.rows:,}"
        if reused := reuse.count(Origin.REUSED):
            log.info("reusing the results of %s of %s rows", f"{reused:,}", total)
        if resumed := reuse.count(Origin.RESUMED):
            log.info("resuming: %s of %s rows are done", f"{resumed:,}", total)

    def rounds(self) -> Iterator[int]:
        """The number of rows to run, each time that there are some. Those that equal a failed row come second."""
        yield from self._round()
        with self.watch("match"):
            self._reuse.copy_repeats()
        self._to_compute = self._reuse.count(Origin.COMPUTED)
        yield from self._round()

    def _round(self) -> Iterator[int]:
        if left := self._to_compute - self._computed:
            start = time.perf_counter()
            yield left
            self._compute_s += time.perf_counter() - start

    def on_results(self, table: pa.Table) -> None:
        if self._plan.delivery.output.suffix == ".npy" and ERROR not in table.column_names:
            # Better now than after the last row.
            sample = table.slice(0, 1).select(shown(table.column_names))
            self._first_results = self._first_results or sample
            npy_dtype([self._first_results, sample])
        self._computed += table.num_rows
        self._totals.update(rated_totals(self._plan.task, table))
        if time.perf_counter() - self._reported >= REPORT_EVERY_S and self._computed < self._to_compute:
            self._report()

    def on_saved(self) -> None:
        self._follower.catch_up()

    def finish(self, largest_batch: int) -> Predicted:
        """Hand the results over, once every row's is in the journal."""
        plan = self._plan
        if plan.data.rows:
            self._report()
        with self.watch("write"):
            self._reuse.check_named_files()
            assembly, digest = self._follower.finish(self._assembly)
        seconds = time.perf_counter() - self._began

        scores = assembly.scores()
        origins = {origin: self._reuse.count(origin) for origin in Origin}
        metrics = assembly.counts() | scores | work_done(self.watch, origins, self._totals, seconds, self._compute_s)
        engine = {"batch_size": plan.batching.fixed_rows or largest_batch} if self._computed else {}
        failures, counts, rows = assembly.failures.listed, assembly.labels.counts(), assembly.row_scores()
        return Predicted(metrics, engine, failures, assembly.answers, digest, counts, scores=scores, row_scores=rows)

    def _report(self) -> None:
        self._reported, total = time.perf_counter(), self._plan.data.rows
        rate = self._computed / (self._reported - self._matched)
        tell_parent(Progress(total - self._to_compute + self._computed, total, rate))

    def _assembly(self) -> Assembly:
        plan, job = self._plan, self._follower.job
        if (assembly := Assembly(job)).made:
            return assembly
        if not plan.delivery.needs_a_result(plan.data):
            with plan.build.open() as graph:
                return Assembly(job, plan.warm_predictor([graph]).no_results().schema)
        next(assembly.slices())
        plan.journal.recover(keep_failures=False)
        raise RequestError(f"Every row of {plan.data.path} failed. Row 1: {assembly.failures.listed[0]['error']}.")
