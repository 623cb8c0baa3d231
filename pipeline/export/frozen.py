"""What a frozen folder says of itself. Reading it opens no model and runs no code."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from pipeline.frozen.manifest import read_example, read_manifest, reading
from pipeline.models.layout import FROZEN_MANIFEST


@dataclass(frozen=True)
class Frozen:
    #: The columns that the task reads. Images and clips are binary.
    inputs: pa.Schema
    #: Those of the inputs that hold an image or a clip.
    file_inputs: tuple[str, ...]
    #: The columns that `predict` adds to the inputs.
    outputs: pa.Schema
    #: A few raw rows, with files as bytes.
    example: pa.Table
    #: The names of the distributions that thawing and predicting import, without versions and without this package.
    packages: tuple[str, ...]
    task: str
    engine: str
    device: str
    precision: str
    #: The gate's record, as `build` in result.json.
    gate: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        said, example = read_manifest(folder), read_example(folder)
        with reading(folder / FROZEN_MANIFEST):
            outputs = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(said["outputs"])))
            rest = (said[name] for name in ("task", "engine", "device", "precision", "gate"))
            return cls(example.schema, tuple(said["file_inputs"]), outputs, example, tuple(said["packages"]), *rest)
