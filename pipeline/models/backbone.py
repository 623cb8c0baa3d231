"""A detector whose config names one of timm's plain ResNets gets transformers' own, which needs no torchvision."""

from pathlib import Path
from typing import Any

import transformers

from pipeline.files import read_json
from pipeline.models.timm_config import import_timm

#: The detectors that keep their backbone under the name `model`.
DETECTORS = ("detr", "table-transformer", "conditional_detr", "deformable_detr")
#: The kind of block, and how many each stage has.
RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
STAGES = ("stem", "stage1", "stage2", "stage3", "stage4")


def without_timm(folder: Path) -> dict[str, Any]:
    """The arguments of `from_pretrained` that settle the backbone. Empty if it is not timm's."""
    if (stated := read_json(folder / "config.json")).get("model_type") not in DETECTORS:
        return {}
    kind: Any = transformers.CONFIG_MAPPING[stated["model_type"]]
    config = kind.from_dict(kind.get_config_dict(folder)[0] | _older_backbone(stated))
    if (theirs := config.backbone_config).model_type != "timm_backbone":
        return {}
    is_dilated = getattr(theirs, "output_stride", None) not in (None, 32)
    if theirs.backbone not in RESNETS or is_dilated:
        import_timm(f"The {'dilated ' * is_dilated}backbone {theirs.backbone}")
        return {"config": config}
    block, depths = RESNETS[theirs.backbone]
    settings: dict[str, Any] = {
        "num_channels": theirs.num_channels,
        "layer_type": block,
        "depths": depths,
        "hidden_sizes": [width * (4 if block == "bottleneck" else 1) for width in (64, 128, 256, 512)],
        "out_features": [STAGES[index] for index in theirs.out_indices],
    }
    config.backbone_config = transformers.ResNetConfig(**settings)
    return {"config": config, "key_mapping": _weight_names()}


def _older_backbone(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4's `backbone_kwargs` as a `backbone_config`. Without one, the hub is asked about timm's name."""
    given = dict(config.get("backbone_kwargs") or {})
    is_timm = config.get("use_timm_backbone") and config.get("backbone") and not config.get("backbone_config")
    if not (is_timm and given.keys() - {"in_chans", "output_stride"} == {"out_indices"}):
        return {}
    given["num_channels"] = given.pop("in_chans", config.get("num_channels", 3))
    if config.get("dilation"):
        given.setdefault("output_stride", 16)
    return {"backbone_config": {"model_type": "timm_backbone", "backbone": config["backbone"], **given}}


def _weight_names() -> dict[str, str]:
    """From patterns of timm's names to transformers' names."""
    names = {
        r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
        r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    }
    in_block = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for layer in range(3):
        in_block |= {f"conv{layer + 1}": f"layer.{layer}.convolution", f"bn{layer + 1}": f"layer.{layer}.normalization"}
    for stage in range(4):
        for old, new in in_block.items():
            names[rf"\.model\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".model.encoder.stages.{stage}.layers.\1.{new}."
    return names
