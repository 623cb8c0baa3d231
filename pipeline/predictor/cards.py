"""Give a run's streams a device each, as far as the machine has more of the kind."""

import logging
from collections.abc import Callable
from dataclasses import replace

from pipeline.build.build import Build
from pipeline.config.device_index import named_device_index
from pipeline.devices.device import Device, DeviceType
from pipeline.engines.choice import open_device
from pipeline.errors import RequestError, UnavailableError, UnsupportedError
from pipeline.predictor.context import RunContext

log = logging.getLogger(__name__)


def on_all_cards(context: RunContext, build: Build, build_on: Callable[[Device], Build]) -> Build:
    """`build_on` makes the same build on another device, gate included. A run that names an index stays there."""
    streams, engine, first = context.number("streams") or 1, build.engine, build.target.device
    has_several = first.type in (DeviceType.CUDA, DeviceType.TPU) or engine.splits_the_cpu
    is_named = named_device_index(context.config, context.record.overrides) is not None
    if is_named or not has_several or context.config.job.get("executor") == "ray":
        return build
    others, gated = list[Device](), {build.device.name}
    for device in (replace(first, index=index) for index in range(1, streams)):
        try:
            name = open_device(engine, device)
        except (UnavailableError, UnsupportedError) as refusal:
            log.info("%d streams share %d device%s. %s", streams, device.index, "s" * (device.index > 1), refusal)
            break
        # The gate's verdict holds for one kind of card.
        if name not in gated and build_on(device).identity() != build.identity():
            raise RequestError(
                f"{device} ({name}) needs another build than {first} ({build.device.name}), so they cannot share a "
                f"job. Name the engine and its fusion, or keep to one card with device={first}."
            )
        others.append(device)
        gated.add(name)
    return replace(build, other_devices=tuple(others))
