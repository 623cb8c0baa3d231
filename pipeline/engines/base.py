"""What an engine implements. Engines know nothing of tasks, timing, Hydra or MLflow."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.cache import packages
from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType
from pipeline.devices.nvidia import card_at, driver_version
from pipeline.devices.vulkan import adapter_at
from pipeline.engines.decoder import Decoder
from pipeline.engines.placement import Placement
from pipeline.engines.recogniser import Recogniser
from pipeline.engines.seq2seq import Seq2SeqDecoder
from pipeline.errors import RequestError, UnavailableError, UnsupportedError, suggest
from pipeline.models.model import Arrays, Format, Model, TensorSpec
from pipeline.speech.whisper import Whisper

#: In a record, what a server does not say of itself.
UNKNOWN = "unknown"
#: In weights: about 1 GB at fp32.
SMALL_MODEL = 250_000_000


@dataclass(frozen=True)
class Target:
    """Where and how a model is to run."""

    device: Device
    precision: str
    threads: int
    #: Whether idle threads may spin. It cuts latency, and starves any other work in the process.
    spin: bool = True


def overlapping_streams(model: Model, target: Target) -> int:
    """Two on CUDA, so that one batch is copied while another is computed, if the card surely has room for both."""
    return 2 if target.device.type is DeviceType.CUDA and target.threads > 1 and model.weights < SMALL_MODEL else 1


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    milliseconds: float
    count: int = 1


@dataclass(frozen=True)
class DeviceFacts:
    """What the record says of a device, beside its name."""

    #: Whether it is emulated on the CPU.
    software: bool = False
    driver: str | None = None
    uuid: str | None = None

    @classmethod
    def of_adapter(cls, index: int) -> "DeviceFacts":
        adapter = adapter_at(index)
        return cls(adapter.software, adapter.driver)


class Session(ABC):
    """One model, opened. `Graph` checks the inputs before they get here."""

    #: The inputs as the runtime reports them. Left empty, the model's own signature is used.
    inputs: Sequence[TensorSpec] = ()
    #: The outputs. Left empty, they are read off a run.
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

    def fetch(self, feeds: Arrays, names: Sequence[str]) -> Arrays:
        """Some of the outputs. The others need not leave the device."""
        outputs = self.run(feeds)
        return {name: outputs[name] for name in names}

    def operators(self, feeds: Arrays) -> Placement | None:
        """On an accelerator, where the operators of a call on `feeds` run. None if the runtime does not tell."""
        return None

    def device_bytes(self) -> int | None:
        """The most device memory held so far, if the runtime knows. On CUDA the driver is asked instead."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Release what dropping the object would not."""


