"""Model + device + engine → Graph. The build stage and the Python API both come through here."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pipeline.build.build import Build
from pipeline.build.graph import Graph
from pipeline.build.inputs import InputHints, complete_specs
from pipeline.build.kinds import DECODER, SPEECH, TENSORS, GraphKind, usual_kind
from pipeline.build.samples import GivenSamples, Samples, SyntheticSamples
from pipeline.build.settings import BuildSettings
from pipeline.cache.store import cached_fact, key_of
from pipeline.devices.cpu import usable_cores
from pipeline.devices.device import Device
from pipeline.engines.base import Engine, Target
from pipeline.engines.choice import DeviceChoice, DeviceRequest, choose_device, device_choices
from pipeline.engines.table import engines_for
from pipeline.errors import ConversionError, PlacementError, RequestError, UnavailableError, UnsupportedError
from pipeline.models.model import Format, Model
from pipeline.models.processing import PixelScaling, Postprocess
from pipeline.models.reader import PathLike, read_model
from pipeline.sources.local import CacheSource, store_buffer

log = logging.getLogger(__name__)


class GraphBuilder:
    """Builds a `Graph`. Each `with_` and `use_` method returns the builder; a `build_` method ends the chain."""

    def __init__(self, engine: Engine | str | list[Engine] | None = None) -> None:
        self._engines = engines_for(engine)
        self._device = DeviceRequest()
        self._providers: list[Any] = []
        self._config: Any = {}
        self._samples: Callable[[], Samples] | None = None
        self._has_data = False
        self._settings = BuildSettings()
        self._kind: GraphKind | None = None
        self._parts: Mapping[str, Model] = {}

    def with_config(self, config: Any) -> Self:
        self._settings, self._config = BuildSettings.from_config(config), config
        return self

    def with_providers(self, providers: Sequence[Any]) -> Self:
        """ONNX Runtime's execution providers, best first. The first one decides the device."""
        self._providers = list(providers)
        return self

    def with_samples(self, samples: Callable[[], Samples], from_data: bool) -> Self:
        """What to verify a build on, in place of noise. `samples` is called only if something needs verifying."""
        self._samples, self._has_data = samples, from_data
        return self

    def with_processing(self, scaling: PixelScaling | None, postprocess: Postprocess | None) -> Self:
        """What a task wants run with the model, on its device. Call it after `with_config`."""
        self._settings = replace(self._settings, scaling=scaling, postprocess=postprocess)
        return self

    def for_generation(self, generates: bool = True) -> Self:
        """Build a graph with `generate` in place of `run`. A GGUF file or a text-only engine implies it."""
        return self.with_graphs(DECODER if generates else TENSORS)

    def for_transcription(self) -> Self:
        """Build Whisper with `transcribe` in place of `run`. A ggml file or a speech-only engine implies it."""
        return self.with_graphs(SPEECH)

    def with_graphs(self, kind: GraphKind, parts: Mapping[str, Model] | None = None) -> Self:
        """What a task needs built: a kind of graph, and any further graphs, which `Graph.parts` will hold."""
        self._kind, self._parts = kind, parts or {}
        return self

    def use_device(self, device: Device | DeviceRequest | str, allow_software: bool = False) -> Self:
        if isinstance(device, str):
            device = DeviceRequest(device) if device in ("auto", "gpu") else Device.parse(device)
        request = DeviceRequest(device.type, device.index) if isinstance(device, Device) else device
        self._device = replace(request, allow_software=allow_software or request.allow_software)
        return self

    def use_cpu(self) -> Self:
        return self.use_device(Device.cpu())

    def use_gpu(self, index: int = 0) -> Self:
        """The best GPU, never the CPU."""
        return self.use_device(DeviceRequest("gpu", index))

    def use_tpu(self, index: int = 0) -> Self:
        return self.use_device(Device.tpu(index))

    def build_from_files(self, paths: PathLike | Sequence[PathLike]) -> Graph:
        return self._open(read_model(paths, self._settings.trust))

    def build_from_buffer(self, buffers: bytes | Sequence[bytes]) -> Graph:
        listed = [buffers] if isinstance(buffers, bytes | bytearray | memoryview) else list(buffers)
        most = 2 if all(engine.speaks for engine in self._engines) else 1
        if not 0 < len(listed) <= most or not all(isinstance(each, bytes | bytearray | memoryview) for each in listed):
            raise RequestError(
                "Give one bytes object that holds the whole model, and for EngineType.PIPER a second with the voice's "
                "JSON. External weights are found by file name, so such a model needs build_from_files."
            )
        return self._open(read_model(store_buffer(*map(bytes, listed)), self._settings.trust, source="buffer"))

    def build_from_cache(self, name: str | None = None) -> Graph:
        if not (name := name or self._settings.model_name):
            raise RequestError("Name the cached model: pass it to build_from_cache, or set model_name in the config.")
        return self._open(CacheSource(name=name, trust=self._settings.trust).load())

    def check(self) -> None:
        """Refuse now what no model could make valid, before anything is downloaded."""
        engines = self._configured_engines()
        if len(engines) == 1:
            engines[0].require_installed()
            engines[0].check_options()
        if engines[0].providers:
            choose_device(self._request_for(engines[0]), engines[:1])
        elif self._device.type != "auto":
            choose_device(self._device, engines)

    def build(self, model: Model) -> Build:
        """Convert and verify as needed. The result can be pickled, and opened in another process."""
        engines = self._configured_engines()
        kind = (self._kind or usual_kind(engines, model)).for_model(model)
        engines = kind.in_order(engines, model, self._device.candidates()[0])
        is_auto = len(engines) > 1
        engines = [engine for engine in engines if kind.formats(engine)] or engines
        passed_over: list[Exception] = []
        for engine in engines:
            try:
                reason = " ".join(["The first engine that takes this model and device.", *map(str, passed_over)])
                return self._build_on(engine, model, reason if is_auto else "requested", kind)
            except (UnsupportedError, UnavailableError, ConversionError) as refusal:
                if len(engines) == 1:
                    raise
                if isinstance(refusal, ConversionError):
                    log.warning("engine=auto passes over %s. %s", engine.name, refusal)
                passed_over.append(refusal)
        most_serious_first = (ConversionError, UnavailableError, UnsupportedError)
        worst = next(
            error for error in most_serious_first if any(isinstance(refusal, error) for refusal in passed_over)
        )
        raise worst("\n  ".join(["No engine can run this.", *dict.fromkeys(map(str, passed_over))]))

    def _open(self, model: Model) -> Graph:
        return self.build(model).open(metadata=self._config)

    def _configured_engines(self) -> list[Engine]:
        engines = [copy.copy(engine) for engine in self._engines]
        for engine in engines:
            engine.options = {**engine.options, **self._settings.options}
            engine.providers = self._providers or engine.providers
        return [engine for engine in engines if engine.takes_providers or not engine.providers] or engines

    def _request_for(self, engine: Engine) -> DeviceRequest:
        asked, implied = self._device, engine.provider_device()
        if implied is None:
            return asked
        if (asked.type, asked.index) != ("auto", 0) and implied not in asked.candidates():
            raise RequestError(f"The first provider runs on {implied}, but the device is {asked}. Drop one.")
        return replace(asked, type=implied.type, index=implied.index)

    def _build_on(self, engine: Engine, model: Model, reason: str, kind: GraphKind) -> Build:
        for each in (model, *self._parts.values()):
            if not kind.takes(engine, each.format):
                raise _misfit(engine, each, kind)
        misfits: list[Exception] = []
        for device in device_choices(self._request_for(engine), [engine]):
            try:
                why = " ".join([device.reason, *map(str, misfits)])
                return self._build_at(replace(device, reason=why), engine, model, reason, kind)
            except (UnsupportedError, PlacementError) as misfit:
                misfits.append(misfit)
        raise misfits[0]

    def _build_at(self, device: DeviceChoice, engine: Engine, model: Model, reason: str, kind: GraphKind) -> Build:
        settings = self._settings
        engine.check_options()
        engine.check_device(device.device)
        threads = usable_cores() if settings.threads == "auto" else int(settings.threads)

        def unconverted(graph: Model, hints: InputHints) -> Build:
            target = Target(device.device, _precision(settings.precision, graph, engine, device.device), threads)
            return Build(graph, complete_specs(graph, hints), engine, reason, target, device)

        parts = {name: unconverted(part, InputHints()) for name, part in self._parts.items()}
        build = replace(unconverted(model, settings.hints), parts=parts)

        def own_samples() -> Samples:
            given = settings.samples
            return GivenSamples(lambda: given) if given else SyntheticSamples(build.inputs, settings.hints)

        return kind.finish(build, settings, self._samples or own_samples, self._has_data or bool(settings.samples))


