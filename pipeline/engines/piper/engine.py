"""Piper's voices, on ONNX Runtime. piper-tts only makes their phonemes."""

from collections.abc import Sequence

from pipeline.devices.device import Device
from pipeline.engines.onnxruntime import OnnxRuntimeEngine
from pipeline.engines.onnxruntime.session import OPTION_NAMES


class PiperEngine(OnnxRuntimeEngine):
    name = "piper"
    formats = seq2seq_formats = speech_formats = ()
    speaks = True
    option_names = tuple(name for name in OPTION_NAMES if name not in ("fusion", "buckets"))

    @property
    def fusion(self) -> str:
        return "off"

    def precisions(self, device: Device) -> Sequence[str]:
        return ("fp32",)

    def with_cuda_graphs(self, device: Device) -> None:  # type: ignore[override]
        # A capture is for one shape, and the graph itself decides the length of the speech.
        return None
