"""From what was asked for to a device that an engine has really opened."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Engine
from pipeline.engines.registry import engines_for
from pipeline.errors import RequestError, UnavailableError, UnsupportedError


@dataclass(frozen=True)
class DeviceRequest:
    type: str = "auto"
    index: int = 0
    allow_software: bool = False

    def __str__(self) -> str:
        if self.type in ("auto", "gpu"):
            return f"{self.type}:{self.index}" if self.index else self.type
        return str(self.candidates()[0])

    def candidates(self) -> list[Device]:
        """Best first."""
        gpu = Device.metal(self.index) if sys.platform == "darwin" else Device.cuda(self.index)
        if self.type == "gpu":
            return [gpu]
        if self.type == "auto":
            # An index names an accelerator, so the CPU cannot stand in for it.
            return [gpu] if self.index else [gpu, Device.cpu()]
        return [Device(DeviceType.parse(self.type), self.index)]


@dataclass(frozen=True)
class DeviceChoice:
    device: Device
    name: str
    reason: str


def open_device(engine: Engine, device: Device) -> str:
    """Prove that `engine` can use `device`, and return the hardware's name."""
    if device.type not in engine.devices:
        able = [other.name for other in engines_for(None) if device.type in other.devices]
        fix = f"Use engine={' or '.join(able)}" if able else "No bundled engine does; use device=auto"
        raise UnsupportedError(f"{engine.name} does not run on {device.type}. {fix}.")
    if device.type is DeviceType.CPU and device.index:
        raise UnavailableError(f"There is no {device}: all cores together are one device. Use device=cpu.")
    engine.require_installed()
    return engine.probe(device)


def choose_device(request: DeviceRequest, engines: Sequence[Engine]) -> DeviceChoice:
    """The first candidate that any of `engines` opens."""
    refusals: list[RequestError] = []
    for device in request.candidates():
        for engine in engines:
            try:
                name = open_device(engine, device)
            except (UnavailableError, UnsupportedError) as refusal:
                refusals.append(refusal)
                continue
            return DeviceChoice(device, name, _reason(request, engine, refusals))
    # What this machine lacks says more than what an engine never does.
    missing = [refusal for refusal in refusals if isinstance(refusal, UnavailableError)]
    causes = "\n  ".join(dict.fromkeys(map(str, missing or refusals)))
    kind = UnavailableError if missing else UnsupportedError
    raise kind(f"Cannot open device {request}.\n  {causes}\n`pipeline devices` shows what works here.")


def count_devices(kind: DeviceType) -> int:
    count = 0
    for engine in engines_for(None):
        try:
            while True:
                open_device(engine, Device(kind, count))
                count += 1
        except (UnavailableError, UnsupportedError):
            continue
    return count


def _reason(request: DeviceRequest, engine: Engine, refusals: list[RequestError]) -> str:
    if request.type not in ("auto", "gpu"):
        return "requested"
    return " ".join([f"The best device that {engine.name} opens.", *map(str, refusals)])
