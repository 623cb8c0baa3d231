"""The onnxruntime package, which two wheels supply under one name, and its WebGPU plug-in, held to one adapter."""

import functools
import importlib.metadata
import importlib.util
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from pipeline.devices import vulkan
from pipeline.engines.onnxruntime.providers import WEBGPU
from pipeline.errors import UnavailableError
from pipeline.process.variables import variables

WHEELS = ("onnxruntime", "onnxruntime-gpu")
SWITCH_TO_GPU = (
    "Run `make install-gpu`, or `pip uninstall -y onnxruntime onnxruntime-gpu && "
    "pip install 'onnxruntime-gpu[cuda,cudnn]'`"
)


def import_runtime() -> Any:
    import onnxruntime

    # The variable comes too late when the user imported onnxruntime before us.
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()
    return onnxruntime


@functools.cache
def load_cuda_libraries() -> list[str]:
    """Load pip's CUDA libraries, which the system's loader does not find. Returns the names of those that failed."""
    # It reports on standard output, where a command's JSON goes.
    with redirect_stdout(io.StringIO()) as printed:
        import_runtime().preload_dlls()
    return re.findall(r"Failed to load (\S+):", printed.getvalue())


def wheel_clash() -> str | None:
    """A warning if both wheels are installed: the last has overwritten the other, and removing either breaks both."""
    homes = {}
    for wheel in WHEELS:
        with suppress(importlib.metadata.PackageNotFoundError):
            found = importlib.metadata.distribution(wheel)
            homes[f"{wheel} {found.version}"] = found.locate_file("")
    if len(homes) < 2 or len(set(homes.values())) > 1:
        return None
    return f"{' and '.join(homes)} are both installed, and overwrite each other's files. {SWITCH_TO_GPU}."


def require_webgpu() -> None:
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        raise UnavailableError("onnxruntime reaches Vulkan through an extra. Run `make install-vulkan`.")


@contextmanager
def on_webgpu_adapter(options: Any, index: int) -> Iterator[None]:
    """Point `options` at one Vulkan adapter. Create the session from them inside this block."""
    with vulkan.showing_only(index):
        options.add_provider_for_devices([_entry()], {"dawnBackendType": "Vulkan"})
        yield


@functools.cache
def _entry() -> Any:
    """The plug-in's device entry. Entries mirror the PCI bus, and any leads to the adapter that the loader shows."""
    import onnxruntime_ep_webgpu as plug_in

    ort = import_runtime()
    # With no GPU on the bus there is an entry only under this variable, which also logs a warning.
    for settings in ({}, {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}):
        with variables(settings):
            ort.register_execution_provider_library("pipeline_webgpu", plug_in.get_library_path())
        if entries := [entry for entry in ort.get_ep_devices() if entry.ep_name == WEBGPU]:
            return entries[0]
        ort.unregister_execution_provider_library("pipeline_webgpu")
    raise UnavailableError("onnxruntime's WebGPU provider offers no device. Upgrade onnxruntime-ep-webgpu.")
