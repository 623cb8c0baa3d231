"""PyTorch through `torch.compile`."""

import os
import shutil

from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Session, Target
from pipeline.engines.torch import TorchEngine
from pipeline.errors import RequestError, UnavailableError, suggest
from pipeline.models.model import TORCH_FORMATS, Format, Model

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class TorchCompileEngine(TorchEngine):
    name = "torch_compile"
    formats = TORCH_FORMATS - {Format.TORCHSCRIPT}
    option_names = ("mode", "dynamic")
    compiles = compiles_on_call = True

    def check_options(self) -> None:
        super().check_options()
        if (mode := self.options.get("mode", "default")) not in MODES:
            raise RequestError(f"engine.options.mode cannot be '{mode}'. {suggest(str(mode), MODES)}")
        if not isinstance(self.options.get("dynamic", True), bool):
            raise RequestError("engine.options.dynamic is true or false.")

    def probe(self, device: Device) -> str:
        if device.type is DeviceType.CPU and not shutil.which(os.environ.get("CXX", "g++")):
            raise UnavailableError("torch_compile needs a C++ compiler. Install g++, or name one in CXX.")
        return super().probe(device)

    def open(self, model: Model, target: Target) -> Session:
        from pipeline.engines.torch_compiled_session import CompiledSession

        return CompiledSession(model, target, **self.options)

    def best_streams(self, model: Model, target: Target) -> int:
        return 1
