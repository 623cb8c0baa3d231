"""Where a job's results go, and which earlier ones it may use."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.data.dataset import Dataset
from pipeline.jobs.predict.assembly import Assembly
from pipeline.jobs.predict.journal import Journal
from pipeline.jobs.predict.output import OutputFile
from pipeline.jobs.predict.result_file import as_final, writing
from pipeline.jobs.predict.row_index import WHOLE_JOB, StoredResults, left_to_output
from pipeline.jobs.predict.settings import why_not_reusable
from pipeline.predictor.batches import output_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Delivery(ABC):
    output: OutputFile
    journal: Journal
    #: All but the rows that decides the results.
    settings: dict[str, str]
    int8: dict[str, Any] | None

    @abstractmethod
    def earlier(self) -> StoredResults | None: ...

    @abstractmethod
    def deliver(self, assembly: Assembly, data: Dataset) -> str:
        """Return the sha256 of the output, if this writes it. Until the slices end, the job may still fail."""

    def needs_a_result(self, data: Dataset) -> bool:
        """Whether the job has failed if no row gave one."""
        return True

    def _alike(self, stored: dict[str, StoredResults], name: str) -> StoredResults | None:
        """The results that are filed under this name, if the same settings made them."""
        if not stored:
            return None
        if name in stored and not (reason := why_not_reusable(stored[name].settings, self.settings)):
            return stored[name]
        if name not in stored:
            reason = f"it has no step '{name}'" if name else "a chain of steps wrote it"
        log.warning("Nothing is reused from %s: %s.", self.output.place, reason)
        return None


class ToOutput(Delivery):
    def earlier(self) -> StoredResults | None:
        return self._alike(self.output.earlier(self.journal.home), WHOLE_JOB)

    def deliver(self, assembly: Assembly, data: Dataset) -> str:
        home = self.journal.home
        names = output_names(data.schema.names, assembly.made, self.output.job.on_error == "skip")
        large = left_to_output(self.output.suffix, assembly.schema, {name: names[name] for name in assembly.as_saved})
        part = StoredResults(home / "results.arrows", self.settings, large, int8=self.int8)

        def tables() -> Iterator[pa.Table]:
            return (table for _, table in output_tables(assembly, names, part))

        results = [names[name] for name in assembly.made]
        digest = self.output.publish(data, tables, results, {WHOLE_JOB: part}, [self.journal], home, assembly.timed)
        self.journal.discard()
        return digest


def output_tables(
    assembly: Assembly, names: Mapping[str, str], index: StoredResults
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The rows as the index has them, and as the output does. Reading them through writes the index's file."""
    with writing(index.file, emptied=index.in_output) as keep:
        for rows, stored in assembly.slices():
            keep(stored)
            table, results = rows.table, as_final(stored)
            for name, free in names.items():
                table = table.append_column(free, results[name])
            yield stored, table
