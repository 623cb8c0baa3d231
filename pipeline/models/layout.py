"""Which files make up a model, in a folder or in a hub repository's listing."""

import re
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import yaml

from pipeline.errors import RequestError, UnsupportedError, brief
from pipeline.files import read_json
from pipeline.models.model import Format
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.side_files import TOKENIZER_FILES, asset_names, names_in
from pipeline.models.sniff import already_converted, read_head, sniff
from pipeline.models.timm_config import timm_settings

# In order of preference; only one set of weights is ever needed.
WHOLE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
TRANSFORMERS_WEIGHTS = tuple(name for whole in WHOLE_WEIGHTS for name in (whole, f"{whole}.index.json"))
MODEL_SUFFIXES = (".onnx", ".pt2", ".pt", ".pth", ".ts", ".torchscript", ".gguf")
#: The MLflow flavour of a model that is stored as its own files.
OWN_FLAVOUR = "inference_pipeline"
#: The files that mark a frozen build and a chain of them. An exported MLflow model has one in its `data` folder.
FROZEN_MANIFEST, CHAIN_MANIFEST = "frozen.json", "chain.json"
#: The name of one file of a split model. llama.cpp is given the first, and finds the others by their names.
GGUF_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
ADAPTER_CONFIG = "adapter_config.json"
CTRANSLATE2_VOCABULARIES = ("vocabulary.json", "vocabulary.txt", "shared_vocabulary.json")
PREPROCESSORS = (*TOKENIZER_FILES[:2], "preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Layout:
    format: Format
    root: Path
    #: The file or folder that an engine opens.
    entry: Path
    #: Every file that defines the model, by its name under `root`.
    files: dict[str, Path]
    assets: Path | None = None

    def copy_to(self, folder: Path) -> None:
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


def choose_entry(names: Collection[str], where: str, option: str) -> str:
    """The weights file of a transformers model, or else the one model file among `names`."""
    weights = next((name for name in TRANSFORMERS_WEIGHTS if name in names and "config.json" in names), None)
    candidates = sorted(name for name in names if is_model_file(name) and not _is_later_part(name))
    # llama.cpp's former files have whisper.cpp's kind of name, and still lie beside their successors.
    candidates = [name for name in candidates if name.lower().endswith(MODEL_SUFFIXES)] or candidates
    if ADAPTER_CONFIG in names and (weights or not candidates):
        raise unmerged_adapter(where)
    if weights:
        return weights
    usual = [name for name in candidates if name in ("model.onnx", "onnx/model.onnx")]
    if len(candidates) == 1 or usual:
        return (usual or candidates)[0]
    if candidates:
        raise RequestError(f"{where} holds several models: {', '.join(candidates)}. Name one with {option}.")
    if "model.bin" in names and any(name in names for name in CTRANSLATE2_VOCABULARIES):
        raise already_converted(where)
    if "config.json" in names:
        raise RequestError(f"{where} has config.json but its weights are missing. Add model.safetensors.")
    raise RequestError(
        f"{where} holds no model. It needs config.json with model.safetensors, or a file ending in "
        f"{', '.join(MODEL_SUFFIXES[:4])} or .gguf."
    )


def is_model_file(name: str) -> bool:
    """Whether the name is that of a model in one file. whisper.cpp's are ggml-*.bin."""
    return name.lower().endswith(MODEL_SUFFIXES) or PurePosixPath(name).match("ggml-*.bin")


def unmerged_adapter(where: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where} holds a PEFT adapter such as LoRA ({ADAPTER_CONFIG}), which would not be applied. Merge it with "
        "peft's merge_and_unload() and save the result, or remove that file to run the base model."
    )


def _is_later_part(name: str) -> bool:
    return (part := GGUF_PART.fullmatch(name)) is not None and int(part["number"]) > 1


def companions(entry: Path) -> list[str]:
    """The further weight files that `entry` refers to, relative to its folder."""
    if entry.name.endswith(".index.json"):
        names = sorted(set(read_json(entry).get("weight_map", {}).values()))
    elif part := GGUF_PART.fullmatch(entry.name):
        names = [f"{part['stem']}-{n:05}-of-{part['count']}.gguf" for n in range(2, int(part["count"]) + 1)]
    elif entry.name not in TRANSFORMERS_WEIGHTS and sniff(entry) is Format.ONNX:
        names = describe_onnx(entry).weight_files
    else:
        names = []
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise RequestError(
                f"{entry} refers to weights outside its folder ({name}). Save it with the weights beside it."
            )
    return names


