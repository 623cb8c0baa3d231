"""PyTorch, eager."""

import importlib.metadata
import math
from collections.abc import Sequence
from pathlib import Path

from pipeline.devices import vulkan
from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType, require_macos
from pipeline.devices.nvidia import no_cuda_because
from pipeline.engines.base import DeviceFacts, Engine, OperatorTime, Session, Target, overlapping_streams
from pipeline.engines.decoder import Decoder
from pipeline.engines.recogniser import Recogniser
from pipeline.engines.seq2seq import Seq2SeqDecoder
from pipeline.errors import UnavailableError, UnsupportedError, brief
from pipeline.files import read_json
from pipeline.models.model import TORCH_FORMATS, Arrays, Format, Model
from pipeline.speech.whisper import Whisper

MOST_STREAMS = 4
CUDA_ONLY = ("tf32", "cuda_graphs")
CUDA_OPTIONS = (*CUDA_ONLY, "pin_memory", "buckets")


class TorchEngine(Engine):
    name = package = "torch"
    formats = TORCH_FORMATS
    text_formats: tuple[Format, ...] = (Format.TRANSFORMERS,)
    seq2seq_formats: tuple[Format, ...] = (Format.TRANSFORMERS,)
    speech_formats: tuple[Format, ...] = (Format.TRANSFORMERS,)
    devices: tuple[DeviceType, ...] = (DeviceType.CPU, DeviceType.CUDA, DeviceType.METAL, DeviceType.VULKAN)
    # torch's Vulkan back end is unmaintained, and has few operators.
    only_on_request = (DeviceType.VULKAN,)
    option_names: tuple[str, ...] = CUDA_OPTIONS
    switches: tuple[str, ...] = CUDA_OPTIONS

    def precisions(self, device: Device) -> Sequence[str]:
        # torch has deprecated its own int8.
        return ("fp32", "fp16", "bf16")

    def runs_processing(self, target: Target) -> bool:
        return target.device.type is not DeviceType.VULKAN

    def open_streams(self, model: Model, target: Target, count: int) -> list[Session]:
        session = self.open(model, target)
        return [session, *(session if _is_stateless(model) else self.open(model, target) for _ in range(count - 1))]

    def best_streams(self, model: Model, target: Target) -> int:
        """A few streams at most, since the callers take turns at Python's lock between operators."""
        if not _is_stateless(model) or self.options.get("cuda_graphs"):
            return 1
        is_cpu = target.device.type is DeviceType.CPU
        return math.gcd(target.threads, MOST_STREAMS) if is_cpu else overlapping_streams(model, target)

    def decoder_rank(self, device: Device) -> int:
        return 3

    def imports(self, model: Model) -> Sequence[str]:
        modules = [__name__, "pipeline.engines.torch.session"]
        if model.format is Format.TRANSFORMERS:
            kind = str(read_json(model.path / "config.json").get("model_type")).replace("-", "_")
            modules += ["pipeline.models.transformers_preload", "pipeline.models.transformers_folder"]
            modules += [f"transformers.models.{kind}.modeling_{kind}"]
        return modules

    def profile(self, model: Model, target: Target, batches: Sequence[Arrays], trace: Path) -> list[OperatorTime]:
        import torch

        session = self.open(model, target)
        for feeds in batches:
            session.run(feeds)
        with torch.profiler.profile() as profiler:
            for feeds in batches:
                session.run(feeds)
        profiler.export_chrome_trace(str(trace))
        clock = "self_device_time_total" if target.device.type is DeviceType.CUDA else "self_cpu_time_total"
        # A kernel's time is already counted under the operator that launched it.
        operators = (row for row in profiler.key_averages() if row.device_type.name == "CPU")
        return [OperatorTime(row.key, getattr(row, clock) / 1000, row.count) for row in operators]

    def probe(self, device: Device) -> str:
        if device.type is DeviceType.CPU:
            return cpu_name()
        find = {DeviceType.CUDA: _find_cuda, DeviceType.METAL: _find_metal, DeviceType.VULKAN: _find_vulkan}
        name = find[device.type](device)
        import torch

        try:
            # A card can be listed and still have no kernels in this build.
            torch.ones(2).to(device.to_torch()).add(1).cpu()
        except RuntimeError as error:
            raise UnavailableError(
                f"torch cannot compute on {device} ({name}): {brief(error)}. "
                "Install a torch build that supports it, or use device=cpu."
            ) from error
        return name

    def open(self, model: Model, target: Target) -> Session:
        from pipeline.engines.torch.cuda import CudaOptions
        from pipeline.engines.torch.session import TorchSession

        return TorchSession(model, target, CudaOptions(**self.options))

    def open_decoder(self, model: Model, target: Target) -> Decoder:
        from pipeline.engines.torch.decoder import TorchDecoder

        return TorchDecoder(model, target, bool(self.uses_tf32(target)), self.options.get("cuda_graphs"))

    def seq2seq_rank(self, device: Device) -> int:
        return 2

    def open_seq2seq(
        self, model: Model, start_id: int, end_ids: Sequence[int], target: Target, count: int
    ) -> list[Seq2SeqDecoder]:
        if self.options.get("cuda_graphs"):
            raise UnsupportedError("torch's cuda_graphs does not apply to an encoder-decoder model. Remove it.")
        from pipeline.engines.torch.seq2seq import TorchSeq2Seq

        return [TorchSeq2Seq(model, start_id, target, bool(self.uses_tf32(target))) for _ in range(count)]

    def recogniser_rank(self, device: Device) -> int:
        return 4

    def open_recogniser(self, model: Model, whisper: Whisper, target: Target) -> Recogniser:
        if self.options.get("cuda_graphs"):
            raise UnsupportedError("torch's cuda_graphs does not apply to Whisper. Remove it.")
        from pipeline.engines.torch.recogniser import TorchRecogniser

        return TorchRecogniser(model, whisper, target, bool(self.uses_tf32(target)))

    def facts(self, device: Device) -> DeviceFacts:
        return DeviceFacts.of_adapter(device.index) if device.type is DeviceType.VULKAN else super().facts(device)

    def uses_tf32(self, target: Target) -> bool | None:
        return bool(self.options.get("tf32", False))

    def with_cuda_graphs(self, device: Device) -> Engine:
        return type(self)({"cuda_graphs": True})

    def check_device(self, device: Device) -> None:
        if device.type is not DeviceType.CUDA and (on := [key for key in CUDA_ONLY if self.options.get(key)]):
            raise UnsupportedError(f"{self.name}'s {on[0]} exists on CUDA only, and this is {device}. Remove it.")