class Engine(ABC):
    """One runtime. It is pickled into each worker, so keep native objects in the `Session`."""

    name: str
    #: The formats that `open` takes. A torch model is exported for an engine that takes ONNX.
    formats: Collection[Format] = (Format.ONNX,)
    #: The formats that it generates text from, through `open_decoder`.
    text_formats: Collection[Format] = ()
    #: The formats of encoder-decoder models that it generates from, through `open_seq2seq`.
    seq2seq_formats: Collection[Format] = ()
    #: The formats that it runs Whisper from, through `open_recogniser`.
    speech_formats: Collection[Format] = ()
    #: Whether it runs Piper's voices.
    speaks = False
    devices: Collection[DeviceType] = (DeviceType.CPU,)
    #: The importable package behind the engine, and the extra that installs it.
    package: str | None = None
    extra: str | None = None
    #: The valid keys of `options`; None takes any.
    option_names: Collection[str] | None = None
    takes_providers = False
    #: Whether it turns the model into something of its own, so that every build must pass the gate.
    compiles = False
    #: Whether it compiles when it meets new shapes, so that a job shows it some before the clock starts.
    compiles_on_call = False
    #: How an ONNX graph of matrix products is made int8 for it: `dynamic` operators, or `weights` alone.
    int8_recipe = "dynamic"
    #: Whether it runs fp16 only from an ONNX file that is fp16.
    needs_fp16_file = False
    #: Devices that `device=auto` passes over.
    only_on_request: Collection[DeviceType] = ()
    #: Whether it may see the CPU as several devices, so that cpu:1 is for `probe` to judge.
    splits_the_cpu = False
    #: Whether, on the CPU, it raises on an index beyond an embedding table. No accelerator is trusted to.
    checks_indices = True
    #: The engine whose speed this compiler starts from. `tune` waits for a compile only if that one came close.
    eager_twin: str | None = None
    #: The valid keys of `options` that take true or false.
    switches: Collection[str] = ()
    #: Whether a server does the work, so that nothing measured of this machine describes it.
    is_remote = False
    #: The keys of `options` that change no answer.
    incidental_options: Collection[str] = ()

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
        """The precisions that an fp32 model can be run at. Any model also runs at its own."""
        return ("fp32",)

    def runs_processing(self, target: Target) -> bool:
        """Whether its sessions run a model's `processing`, in fp32 whatever the model's precision."""
        return False

    def decoder_rank(self, device: Device) -> int:
        """Where `engine=auto` tries it for generation; the lowest comes first."""
        return 9

    def for_decoding(self, model: Model, target: Target) -> tuple[Model, bool]:
        """What `open_decoder` is to be given, and whether that was made earlier and found in the cache."""
        return model, False

    def open_decoder(self, model: Model, target: Target) -> Decoder:
        raise NotImplementedError(f"{type(self).__name__} has text_formats, so it must implement open_decoder().")

    def seq2seq_rank(self, device: Device) -> int:
        """Where `engine=auto` tries it for an encoder-decoder model; the lowest comes first."""
        return 9

    def for_seq2seq(self, model: Model, start_id: int, target: Target) -> tuple[Model, bool]:
        """What `open_seq2seq` is to be given, and whether that was made earlier and found in the cache."""
        return model, False

    def open_seq2seq(
        self, model: Model, start_id: int, end_ids: Sequence[int], target: Target, count: int
    ) -> list[Seq2SeqDecoder]:
        """Decoders that can run at the same time, each on `target.threads` threads."""
        raise NotImplementedError(f"{type(self).__name__} has seq2seq_formats, so it must implement open_seq2seq().")

    def recogniser_rank(self, device: Device) -> int:
        """Where `engine=auto` tries it for Whisper; the lowest comes first."""
        return 9

    def for_speech(self, model: Model, whisper: Whisper, target: Target) -> tuple[Model, bool]:
        """What `open_recogniser` is to be given, and whether that was made earlier and found in the cache."""
        return model, False

    def open_recogniser(self, model: Model, whisper: Whisper, target: Target) -> Recogniser:
        raise NotImplementedError(f"{type(self).__name__} has speech_formats, so it must implement open_recogniser().")

    def open_recognisers(self, model: Model, whisper: Whisper, target: Target, count: int) -> list[Recogniser]:
        """Recognisers that can run at the same time, each on `target.threads` threads."""
        return [self.open_recogniser(model, whisper, target) for _ in range(count)]

    def keeps_the_window(self, model: Model) -> bool:
        """Whether what `for_decoding` made of a model with a sliding window still has one."""
        return True

    def context_limit(self) -> int | None:
        """The most tokens in a prompt and its reply, if the options set that."""
        return None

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

    def facts(self, device: Device) -> DeviceFacts:
        """The record's facts about a device that `probe` has accepted."""
        card = card_at(device.index) if device.type is DeviceType.CUDA else None
        return DeviceFacts(driver=driver_version(), uuid=card.uuid) if card else DeviceFacts()

    def uses_tf32(self, target: Target) -> bool | None:
        """On CUDA, whether fp32 products are rounded to TF32. None if the engine does not say."""
        return None

    def is_exclusive(self, device: Device) -> bool:
        """Whether opening `device` would keep all other processes from it. False once this process holds it."""
        return False

    def version(self) -> str:
        return packages.version(self.package) if self.package else "unknown"

    def check_options(self) -> None:
        """Raise `RequestError` on a bad option. It runs before anything slow does."""
        for key in self.options:
            if self.option_names is not None and key not in self.option_names:
                raise RequestError(f"{self.name} has no option '{key}'. {suggest(key, self.option_names)}")
            if key in self.switches and not isinstance(self.options[key], bool):
                raise RequestError(f"engine.options.{key} is true or false.")
        if self.providers and not self.takes_providers:
            raise RequestError(f"{self.name} has no execution providers. Remove them, or use engine=onnxruntime.")

    def check_device(self, device: Device) -> None:  # noqa: B027 - optional
        """Raise `UnsupportedError` if the options make no sense on `device`."""

    def with_cuda_graphs(self, device: Device) -> "Engine | None":
        """This engine set to capture CUDA graphs, if it can. The conformance suite checks that too."""
        return None

    def provider_device(self) -> Device | None:
        """The device that the engine's own settings imply, if they do."""
        return None

    def require_installed(self) -> None:
        if self.package and importlib.util.find_spec(self.package) is None:
            install = f'".[{self.extra}]" in the project folder' if self.extra else self.package
            raise UnavailableError(f"{self.name} is not installed. Run pip install {install}.")


class TextEngine(Engine):
    """A runtime that generates text, and runs no other graph."""

    formats: Collection[Format] = ()
    text_formats: Collection[Format] = (Format.TRANSFORMERS,)

    def open(self, model: Model, target: Target) -> Session:
        raise UnsupportedError(f"{self.name} only generates text. Use task=generate, or another engine.")

    @abstractmethod
    def open_decoder(self, model: Model, target: Target) -> Decoder: ...


class SpeechEngine(Engine):
    """A runtime that runs Whisper, and no other graph."""

    formats: Collection[Format] = ()
    speech_formats: Collection[Format] = (Format.TRANSFORMERS,)

    def open(self, model: Model, target: Target) -> Session:
        raise UnsupportedError(f"{self.name} only runs Whisper. Use task=transcribe, or another engine.")

    @abstractmethod
    def open_recogniser(self, model: Model, whisper: Whisper, target: Target) -> Recogniser: ...