def locate(paths: Sequence[Path]) -> Layout:
    """The model at a file or folder. A list names one model and, optionally, the files that go with it."""
    if not paths:
        raise RequestError("No model file was given. Name a file or a folder.")
    if len(paths) > 1:
        return _locate_among(paths)
    path = paths[0]
    if not path.is_dir():
        if path.name in (*TRANSFORMERS_WEIGHTS, "config.json") and (path.parent / "config.json").is_file():
            return locate([path.parent])
        return _single_file(path)
    if frozen_folder(path):
        raise UnsupportedError(f"{path} is an exported model, which is already built. Run it with model=files.")
    if (path / "MLmodel").is_file() and (named := path / mlflow_entry(path / "MLmodel")) != path:
        return _single_file(named)
    names = names_in(path)
    entry = choose_entry(names, str(path), "model.path")
    if entry not in TRANSFORMERS_WEIGHTS:
        return _single_file(path / entry)
    code = [name for name in names if name.endswith(".py")] if has_own_code(path) else []
    weights = [entry, *companions(path / entry)]
    for name in weights:
        read_head(path / name)
    files = {name: path / name for name in (*weights, *asset_names(names), *code)}
    return Layout(Format.TRANSFORMERS, path, path, files, assets=path)


def has_own_code(folder: Path) -> bool:
    return "auto_map" in read_json(folder / "config.json")


def frozen_folder(path: Path) -> Path | None:
    """The frozen build, if `path` is one or is an exported model."""
    folder = path / "data" if (path / "MLmodel").is_file() else path
    if folder != path and (folder / CHAIN_MANIFEST).is_file():
        raise UnsupportedError(
            "This model is an exported chain of steps, and `model` names one model. Load it with mlflow.pyfunc, or "
            f"run one step: model=files model.path={folder / 'steps' / 'NAME'}."
        )
    return folder if (folder / FROZEN_MANIFEST).is_file() else None


def mlflow_entry(mlmodel: Path) -> str:
    """The model file that an MLflow model's manifest names."""
    try:
        flavours = yaml.safe_load(mlmodel.read_bytes())["flavors"]
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise RequestError(f"{mlmodel} is not an MLflow manifest: {brief(error)}. Log it again.") from error
    if "onnx" in flavours:
        entry = str(flavours["onnx"]["data"])
    elif OWN_FLAVOUR in flavours:
        entry = str(flavours[OWN_FLAVOUR]["data"])
    elif "pytorch" in flavours:
        data = flavours["pytorch"]["model_data"]
        entry = f"{data}/model.pt2" if (mlmodel.parent / data / "model.pt2").exists() else f"{data}/model.pth"
    else:
        raise UnsupportedError(
            f"The MLflow model has the flavours {', '.join(flavours)}. Log it with mlflow.onnx or mlflow.pytorch."
        )
    if Path(entry).is_absolute() or ".." in Path(entry).parts:
        raise RequestError(f"{mlmodel} names a file outside its folder ({entry}). Log the model again.")
    return entry


def _single_file(entry: Path) -> Layout:
    model_format = sniff(entry)
    if entry.is_symlink() and not all((entry.parent / name).exists() for name in companions(entry)):
        return _single_file(entry.parent / entry.readlink())
    if model_format in (Format.GGUF, Format.WHISPER):
        # It holds its own tokenizer, so nothing else beside it counts.
        parts = {name: entry.parent / name for name in (entry.name, *companions(entry))}
        for part in parts.values():
            read_head(part)
        return Layout(model_format, entry.parent, entry, parts)
    # Published ONNX files lie in onnx/, one level below their tokenizer.
    homes = [entry.parent, entry.parent.parent] if entry.parent.name == "onnx" else [entry.parent]
    assets = next(filter(_has_preprocessor, homes), None)
    root = assets or entry.parent
    files = [entry, *(entry.parent / name for name in companions(entry))]
    if model_format is Format.ONNX:
        describe_onnx(entry).check_weights(entry)
    if assets:
        files += [assets / name for name in asset_names(names_in(assets))]
    return Layout(model_format, root, entry, {f.relative_to(root).as_posix(): f for f in files}, assets)


def _has_preprocessor(folder: Path) -> bool:
    if any((folder / name).is_file() for name in PREPROCESSORS):
        return True
    # Any other program's config.json may lie beside a lone model file.
    with suppress(RequestError, TypeError):
        return bool(timm_settings(folder))
    return False


def _locate_among(paths: Sequence[Path]) -> Layout:
    for path in paths:
        if not path.is_dir():
            read_head(path)
    models = [p for p in paths if is_model_file(p.name) or p.name in TRANSFORMERS_WEIGHTS]
    layout = locate(models[:1] or paths[:1])
    # A Piper voice's settings are in the file of its name with .json added.
    known = {file.resolve() for file in (*layout.files.values(), Path(f"{layout.entry}.json"))}
    if strays := [str(path) for path in paths if path.resolve() not in known]:
        raise RequestError(
            f"The model in {layout.entry} does not use {', '.join(strays)}. "
            "List one model, with its weight files beside it."
        )
    return layout
