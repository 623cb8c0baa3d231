"""PyTorch through `torch.compile`."""

import os
import shutil

from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Session, Target
from pipeline.engines.torch import TorchEngine
from pipeline.engines.torch.engine import CUDA_OPTIONS
from pipeline.errors import UnavailableError, not_one_of
from pipeline.models.model import TORCH_FORMATS, Format, Model

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# torch's own CUDA graphs work on one thread only, and it drops them silently where capture fails. Ours stand in.
WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class TorchCompileEngine(TorchEngine):
    name = "torch_compile"
    formats = TORCH_FORMATS - {Format.TORCHSCRIPT}
    text_formats = seq2seq_formats = speech_formats = ()
    devices = (DeviceType.CPU, DeviceType.CUDA, DeviceType.METAL)
    option_names = ("mode", "dynamic", *CUDA_OPTIONS)
    switches = ("dynamic", *CUDA_OPTIONS)
    eager_twin = "torch"
    compiles = compiles_on_call = True

    def check_options(self) -> None:
        super().check_options()
        if (mode := self.options.get("mode", "default")) not in MODES:
            raise not_one_of("engine.options.mode", mode, MODES)

    def probe(self, device: Device) -> str:
        if device.type is DeviceType.CPU and not shutil.which(os.environ.get("CXX", "g++")):
            raise UnavailableError("torch_compile needs a C++ compiler. Install g++, or name one in CXX.")
        return super().probe(device)

    def open(self, model: Model, target: Target) -> Session:
        from pipeline.engines.torch.cuda import CudaOptions
        from pipeline.engines.torch_compile.session import CompiledSession

        cuda = {key: value for key, value in self.options.items() if key in CUDA_OPTIONS}
        mode = self.options.get("mode", "default")
        if target.device.type is DeviceType.CUDA and mode in WITHOUT_GRAPHS:
            mode, cuda = WITHOUT_GRAPHS[mode], {"cuda_graphs": True, **cuda}
        return CompiledSession(model, target, mode, self.options.get("dynamic", True), CudaOptions(**cuda))

    def best_streams(self, model: Model, target: Target) -> int:
        return 1
