"""`pipeline devices`: each device against each engine, by really opening it."""

import argparse
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from pipeline.cli.terminal import print_table
from pipeline.devices.choice import open_device
from pipeline.devices.cpu import usable_cores
from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Engine
from pipeline.engines.registry import bundled_engines
from pipeline.errors import UnavailableError, UnsupportedError


@dataclass(frozen=True)
class Cell:
    device: str
    engine: str
    available: bool
    #: False where the engine never runs on this kind of device.
    supported: bool = True
    name: str | None = None
    #: The cause and the fix.
    reason: str | None = None


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("pipeline devices", description="Show what runs where on this machine.")
    parser.add_argument("--json", action="store_true", help="print one object for each device and engine")
    as_json = parser.parse_args(arguments).json
    engines = bundled_engines()
    rows = list(_rows(engines))
    if as_json:
        print(json.dumps([asdict(cell) for row in rows for cell in row], indent=2))
        return 0
    print_table(["device", "name", *(engine.name for engine in engines)], map(_table_row, rows))
    print(f"\nUsable cores: {usable_cores()}. A dash: the engine never runs on that device.\n")
    for row in rows:
        for reason in dict.fromkeys(cell.reason for cell in row if cell.supported and not cell.available):
            print(f"{row[0].device}, {' and '.join(cell.engine for cell in row if cell.reason == reason)}: {reason}")
        if not any(cell.supported for cell in row):
            print(f"{row[0].device}: No bundled engine runs on it. Use device=auto.")
    return 0


def _rows(engines: list[Engine]) -> Iterator[list[Cell]]:
    for kind in DeviceType:
        for index in itertools.count():
            row = [_cell(engine, Device(kind, index)) for engine in engines]
            found = any(cell.available for cell in row)
            if found or index == 0:
                yield row
            if not found:
                break


def _cell(engine: Engine, device: Device) -> Cell:
    try:
        return Cell(str(device), engine.name, available=True, name=open_device(engine, device))
    except (UnavailableError, UnsupportedError) as refusal:
        supported = isinstance(refusal, UnavailableError)
        return Cell(str(device), engine.name, available=False, supported=supported, reason=str(refusal))


def _table_row(row: list[Cell]) -> list[str]:
    name = next((cell.name for cell in row if cell.name), "")
    return [row[0].device, name, *("yes" if cell.available else "no" if cell.supported else "-" for cell in row)]
