"""Copies the files that a build and its task read into one folder, less what they say of this machine."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline.errors import UnsupportedError
from pipeline.files import read_json, write_json
from pipeline.models.layout import companions
from pipeline.models.model import Format, Model
from pipeline.models.onnx_file import DESCRIBED, describe_onnx
from pipeline.models.side_files import asset_names, names_in

FOLDERS = (Format.GENAI, Format.MLX, Format.CTRANSLATE2)
PICKLED_WEIGHTS = "pytorch_model.bin"
#: Where transformers notes the place that it read a model from.
PLACE_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")
#: torch's exporter notes each operator's Python stack under such keys.
EXPORTER_NOTES = ("pkg.torch", "pkg.onnxscript")


class FileCopier:
    """Each folder that files come from becomes one folder here, so that files which belong together stay so."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[Path, str] = {Path(): "."}

    def with_weights(self, model: Model) -> Model:
        """Copy what an engine opens. Returns the model as it is to be stored."""
        if model.format is Format.TRANSFORMERS:
            # Its own code is refused earlier, so any that lies beside it is not run.
            names = [file.relative_to(model.path).as_posix() for file in model.files if file.suffix != ".py"]
            files = [self._copy(model.path, name, "model") for name in names]
        elif model.format in FOLDERS:
            found = (file for file in sorted(model.path.rglob("*")) if file.is_file() and file.suffix != ".py")
            files = [self._copy(model.path, file.relative_to(model.path).as_posix(), "build") for file in found]
        elif model.format is Format.PYTHON:
            files = []
        else:
            names = [model.path.name, *companions(model.path)]
            files = [self._copy(model.path.parent, name, "build", name == model.path.name) for name in names]
        if model.format is Format.ONNX:
            self._finish_onnx(model.path)
            for encoder in (file for file in model.task_files.values() if file.suffix == ".onnx"):
                self._copy(encoder.parent, encoder.name, "build")
                self._finish_onnx(encoder)
        factory = model.factory if model.format is Format.PYTHON else None
        return replace(self._with_side_files(model), files=tuple(files), factory=factory)

    def without_weights(self, source: Model, built: Model) -> Model:
        """Copy what a task reads of the source. Where that is the weights' file, the build's stands in."""
        if source.format is Format.TRANSFORMERS:
            self._copy_side_files(source.path, "model")
        else:
            self._names[source.path] = self.name_of(built.path)
        return replace(self._with_side_files(source), files=(), factory=None)

    def name_of(self, path: Path) -> str:
        """Its place in the folder. A file that is not there yet is copied."""
        if path not in self._names:
            self._copy(path.parent, path.name, "task")
        return self._names[path]

    def _with_side_files(self, model: Model) -> Model:
        for home in filter(None, (model.assets, model.origin)):
            self._copy_side_files(home, "model")
        return model

    def _copy_side_files(self, home: Path, role: str) -> None:
        self._home(home, role)
        for name in asset_names(names_in(home)):
            self._copy(home, name, role)

    def _home(self, home: Path, role: str) -> str:
        if home not in self._names:
            taken = set(self._names.values())
            self._names[home] = next(n for n in (role, *(f"{role}_{n}" for n in range(2, 1000))) if n not in taken)
            (self._folder / self._names[home]).mkdir()
        return self._names[home]

    def _copy(self, home: Path, name: str, role: str, is_entry: bool = False) -> Path:
        if (file := home / name) in self._names:
            return file
        copy = self._folder / self._home(home, role) / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.name.startswith(PICKLED_WEIGHTS) and not is_entry:
            _as_safetensors(file, copy := copy.with_name("model.safetensors"))
        elif file.name.endswith("config.json") and isinstance(settings := read_json(file), dict):
            if (kept := _without_places(settings)) == settings:
                shutil.copyfile(file, copy)
            else:
                copy.write_text(json.dumps(kept, indent=2), encoding="utf-8")
        else:
            shutil.copyfile(file, copy)
        self._names[file] = copy.relative_to(self._folder).as_posix()
        return file

    def _finish_onnx(self, file: Path) -> None:
        copy = self._folder / self._names[file]
        write_json(copy.with_name(copy.name + DESCRIBED), asdict(describe_onnx(file)))
        _drop_exporter_notes(copy)


def _without_places(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not (key in PLACE_KEYS and str(value).startswith("/"))}
    return {key: _without_places(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _as_safetensors(pickled: Path, to: Path) -> None:
    from safetensors.torch import save_file

    from pipeline.models.trust import load_pickle

    if pickled.name != PICKLED_WEIGHTS:
        raise UnsupportedError(
            f"The weights beside {pickled} are pickles in several parts, and an export holds no pickle. Save the "
            "model as safetensors, or export a run on an engine that converts it."
        )
    # Cloned, since safetensors refuses tied weights.
    weights = {name: tensor.contiguous().clone() for name, tensor in load_pickle(pickled, False).items()}
    save_file(weights, to, {"format": "pt"})


def _drop_exporter_notes(file: Path) -> None:
    import onnx

    def clear(graph: Any) -> int:
        count = 0
        for part in (graph, *graph.node, *getattr(graph, "value_info", ())):
            if any(note.key.startswith(EXPORTER_NOTES) for note in part.metadata_props):
                part.ClearField("metadata_props")
                count += 1
        inner = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
        return count + sum(map(clear, inner))

    model = onnx.load(file, format="protobuf", load_external_data=False)
    if sum(map(clear, (model.graph, *model.functions))):
        file.write_bytes(model.SerializeToString())
