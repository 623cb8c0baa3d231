"""Put a built model in MLflow's registry, with its signature and preprocessing. This runs in a worker."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlflow.onnx
import numpy as np
import onnx
from mlflow.exceptions import MlflowException
from mlflow.models import Model as Manifest, ModelSignature
from mlflow.types import Schema, TensorSpec as MlflowTensor

from pipeline.build.export import export_to_onnx
from pipeline.build.kinds import SPEECH
from pipeline.build.voice import VOICE
from pipeline.errors import RunError, brief
from pipeline.models.layout import OWN_FLAVOUR, locate
from pipeline.models.model import Format, Model, TensorSpec
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.side_files import asset_names, is_pooling_file, names_in
from pipeline.predictor.context import RunContext, context_with
from pipeline.tracking.store import connect, exclusive, fail_fast, resolve_uri

ARTIFACT = "model"
#: What MLflow's onnx flavour calls the graph.
ONNX_NAME = "model.onnx"
#: Formats whose files hold the whole model, and no code.
SELF_CONTAINED = (Format.TRANSFORMERS, Format.PT2, Format.TORCHSCRIPT, Format.GGUF, Format.WHISPER)


def register(config: dict[str, Any], name: str, run_id: str, settings: dict[str, str]) -> tuple[str, bool]:
    """Register the model. Returns its version, and whether it had to be exported to be stored."""
    context = context_with("build", config)
    # What an engine decodes or speaks with is made again from the source.
    is_decoded = context.task.kind in (SPEECH, VOICE) or context.build.quality is not None
    is_one_graph = context.build.model.format is Format.ONNX and not is_decoded
    model = context.build.model if is_one_graph else context.model
    if is_exported := model.format not in (Format.ONNX, *SELF_CONTAINED):
        model = export_to_onnx(model, context.hints, lambda: context.samples).model
    uri = resolve_uri(config["tracking"]["uri"], config["output_dir"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, ARTIFACT)
        if model.format is Format.ONNX:
            _save_onnx(model, folder, settings)
        else:
            _save_files(context, model, folder, settings)
        _add_preprocessing(context.model, folder, ONNX_NAME if model.format is Format.ONNX else None)
        fail_fast()
        try:
            client = connect(uri)
            with exclusive(uri):
                client.log_artifacts(run_id, str(folder), ARTIFACT)
                # The name may exist; any other trouble shows on the next line.
                with suppress(MlflowException):
                    client.create_registered_model(name)
                source = f"{client.get_run(run_id).info.artifact_uri}/{ARTIFACT}"
                return str(client.create_model_version(name, source, run_id, tags=settings).version), is_exported
        except MlflowException as error:
            raise RunError(f"Cannot register '{name}' at {uri}: {brief(error)}. Check tune.register.") from error


def _save_onnx(model: Model, folder: Path, settings: dict[str, str]) -> None:
    signature = ModelSignature(_schema(model.inputs), _schema(describe_onnx(model.path).outputs))
    # Left to itself, MLflow loads the model in a new process to guess these.
    graph, packages = onnx.load(model.path), ["onnx", "onnxruntime"]
    mlflow.onnx.save_model(graph, folder, signature=signature, metadata=settings, pip_requirements=packages)


def _save_files(context: RunContext, model: Model, folder: Path, settings: dict[str, str]) -> None:
    """Save the model as its own files. MLflow's torch flavours would pickle it, and loading a pickle runs code."""
    build, layout = context.build, locate([model.path])
    layout.copy_to(folder)
    with build.open() as graph:
        signature = ModelSignature(_schema(graph.inputs), _schema(graph.outputs_for(context.hints)))
    manifest = Manifest(signature=signature, metadata=settings)
    manifest.add_flavor(OWN_FLAVOUR, data=layout.entry.relative_to(layout.root).as_posix())
    manifest.save(str(folder / "MLmodel"))


def _add_preprocessing(source: Model, folder: Path, new_name: str | None) -> None:
    files = dict(source.task_files)
    if new_name and source.files:
        # A file that is named after the model's own, as a voice's JSON is, is found by that name.
        old_name = source.files[0].name
        files = {new_name + n.removeprefix(old_name) if n.startswith(old_name) else n: f for n, f in files.items()}
    for home in filter(None, (source.assets, source.origin)):
        files |= {n: home / n for n in asset_names(names_in(home)) if home == source.assets or is_pooling_file(n)}
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)


def _schema(specs: Sequence[TensorSpec]) -> Schema:
    def tensor(spec: TensorSpec) -> MlflowTensor:
        shape = [size if isinstance(size, int) else -1 for size in spec.shape or [-1]]
        return MlflowTensor(np.dtype(spec.dtype or object), shape, spec.name)

    return Schema([tensor(spec) for spec in specs])
