"""What the config.json of a timm checkpoint says. Only its class names need timm itself, once."""

import functools
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.cache.store import cached_fact, key_of
from pipeline.errors import UnavailableError, brief, require_package
from pipeline.files import read_json_if_present

INSTALL = "Install the torchvision that was built for this torch, from the same place as torch."


def is_timm(config: Mapping[str, Any]) -> bool:
    """Whether timm saved it, or transformers' wrapper of timm. Neither writes `id2label`."""
    return (
        "architecture" in config and "id2label" not in config and ("pretrained_cfg" in config or "input_size" in config)
    )


def timm_settings(folder: Path | None) -> dict[str, Any]:
    """The checkpoint's `pretrained_cfg`, with what overrides it. Empty for a model that is not timm's."""
    config = read_json_if_present(folder / "config.json") if folder else {}
    return {**config.get("pretrained_cfg", {}), **config} if is_timm(config) else {}


def class_count(config: Mapping[str, Any]) -> int:
    if config.get("architectures") == ["TimmWrapperModel"]:
        return 0
    return int(config.get("num_classes", config.get("pretrained_cfg", {}).get("num_classes", 1000)))


def require_timm(needed_by: str = "A timm checkpoint") -> None:
    for package in ("timm", "torchvision"):
        require_package(package, "timm", needed_by)


@functools.cache
def import_timm(needed_by: str = "A timm checkpoint") -> Any:
    require_timm(needed_by)
    try:
        return importlib.import_module("timm")
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"{needed_by} needs timm, which fails to import: {brief(error)}. {INSTALL}") from error


def class_names(config: Mapping[str, Any]) -> list[str]:
    """The checkpoint's `label_names`, or else ImageNet's, which timm tells from the number of classes."""
    settings = {**config.get("pretrained_cfg", {}), **config}
    count, names = class_count(settings), settings.get("label_names") or settings.get("labels")
    names = names or cached_fact(key_of("imagenet names", count), lambda: _imagenet_names(count))
    by_index = {int(index): name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    return [str(by_index.get(index, f"LABEL_{index}")) for index in range(count)]


def _imagenet_names(count: int) -> list[str]:
    data = import_timm().data
    if not (subset := data.infer_imagenet_subset({"num_classes": count})):
        return []
    info = data.ImageNetInfo(subset)
    return [info.index_to_description(index) for index in range(count)]
