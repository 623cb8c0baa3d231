"""An encoder-decoder model on ONNX Runtime: an encoder, and a decoder with a key-value cache."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.devices.cpu import cpu_flags, int8_overflows
from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Target
from pipeline.engines.converters import converted
from pipeline.engines.onnxruntime.recogniser import ENCODER, MASKED, with_encoder_files
from pipeline.engines.onnxruntime.session import ONE_WEBGPU_CALLER, nodes_of, placement_of
from pipeline.engines.seq2seq import Decoding, Integers, Seq2SeqDecoder, Sources, padded
from pipeline.generation.logits import Logits
from pipeline.models.model import Arrays, Format, Model
from pipeline.models.seq2seq import require_family

# Raise this when a change of ours alters the graphs.
GRAPHS_VERSION = 3
FAMILIES = ("t5", "mt5", "bart", "mbart", "marian", "pegasus")
#: The tokens in one call of the encoder. On a CPU its activations should stay in the cache.
CPU_TOKENS, ACCELERATOR_TOKENS = 256, 16_384


def as_seq2seq_graphs(source: Model, target: Target) -> tuple[Model, bool]:
    """The cached decoder, with its encoder beside it, and whether they were there already."""
    require_family("onnxruntime", source, FAMILIES)
    levels = 63 if int8_overflows(cpu_flags()) else 127

    def write(decoder: Path) -> None:
        from pipeline.engines.onnxruntime.seq2seq_graphs import write_graphs

        write_graphs(source, target.precision, levels, decoder.with_name(ENCODER), decoder)

    model, cache_hit = converted(source, Format.ONNX, target.precision, ["seq2seq", GRAPHS_VERSION, levels], write)
    return with_encoder_files(model), cache_hit


class OnnxRuntimeSeq2Seq(Seq2SeqDecoder):
    """It keeps nothing between requests, so streams of one thread each can share its sessions."""

    def __init__(self, encoder: Any, decoder: Any, start_id: int, device: Device) -> None:
        super().__init__(start_id)
        self._encoder, self._decoder = encoder, decoder
        self.threads = decoder.get_session_options().intra_op_num_threads
        nodes, is_cpu = nodes_of(encoder) + nodes_of(decoder), device.type is DeviceType.CPU
        self.placement = dict(Counter(provider for provider, _ in nodes))
        self.operators = None if is_cpu else placement_of(nodes)
        self._tokens = CPU_TOKENS if is_cpu else ACCELERATOR_TOKENS
        self._turn: AbstractContextManager[Any] = nullcontext()
        if device.type is DeviceType.VULKAN:
            self._turn = ONE_WEBGPU_CALLER

    def start(self, sources: Sources, count: int) -> Decoding:
        ids, is_real = padded(sources)
        lengths, mask = is_real.sum(axis=1), (~is_real * np.float32(MASKED))[:, None, None]
        outputs = self._encoder.get_outputs()
        encoded = {each.name: _zeros(each, rows=len(ids), source=ids.shape[1]) for each in outputs}
        waiting = np.argsort(-lengths, kind="stable")
        while len(waiting):
            width = lengths[waiting[0]]
            rows, waiting = np.split(waiting, [max(1, self._tokens // width)])
            feeds = {"tokens": ids[rows, :width], "positions": np.arange(width), "mask": mask[rows, ..., :width]}
            with self._turn:
                parts = self._encoder.run(list(encoded), feeds)
            for whole, part in zip(encoded.values(), parts, strict=True):
                whole[rows, :, :width] = part
        return _Decoding(self._decoder, encoded | {"mask": mask}, self._turn)


class _Decoding(Decoding):
    def __init__(self, decoder: Any, source: Arrays, turn: AbstractContextManager[Any]) -> None:
        self._decoder, self._source, self._turn = decoder, source, turn
        self._length, self._beams = 0, 1
        pasts = (each for each in decoder.get_inputs() if each.name.startswith("past_"))
        self._past = {each.name: _zeros(each, replies=len(source["mask"]), past=0) for each in pasts}
        self._outputs = ["logits", *(name.replace("past_", "present_") for name in self._past)]

    def step(self, tokens: Integers) -> Logits:
        self._length += 1
        feeds = {"tokens": tokens, "positions": np.arange(self._length), **self._past, **self._source}
        with self._turn:
            logits, *present = self._decoder.run(self._outputs, feeds)
        self._past = dict(zip(self._past, present, strict=True))
        return np.asarray(logits)

    def keep(self, rows: Integers, beams: Integers) -> None:
        self._past = _taken(self._past, (rows[:, None] * self._beams + beams).ravel())
        self._source, self._beams = _taken(self._source, rows), beams.shape[1]


def _taken(arrays: Arrays, rows: Integers) -> Arrays:
    """These rows of each array. Where there is room, it is done in place, and only the rows that move are copied."""
    if len(rows) > len(next(iter(arrays.values()))):
        return {name: array[rows] for name, array in arrays.items()}
    moved = np.flatnonzero(rows != np.arange(len(rows)))
    origins = rows[moved]
    for array in arrays.values():
        array[moved] = array[origins]
    return {name: array[: len(rows)] for name, array in arrays.items()}


def _zeros(tensor: Any, **sizes: int) -> NDArray[Any]:
    return np.zeros([sizes.get(axis, axis) for axis in tensor.shape], "f2" if "16" in tensor.type else "f4")