def _is_stateless(model: Model) -> bool:
    """Whether threads may share the module. A user's own may keep things between calls, so they never do."""
    return model.format is Format.TRANSFORMERS


def _find_cuda(device: Device) -> str:
    cpu_build = UnavailableError(no_cuda_because("This torch build has no CUDA", "Install a CUDA build of torch"))
    # The version's tag saves importing torch just to learn this.
    if importlib.metadata.version("torch").endswith("+cpu"):
        raise cpu_build
    import torch

    if not torch.backends.cuda.is_built():
        raise cpu_build
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        fix = f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}"
        raise UnavailableError(no_cuda_because("torch finds no CUDA GPU", fix))
    if device.index >= count:
        raise UnavailableError(f"There is no {device}: torch sees {count}. Use an index from 0 to {count - 1}.")
    return torch.cuda.get_device_name(device.index)


def _find_vulkan(device: Device) -> str:
    import torch

    if not torch.is_vulkan_available():
        raise UnavailableError("This torch build has no Vulkan; the published ones never do. Use engine=onnxruntime.")
    adapter = vulkan.adapter_at(device.index)
    if len(vulkan.adapters()) > 1:
        raise UnavailableError("torch cannot choose among Vulkan adapters. Name one driver in VK_DRIVER_FILES.")
    return adapter.name


def _find_metal(device: Device) -> str:
    require_macos()
    import torch

    if not torch.backends.mps.is_available():
        raise UnavailableError("torch finds no Metal GPU. Use an arm64 Python on macOS 14 or later, or device=cpu.")
    if device.index >= torch.mps.device_count():
        raise UnavailableError(f"There is no {device}. Use device=metal.")
    return cpu_name()
