"""XLA, through JAX and torchax: the engine for TPUs."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from dataclasses import replace

from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Engine, Session, Target
from pipeline.engines.xla import devices as xla_devices
from pipeline.errors import UnavailableError, UnsupportedError
from pipeline.models.model import TORCH_FORMATS, Format, Model


class XlaEngine(Engine):
    name = extra = "xla"
    package = "torchax"
    formats = TORCH_FORMATS - {Format.TORCHSCRIPT}
    devices = (DeviceType.CPU, DeviceType.CUDA, DeviceType.TPU)
    option_names = switches = ("buckets",)
    eager_twin = "torch"
    compiles = compiles_on_call = splits_the_cpu = True
    checks_indices = False

    def precisions(self, device: Device) -> Sequence[str]:
        return ("fp32", "bf16") if device.type is DeviceType.TPU else ("fp32", "fp16", "bf16")

    def runs_processing(self, target: Target) -> bool:
        return True

    def version(self) -> str:
        return f"{importlib.metadata.version('jax')} (torchax {super().version()})"

    def require_installed(self) -> None:
        super().require_installed()
        if importlib.util.find_spec("jax") is None:
            raise UnavailableError('xla has torchax but no JAX. Run pip install ".[xla]" in the project folder.')

    def probe(self, device: Device) -> str:
        return xla_devices.probe(device)

    def uses_tf32(self, target: Target) -> bool | None:
        return False

    def is_exclusive(self, device: Device) -> bool:
        return xla_devices.would_take_the_tpu()

    def imports(self, model: Model) -> Sequence[str]:
        from pipeline.engines.torch import TorchEngine

        # Not JAX: it must not be forked once it has looked for devices, and plug-ins look as they are imported.
        return TorchEngine().imports(model)

    def open(self, model: Model, target: Target) -> Session:
        if model.precision not in ("fp32", "fp16", "bf16"):
            raise UnsupportedError(f"xla cannot run {model.name}, which is {model.precision}. Use engine=torch.")
        device = xla_devices.jax_device(target.device, target.threads)
        from pipeline.engines.xla.session import XlaSession

        return XlaSession(model, target, device, **self.options)

    def open_streams(self, model: Model, target: Target, count: int) -> list[Session]:
        """One session for all streams: a compiled program keeps no state, and callers share XLA's one thread pool."""
        session = self.open(model, replace(target, threads=target.threads * count))
        session.threads = target.threads
        return [session] * count
