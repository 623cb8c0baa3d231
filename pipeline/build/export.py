"""A torch model as ONNX: exported once, verified against its source, and cached."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.build.build import Build
from pipeline.build.inputs import InputHints, complete_specs
from pipeline.build.parity import Parity
from pipeline.build.samples import Samples
from pipeline.cache.packages import version
from pipeline.cache.store import cached_folder, found_folder, key_of
from pipeline.engines.onnxruntime import OnnxRuntimeEngine
from pipeline.errors import ConversionError, PipelineError, brief
from pipeline.files import read_json, write_json
from pipeline.models.model import Format, Model
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.processing import AS_BYTES
from pipeline.models.reader import torch_identity

log = logging.getLogger(__name__)

# Raise this when a change of ours alters the exported file.
EXPORT_VERSION = 1


@dataclass(frozen=True)
class Converted:
    model: Model
    parity: Parity
    cache_hit: bool


def export_to_onnx(source: Model, hints: InputHints, samples: Callable[[], Samples]) -> Converted:
    def fill(folder: Path) -> None:
        log.info("exporting %s to ONNX (once; the result is cached)", source.name)
        from pipeline.build.torch_export import export_and_verify

        real = found if (found := samples()).origin != "synthetic" else None
        parity = export_and_verify(source, complete_specs(source, hints), hints, real, folder / "model.onnx")
        write_json(folder / "parity.json", parity.to_record())

    tools = [version(package) for package in ("onnx", "onnxscript")]
    key = key_of("export", EXPORT_VERSION, torch_identity(source), tools, hints.shapes, hints.dtypes)
    folder, cache_hit = cached_folder("builds", key, fill)
    parity = Parity(**read_json(folder / "parity.json"))
    return Converted(derived_model(source, folder / "model.onnx", key), parity, cache_hit)


def rewritten(build: Build, how: Any, write: Callable[[Path, Path], None]) -> Build:
    """The build with its ONNX file passed through `write(source, to)`, cached under `how`."""

    def fill(folder: Path) -> None:
        try:
            write(build.model.path, folder / "model.onnx")
        except (PipelineError, OSError):
            raise
        except Exception as error:
            raise ConversionError(
                f"Cannot rewrite {build.model.name} for {build.engine.name} at {build.target.precision}: "
                f"{type(error).__name__}: {brief(error)}. Try another precision or engine."
            ) from error

    key = rewrite_key(build, how)
    folder, cache_hit = cached_folder("builds", key, fill)
    model = derived_model(build.model, folder / "model.onnx", key)
    return replace(build, model=model, cache_hit=build.cache_hit and cache_hit)


def rewrite_key(build: Build, how: Any) -> str:
    """The `sha256` of the model that `rewritten` gives."""
    return key_of(build.model.sha256, how, OnnxRuntimeEngine().version(), version("onnx"), version("onnxscript"))


def cached_rewrite(build: Build, key: str) -> Build | None:
    """What `rewritten` once made of the build, by its model's `sha256`, if the cache still has it."""
    folder = found_folder("builds", key)
    return replace(build, model=derived_model(build.model, folder / "model.onnx", key)) if folder else None


def derived_model(source: Model, path: Path, key: str) -> Model:
    """The ONNX file at `path`, keeping the limits that only its source knows."""
    known = {spec.name: spec for spec in source.inputs}
    described = (spec for spec in describe_onnx(path).inputs if not spec.name.endswith(AS_BYTES) or spec.name in known)
    inputs = tuple(
        replace(known[spec.name], dtype=spec.dtype, shape=spec.shape)
        if known[spec.name].value_limit
        else replace(spec, max_length=known[spec.name].max_length)
        for spec in described
    )
    return replace(source, format=Format.ONNX, path=path, files=(path,), sha256=key, inputs=inputs, factory=None)
