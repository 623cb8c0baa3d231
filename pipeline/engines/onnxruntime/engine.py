"""ONNX Runtime."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.cache.store import compiler_cache, key_of
from pipeline.devices.device import Device, DeviceType
from pipeline.devices.nvidia import TF32_OVERRIDE, cards
from pipeline.engines.base import DeviceFacts, Engine, OperatorTime, Session, Target, overlapping_streams
from pipeline.engines.converters import require_settings
from pipeline.engines.onnxruntime import probes, providers as ep
from pipeline.engines.onnxruntime.package import import_runtime, load_cuda_libraries, on_webgpu_adapter
from pipeline.engines.onnxruntime.providers import COREML, CUDA, TENSORRT, WEBGPU, ExecutionProviderDispatch
from pipeline.engines.onnxruntime.recogniser import OnnxRuntimeRecogniser, Runtimes, as_graphs, encoder_of
from pipeline.engines.onnxruntime.seq2seq import OnnxRuntimeSeq2Seq, as_seq2seq_graphs
from pipeline.engines.onnxruntime.session import (
    FUSION_CHOICES,
    OPTION_NAMES,
    BoundSession,
    CudaGraphSession,
    OnnxRuntimeSession,
    WebGpuSession,
    check_values,
    session_options,
)
from pipeline.engines.recogniser import Recogniser
from pipeline.engines.seq2seq import Seq2SeqDecoder
from pipeline.errors import PipelineError, RequestError, RunError, UnsupportedError, brief
from pipeline.files import read_json
from pipeline.models.model import Arrays, Format, Model
from pipeline.models.onnx_file import describe_onnx
from pipeline.speech.whisper import Whisper

# On the CPU these kernels take longer than the Add and the operator that they replace: a tenth of an encoder's time.
SLOWER_ON_CPU = ("SkipLayerNormFusion", "BiasGeluFusion")


class OnnxRuntimeEngine(Engine):
    name = package = "onnxruntime"
    seq2seq_formats: Collection[Format] = (Format.TRANSFORMERS,)
    speech_formats: Collection[Format] = (Format.TRANSFORMERS,)
    devices = (DeviceType.CPU, DeviceType.CUDA, DeviceType.METAL, DeviceType.VULKAN)
    # CoreML splits a graph of varying shapes into many pieces, and is then slower than the CPU.
    only_on_request = (DeviceType.METAL,)
    option_names = OPTION_NAMES
    takes_providers = True
    needs_fp16_file = True

    @property
    def fusion(self) -> str:
        return FUSION_CHOICES[self.options.get("fusion", "auto")]

    def precisions(self, device: Device) -> Sequence[str]:
        # The CPU provider would widen fp16 again, and the others have few integer kernels.
        return ("fp32", "int8") if device.type is DeviceType.CPU else ("fp32", "fp16")

    def runs_processing(self, target: Target) -> bool:
        # With its fp16 on, TensorRT may round any layer, and 16 bits cannot even count a long row's tokens.
        return not any(provider.is_on("trt_fp16_enable") for provider in self._providers(target))

    def version(self) -> str:
        # The GPU wheel has another distribution name, so ask the module.
        return str(import_runtime().__version__)

    def check_options(self) -> None:
        super().check_options()
        check_values(self.options)

    def with_cuda_graphs(self, device: Device) -> Engine:
        return type(self)(providers=[ep.CUDAExecutionProvider(device.index, enable_cuda_graph=True)])

    def provider_device(self) -> Device | None:
        return ep.to_dispatches(self.providers)[0].device if self.providers else None

    def probe(self, device: Device) -> str:
        return probes.probe(_start_a_probe, device, self._given_providers(device))

    def facts(self, device: Device) -> DeviceFacts:
        return DeviceFacts.of_adapter(device.index) if device.type is DeviceType.VULKAN else super().facts(device)

    def uses_tf32(self, target: Target) -> bool | None:
        return any(each.name == CUDA and each.is_on("use_tf32", default=True) for each in self._providers(target))

    def open(self, model: Model, target: Target) -> Session:
        try:
            runtime = self._start(model, target)
        except PipelineError:
            raise
        except Exception as error:
            fix = "Export it again, or upgrade onnxruntime"
            if self._captures(target):
                fix = "A CUDA graph needs every operator on the GPU: try without enable_cuda_graph"
            raise RequestError(f"onnxruntime cannot open {model.path}: {brief(error)}. {fix}.") from error
        if target.device.type is DeviceType.VULKAN:
            return WebGpuSession(runtime, model)
        if self._captures(target):
            switches = {name: self.options.get(name, True) for name in ("buckets", "pin_memory")}
            return CudaGraphSession(runtime, model, target, **switches)
        if self._binds(model, target):
            return BoundSession(runtime, model, target.device, self.options.get("pin_memory", True))
        return OnnxRuntimeSession(runtime, model)

    def open_streams(self, model: Model, target: Target, count: int) -> list[Session]:
        if count > 1 and (target.device.type is DeviceType.VULKAN or self._captures(target)):
            what = "a CUDA graph" if self._captures(target) else "Vulkan"
            raise UnsupportedError(f"With {what}, onnxruntime runs one call at a time. Use streams=1.")
        if target.threads == 1 and not self._binds(model, target):
            # With one thread a session has no pool: each caller does its own work, on shared weights.
            return [self.open(model, target)] * count
        return super().open_streams(model, target, count)

    def seq2seq_rank(self, device: Device) -> int:
        # The cache is kept in host memory, so a card would spend each step on copying it.
        return 4 if device.type is DeviceType.CUDA and cards() else 1

    def for_seq2seq(self, model: Model, start_id: int, target: Target) -> tuple[Model, bool]:
        if self._captures(target):
            raise UnsupportedError("A CUDA graph does not apply to generation. Remove enable_cuda_graph.")
        return as_seq2seq_graphs(model, target)

    def open_seq2seq(
        self, model: Model, start_id: int, end_ids: Sequence[int], target: Target, count: int
    ) -> list[Seq2SeqDecoder]:
        def opened() -> Seq2SeqDecoder:
            encoder, decoder = self._start(encoder_of(model), target), self._start(model, target)
            return OnnxRuntimeSeq2Seq(encoder, decoder, start_id, target.device)

        return [opened()] * count if target.threads == 1 else [opened() for _ in range(count)]

    def recogniser_rank(self, device: Device) -> int:
        return 2

    def for_speech(self, model: Model, whisper: Whisper, target: Target) -> tuple[Model, bool]:
        if self._captures(target):
            raise UnsupportedError("A CUDA graph does not apply to Whisper. Remove enable_cuda_graph.")
        require_settings(self.name, model, {"activation_function": "gelu"})
        return as_graphs(model, target)

    def open_recogniser(self, model: Model, whisper: Whisper, target: Target) -> Recogniser:
        return self.open_recognisers(model, whisper, target, 1)[0]

    def open_recognisers(self, model: Model, whisper: Whisper, target: Target, count: int) -> list[Recogniser]:
        if count > 1 and target.threads > 1:
            return super().open_recognisers(model, whisper, target, count)
        encoder, decoder = self._start(encoder_of(model), target), self._start(model, target)
        runtimes = Runtimes(encoder, decoder, target.device, self._wants_binding(target))
        return [OnnxRuntimeRecogniser(runtimes, whisper) for _ in range(count)]

    def imports(self, model: Model) -> Sequence[str]:
        return (__name__, "onnxruntime")

    def best_streams(self, model: Model, target: Target) -> int:
        if target.device.type is DeviceType.CPU:
            return target.threads
        # Each session takes the whole of a limit, and TensorRT builds an engine for each.
        return 1 if self.providers else overlapping_streams(model, target)

    def profile(self, model: Model, target: Target, batches: Sequence[Arrays], trace: Path) -> list[OperatorTime]:
        if self._captures(target):
            raise UnsupportedError("A CUDA graph has no operators to time. Remove enable_cuda_graph or job.profile.")
        runtime = self._start(model, target, profile_to=trace.with_suffix(""))
        for feeds in (batches[0], *batches):
            runtime.run(None, feeds)
        events = read_json(Path(runtime.end_profiling()).replace(trace))
        warmed_up = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
        nodes = (event for event in events if event["name"].endswith("_kernel_time") and event["ts"] >= warmed_up)
        return [OperatorTime(event["args"]["op_name"], event["dur"] / 1000) for event in nodes]

    def _captures(self, target: Target) -> bool:
        return any(provider.is_on("enable_cuda_graph") for provider in self._providers(target))

    def _binds(self, model: Model, target: Target) -> bool:
        """Whether to use I/O binding. Only tensors of numbers can be bound."""
        description = describe_onnx(model.path)
        is_numeric = all(spec.dtype != "object" for spec in description.inputs + description.outputs)
        return is_numeric and self._wants_binding(target)

    def _wants_binding(self, target: Target) -> bool:
        """Binding needs memory that Python can address."""
        kind = target.device.type
        is_wanted = bool(self.options.get("io_binding", kind is DeviceType.CUDA))
        return is_wanted and kind in (DeviceType.CPU, DeviceType.CUDA)

    def _start(self, model: Model | bytes, target: Target, profile_to: Path | None = None) -> Any:
        ort, providers, kind = import_runtime(), self._providers(target), target.device.type
        names = [provider.name for provider in providers]
        if kind is DeviceType.CUDA:
            load_cuda_libraries()
        if TENSORRT in names and not self.uses_tf32(target):
            # TensorRT takes TF32 for fp32, and the provider has no option against it.
            os.environ[TF32_OVERRIDE] = "0"
        if isinstance(model, Model):
            providers = [self._with_own_engine_cache(each, model, target) for each in providers]
        options = session_options(self.options, target)
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        slower = SLOWER_ON_CPU if kind is DeviceType.CPU else ()
        with ExitStack() as stack:
            if WEBGPU in names:
                stack.enter_context(on_webgpu_adapter(options, target.device.index))
            runtime = ort.InferenceSession(
                os.fspath(model.path) if isinstance(model, Model) else model,
                options,
                providers=None if WEBGPU in names else [(each.name, dict(each.options)) for each in providers],
                # Left on, a failure on the GPU moves the session to the CPU with only a log line.
                enable_fallback=False,
                disabled_optimizers=list(map(str, self.options.get("disabled_optimizers", slower))),
            )
        runtime.disable_fallback()
        if dropped := [name for name in names if name not in runtime.get_providers()]:
            raise RunError(f"onnxruntime could not start {', '.join(dropped)}. The run's log has its reason.")
        return runtime

    def _with_own_engine_cache(
        self, provider: ExecutionProviderDispatch, model: Model, target: Target
    ) -> ExecutionProviderDispatch:
        """Give each model its own cache. CoreML keys one by the file's path, and TensorRT by its name and tensors."""
        content = key_of(model.sha256, model.processing.identity()) if model.processing else model.sha256
        if provider.name == COREML and (given := provider.options.get("ModelCacheDirectory")):
            folder = Path(given) / key_of(content, self.version(), provider.options, self.options)[:32]
            folder.mkdir(parents=True, exist_ok=True)
            return replace(provider, options={**provider.options, "ModelCacheDirectory": str(folder)})
        if not provider.is_on("trt_engine_cache_enable"):
            return provider
        home = Path(provider.options.get("trt_engine_cache_path") or compiler_cache("tensorrt"))
        folder = home / key_of(content, self.uses_tf32(target))[:32]
        folder.mkdir(parents=True, exist_ok=True)
        return replace(provider, options={**provider.options, "trt_engine_cache_path": str(folder)})

    def _given_providers(self, device: Device) -> list[ExecutionProviderDispatch]:
        """The user's. Those for CUDA go to `device`, which is another card for a further stream or a Ray worker."""
        here = {"device_id": str(device.index)}
        return [
            replace(each, options={**each.options, **here}) if each.name in (CUDA, TENSORRT) else each
            for each in ep.to_dispatches(self.providers)
        ]

    def _providers(self, target: Target) -> list[ExecutionProviderDispatch]:
        chosen = self._given_providers(target.device) or ep.default_providers(target.device)
        fp16 = {"trt_fp16_enable": str(target.precision == "fp16")}
        return [replace(each, options={**each.options, **fp16}) if each.name == TENSORRT else each for each in chosen]


def _start_a_probe(graph: bytes, device: Device, providers: probes.Providers) -> Any:
    return OnnxRuntimeEngine(providers=providers)._start(graph, Target(device, "fp32", threads=1))
