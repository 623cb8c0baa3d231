"""What an exported model says of the run that it came from. It travels, so it names no place on this machine."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from pipeline.config.secrets import Secrets
from pipeline.records.run import RunRecord
from pipeline.replay.restore import PLACES

ORIGIN_FORMAT = 1
KEPT = ("id", "run_id", "sweep_id", "started", "ended", "model", "task", "engine", "device", "build", "metrics")
PLACE_KEYS = ("working_dir", "output", "output_dir", "tracking_uri", "address")
#: The folders of a path inside a sentence.
FOLDERS = re.compile(r"(?<![\w:/.])~?/(?:[^\s/'\"]+/)+")


def origin_of(run: RunRecord, builds: Mapping[str, RunRecord], overrides: Sequence[str]) -> dict[str, Any]:
    """`builds` are the records of the export's own builds: by step, or under "" for one model."""
    stored = run.to_dict()
    then = {key: stored[key] for key in (*KEPT, "data", "steps", "environment") if key in stored}
    then["config"] = {key: value for key, value in stored["config"].items() if key not in PLACES}
    parts = ("model", "task", "engine", "device", "build")
    now = [{"step": step or None} | {part: each.to_dict()[part] for part in parts} for step, each in builds.items()]
    changes = [text for text in overrides if not text.lstrip("+").startswith(PLACES)]
    origin = {"format": ORIGIN_FORMAT, "run": then, "overrides": changes, "builds": now}
    return dict(_without_places(Secrets.found_in({}).mask_config(origin)))


def _without_places(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_places(child) for key, child in value.items() if key not in PLACE_KEYS}
    if isinstance(value, list):
        return list(map(_without_places, value))
    if not isinstance(value, str):
        return value
    key, equals, given = value.partition("=") if re.match(r"[+\w.]+=", value) else ("", "", value)
    return (
        key
        + equals
        + (PurePath(given).name if given.startswith(("/", "~/", "../", "file:")) else FOLDERS.sub("", given))
    )