def _precision(asked: str, model: Model, engine: Engine, device: Device) -> str:
    if asked in ("auto", model.precision):
        return model.precision
    if model.precision != "fp32":
        raise UnsupportedError(
            f"{model.name} is already {model.precision}, so it cannot run at {asked}. Use precision=auto."
        )
    if asked not in (has := engine.precisions(device)):
        raise UnsupportedError(
            f"{engine.name} cannot run at {asked} on this {device.type}. It has {', '.join(has)}: "
            "use one of those, or another engine."
        )
    return asked


def _misfit(engine: Engine, model: Model, kind: GraphKind) -> UnsupportedError:
    able = [other.name for other in engines_for(None) if kind.takes(other, model.format)]
    if not able:
        only = (
            "transcribes. Use task=transcribe"
            if model.format is Format.WHISPER
            else "generates text. Use task=generate"
        )
        return UnsupportedError(f"{model.name} is a {model.format} file, which only {only}.")
    wrong_format = f"cannot run {model.name}, whose format is {model.format}"
    problem = wrong_format if kind.formats(engine) else kind.lack.format(model=model.name)
    return UnsupportedError(f"{engine.name} {problem}. Use engine={' or '.join(able)}.")


def prove_it_opens(build: Build) -> None:
    """Open the graph once, so that a model the engine rejects fails in the build stage."""
    # For these the gate has just done so.
    if not (build.is_accelerated or build.engine.compiles or build.quality or build.processed):
        cached_fact(key_of("opens", build.identity(), build.device), lambda: build.open().close())
