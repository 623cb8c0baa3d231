"""Writes one gated build, with its task, as plain files and JSON."""

from pathlib import Path

from pipeline.export.frozen import Frozen
from pipeline.predictor.context import RunContext


def freeze(context: RunContext, folder: Path) -> Frozen:
    """`context` is `context_with("build", config, for_callers_rows=True)`. `folder` is made, or is empty."""
    raise NotImplementedError
