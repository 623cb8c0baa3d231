"""Opens a frozen folder, and checks its examples."""

from pathlib import Path

from pipeline.predictor.predictor import Predictor


def thaw(folder: Path, streams: int | None = None, files_as_bytes: bool = False) -> Predictor:
    """With `files_as_bytes`, no cell makes the predictor open a path or a URI."""
    raise NotImplementedError
