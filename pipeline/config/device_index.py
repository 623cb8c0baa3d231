"""Whether a run asks for its device by number. A worker imports this, so it keeps clear of Hydra."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

#: `device=cuda:0` or `device.index=0`, for a run or for a step.
NAMES_AN_INDEX = re.compile(r"([^=]*[.+])?device(\.index=|=\W?\w+\\?:)")


def named_device_index(config: Mapping[str, Any], overrides: Sequence[str]) -> int | None:
    """None if it names none. In a config, 0 is also the default, so only an override or a provider can name that."""
    for provider in config["engine"].get("providers", ()):
        if isinstance(provider, Mapping) and type(provider.get("device_id")) is int:
            return int(provider["device_id"])
    index = int(config["device"]["index"])
    return index if index or any(map(NAMES_AN_INDEX.match, overrides)) else None
