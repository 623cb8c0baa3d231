"""Whisper on ONNX Runtime: an encoder, and a decoder with a key-value cache."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.devices.cpu import cpu_flags, int8_overflows
from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Target
from pipeline.engines.converters import converted
from pipeline.engines.onnxruntime.session import ONE_WEBGPU_CALLER, nodes_of, placement_of
from pipeline.engines.recogniser import Decoding, SteppedRecogniser
from pipeline.models.model import Arrays, Format, Model
from pipeline.speech.padding import with_sampled_padding
from pipeline.speech.rules import Logits
from pipeline.speech.whisper import Whisper

# Raise this when a change of ours alters the graphs.
GRAPHS_VERSION = 2
ENCODER = "encoder.onnx"
#: Added to the score of a token that comes later. It is finite at fp16 too.
MASKED = -30_000


def as_graphs(source: Model, target: Target) -> tuple[Model, bool]:
    """The cached decoder, with its encoder beside it, and whether they were there already."""
    recipe = (63 if int8_overflows(cpu_flags()) else 127, target.device.type is DeviceType.CPU)

    def write(decoder: Path) -> None:
        from pipeline.engines.onnxruntime.whisper_graphs import write_graphs

        write_graphs(source, target.precision, *recipe, decoder.with_name(ENCODER), decoder)

    model, cache_hit = converted(source, Format.ONNX, target.precision, ["whisper", GRAPHS_VERSION, recipe], write)
    return with_encoder_files(model), cache_hit


def with_encoder_files(decoder: Model) -> Model:
    """Named, they travel with the build to a cluster's workers."""
    encoder = {file.name: file for file in decoder.path.parent.glob(f"{ENCODER}*")}
    return replace(decoder, task_files={**decoder.task_files, **encoder})


def encoder_of(decoder: Model) -> Model:
    return replace(decoder, path=decoder.path.with_name(ENCODER), sha256=f"{decoder.sha256}-encoder")


@dataclass(frozen=True)
class Runtimes:
    encoder: Any
    decoder: Any
    device: Device
    #: Whether the cache stays in the device's memory between steps.
    binds: bool


class OnnxRuntimeRecogniser(SteppedRecogniser):
    """It keeps nothing between requests, so streams of one thread each can share its `Runtimes`."""

    def __init__(self, runtimes: Runtimes, whisper: Whisper) -> None:
        super().__init__(whisper)
        self._runtimes = runtimes
        self.threads = runtimes.decoder.get_session_options().intra_op_num_threads
        nodes = nodes_of(runtimes.encoder) + nodes_of(runtimes.decoder)
        self.placement = dict(Counter(provider for provider, _ in nodes))
        self.operators = None if runtimes.device.type is DeviceType.CPU else placement_of(nodes)

    def start(self, features: NDArray[np.float32]) -> Decoding:
        features, positions, counts = with_sampled_padding(features, self.whisper.frames)
        places: Arrays = {"positions": positions, "log_counts": np.log(counts, dtype=np.float32)}
        return (_BoundDecoding if self._runtimes.binds else _HostDecoding)(self._runtimes, features, places)


class _HostDecoding(Decoding):
    def __init__(self, runtimes: Runtimes, features: NDArray[np.float32], places: Arrays) -> None:
        self._decoder, self._length = runtimes.decoder, 0
        self._log_counts = places["log_counts"]
        self._turn: AbstractContextManager[Any] = nullcontext()
        if runtimes.device.type is DeviceType.VULKAN:
            self._turn = ONE_WEBGPU_CALLER
        self._heard: Arrays = {}
        names = [output.name for output in runtimes.encoder.get_outputs()]
        # One stretch's activations already fill a CPU's cache.
        for row in range(len(features)):
            with self._turn:
                outputs = runtimes.encoder.run(names, {"features": features[row : row + 1], **places})
            for name, output in zip(names, outputs, strict=True):
                if not row:
                    self._heard[name] = np.empty((len(features), *output.shape[1:]), output.dtype)
                self._heard[name][row] = output[0]
        self._past = _no_past(self._decoder, len(features))
        self._outputs = ["logits", *map(_present, self._past)]

    def step(self, tokens: NDArray[np.int64]) -> Logits:
        feeds = _fed(tokens, self._length, self._log_counts) | self._past | self._heard
        with self._turn:
            logits, *present = self._decoder.run(self._outputs, feeds)
        self._past, self._length = dict(zip(self._past, present, strict=True)), self._length + tokens.shape[1]
        return np.asarray(logits)

    def keep(self, rows: Sequence[int]) -> None:
        self._past = {name: past[list(rows)] for name, past in self._past.items()}
        moved = [place for place, row in enumerate(rows) if place != row]
        for name, heard in self._heard.items():
            heard[moved] = heard[[rows[place] for place in moved]]
            self._heard[name] = heard[: len(rows)]


class _BoundDecoding(Decoding):
    """Only tokens and logits cross to the device. A finished row runs on unread, which costs an accelerator little."""

    def __init__(self, runtimes: Runtimes, features: NDArray[np.float32], places: Arrays) -> None:
        self._decoder, self._where = runtimes.decoder, (str(runtimes.device.type), runtimes.device.index)
        self._length, self._count, self._rows = 0, len(features), np.arange(len(features))
        names = [output.name for output in runtimes.encoder.get_outputs()]
        heard = self._run(runtimes.encoder, {"features": features, **places}, names)
        self._heard, self._log_counts = dict(zip(names, heard, strict=True)), places["log_counts"]
        self._past: dict[str, Any] = _no_past(self._decoder, len(features))

    def step(self, tokens: NDArray[np.int64]) -> Logits:
        whole = np.zeros((self._count, tokens.shape[1]), np.int64)
        whole[self._rows] = tokens
        feeds = _fed(whole, self._length, self._log_counts) | self._past | self._heard
        logits, *present = self._run(self._decoder, feeds, ["logits", *map(_present, self._past)])
        self._past, self._length = dict(zip(self._past, present, strict=True)), self._length + tokens.shape[1]
        return np.asarray(logits.numpy()[self._rows])

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = self._rows[list(rows)]

    def _run(self, runtime: Any, feeds: dict[str, Any], outputs: Sequence[str]) -> list[Any]:
        binding = runtime.io_binding()
        for name, value in feeds.items():
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)
        for name in outputs:
            binding.bind_output(name, *(("cpu", 0) if name == "logits" else self._where))
        binding.synchronize_inputs()
        runtime.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(binding.get_outputs())


def _fed(tokens: NDArray[np.int64], before: int, log_counts: NDArray[np.float32]) -> Arrays:
    positions = np.arange(before, before + tokens.shape[1])
    is_later = np.arange(before + tokens.shape[1]) > positions[:, None]
    return {"tokens": tokens, "positions": positions, "mask": is_later * np.float32(MASKED), "log_counts": log_counts}


def _no_past(decoder: Any, rows: int) -> Arrays:
    sizes = {"rows": rows, "past": 0}
    return {
        each.name: np.zeros([sizes.get(axis, axis) for axis in each.shape], "f2" if "16" in each.type else "f4")
        for each in decoder.get_inputs()
        if each.name.startswith("past_")
    }


def _present(past: str) -> str:
    return past.replace("past_", "present_")
