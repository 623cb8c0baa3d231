"""What an engine implements. Engines know nothing of tasks, timing, Hydra or MLflow."""

import importlib.metadata
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType
from pipeline.errors import RequestError, UnavailableError, suggest
from pipeline.models.model import Arrays, Format, Model, TensorSpec


@dataclass(frozen=True)
class Target:
    """Where and how a model is to run."""

    device: Device
    precision: str
    threads: int
    #: Whether idle threads may spin. It cuts latency, and starves any other work in the process.
    spin: bool = True


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    milliseconds: float
    count: int = 1


class Session(ABC):
    """One model, opened. `Graph` checks the inputs before they get here."""

    #: Left empty, the model's own signature is used.
    inputs: Sequence[TensorSpec] = ()
    #: Left empty, they are read off a run.
    outputs: Sequence[TensorSpec] = ()
    #: The thread count that the runtime reports, where it has one to report.
    threads: int | None = None
    #: Nodes per provider.
    placement: Mapping[str, int] = {}
    #: Seconds spent compiling so far, for an engine that compiles.
    compile_s: float | None = None

    @abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """Return finished arrays in host memory, which no later call overwrites."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release what dropping the object would not."""


class Engine(ABC):
    """One runtime. It is pickled into each worker, so keep native objects in the `Session`."""

    name: str
    #: What `open` takes. A torch model is exported for an engine that takes ONNX.
    formats: Collection[Format] = (Format.ONNX,)
    devices: Collection[DeviceType] = (DeviceType.CPU,)
    #: The importable package behind the engine, and the extra that installs it.
    package: str | None = None
    extra: str | None = None
    #: The valid keys of `options`; None takes any.
    option_names: Collection[str] | None = None
    takes_providers = False
    #: The engine turns the model into something of its own, so every build must pass the gate.
    compiles = False
    #: It compiles when it meets new shapes, so a job shows it some before the clock starts.
    compiles_on_call = False
    #: How an ONNX graph of matrix products is made int8 for it: `dynamic` operators, or `weights` alone.
    int8_recipe = "dynamic"
    #: It runs fp16 only from an ONNX file that is fp16.
    needs_fp16_file = False

    options: Mapping[str, Any] = {}
    strict = False
    providers: Sequence[Any] = ()

    def __init__(
        self, options: Mapping[str, Any] | None = None, strict: bool = False, providers: Sequence[Any] = ()
    ) -> None:
        self.options, self.strict, self.providers = dict(options or {}), strict, list(providers)

    @abstractmethod
    def open(self, model: Model, target: Target) -> Session: ...

    @property
    def fusion(self) -> str:
        """Whether to fuse an ONNX graph into ONNX Runtime's own operators: on, off or auto."""
        return "off"

    def precisions(self, device: Device) -> Sequence[str]:
        """What an fp32 model can be run at. Any model also runs at its own precision."""
        return ("fp32",)

    def profile(self, model: Model, target: Target, batches: Sequence[Arrays], trace: Path) -> list[OperatorTime]:
        """Run `batches` under the runtime's profiler, after a warm-up, and write a Chrome trace."""
        raise NotImplementedError

    def open_streams(self, model: Model, target: Target, count: int) -> list[Session]:
        """Sessions for `count` callers at once, each with `target.threads`. They may share their weights."""
        return [self.open(model, target) for _ in range(count)]

    def best_streams(self, model: Model, target: Target) -> int:
        """How many parallel callers give the highest throughput."""
        return 1

    def imports(self, model: Model) -> Sequence[str]:
        """Modules that `open` needs. Benchmark processes are forked after these, so none may touch a device."""
        return ()

    def probe(self, device: Device) -> str:
        """Really use `device` and return its name, or raise `UnavailableError` with the cause and the fix."""
        if device.type is DeviceType.CPU:
            return cpu_name()
        raise NotImplementedError(f"{type(self).__name__} lists {device.type}, so it must implement probe().")

    def version(self) -> str:
        return importlib.metadata.version(self.package) if self.package else "unknown"

    def check_options(self) -> None:
        """Runs before anything slow does."""
        for key in self.options:
            if self.option_names is not None and key not in self.option_names:
                raise RequestError(f"{self.name} has no option '{key}'. {suggest(key, self.option_names)}")
        if self.providers and not self.takes_providers:
            raise RequestError(f"{self.name} has no execution providers. Remove them, or use engine=onnxruntime.")

    def provider_device(self) -> Device | None:
        """The device that the engine's own settings imply, if they do."""
        return None

    def require_installed(self) -> None:
        if self.package and importlib.util.find_spec(self.package) is None:
            install = f'".[{self.extra}]" in the project folder' if self.extra else self.package
            raise UnavailableError(f"{self.name} is not installed. Run pip install {install}.")
