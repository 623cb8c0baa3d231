"""What the bundled configs name."""

import functools
from pathlib import Path

import yaml

from pipeline.config.schema import GROUP_SCHEMAS, REQUIRED

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
BUNDLED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@functools.cache
def bundled_options(group: str) -> dict[str, str]:
    """The group's options, or the stages, by their `_target_`."""
    if group == "stages":
        stages = yaml.safe_load((BUNDLED / "config.yaml").read_bytes())["stages"]
        return {stage["_target_"]: name for name, stage in stages.items()}
    targets = {name: getattr(schema, "_target_", None) for name, schema in GROUP_SCHEMAS.get(group, {}).items()}
    for file in (BUNDLED / group).glob("*.yaml") if group in GROUP_SCHEMAS else ():
        targets[file.stem] = yaml.safe_load(file.read_bytes()).get("_target_", targets.get(file.stem))
    return {target: name for name, target in targets.items() if target and target != REQUIRED}
