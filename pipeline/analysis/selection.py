"""Which past runs a command is about."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from pipeline.config import BUNDLED
from pipeline.errors import RequestError
from pipeline.records.past import job_of, model_of, models_asked, name_of, place_of, started_at
from pipeline.records.run import RunRecord

UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True)
class Filters:
    model: str | None = None
    #: A kind of job, or a `tracking.run_name`.
    job: str | None = None
    statuses: Collection[str] = ()
    since: datetime | None = None
    #: Overrides that the run's command must have had, such as experiment=nightly.
    overrides: Collection[str] = ()

    def apply(self, runs: Sequence[RunRecord]) -> list[RunRecord]:
        runs = _of_model(runs, self.model) if self.model else runs
        return [
            run
            for run in runs
            if (not self.job or self.job in (job_of(run), name_of(run)))
            and all(override in run.overrides for override in self.overrides)
            and self.shows(run)
        ]

    def shows(self, run: RunRecord) -> bool:
        """Whether the run passes the filters that tell one job's runs apart."""
        return (not self.statuses or run.status in self.statuses) and (not self.since or started_at(run) >= self.since)


def parse_since(text: str) -> datetime:
    """A time ago, or a date and perhaps a time, which is local unless it names a zone."""
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text):
            return datetime.now().astimezone() - timedelta(**{UNITS[ago[2]]: float(ago[1])})
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise RequestError(
            f"--since cannot be '{text}'. Write 2026-03-01, 2026-03-01T18:00, 30m, 12h, 3d or 2w."
        ) from None


def _of_model(runs: Sequence[RunRecord], wanted: str) -> list[RunRecord]:
    """The runs of the model with this name or preset; if there are none, of any whose name holds the text."""
    names = [_names(run) for run in runs]
    exact = {wanted.lower(), *_preset(wanted)}
    whole = [run for run, own in zip(runs, names, strict=True) if own & exact or f"model={wanted}" in run.overrides]
    return whole or [run for run, own in zip(runs, names, strict=True) if any(wanted.lower() in name for name in own)]


def _names(run: RunRecord) -> set[str]:
    whole = {name.lower() for name in (model_of(run), *model_of(run).split(" > "), *models_asked(run).values())}
    return whole | {name.rpartition("/")[2] for name in whole}


def _preset(name: str) -> list[str]:
    import yaml

    files = [file for file in (BUNDLED / "model").glob("*.yaml") if file.stem == name]
    return [place.lower() for file in files if (place := place_of(yaml.safe_load(file.read_bytes())))]
