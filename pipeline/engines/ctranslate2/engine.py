"""CTranslate2."""

from collections.abc import Sequence
from functools import partial

from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Session, SpeechEngine, Target
from pipeline.engines.converters import require_settings
from pipeline.engines.ctranslate2.convert import amend_whisper, to_ctranslate2, to_translator
from pipeline.engines.ctranslate2.runtime import precisions_on, probe_cuda
from pipeline.engines.recogniser import Recogniser
from pipeline.engines.seq2seq import Seq2SeqDecoder
from pipeline.errors import UnsupportedError
from pipeline.models.model import Format, Model
from pipeline.speech.whisper import Whisper


class CTranslate2Engine(SpeechEngine):
    name = extra = package = "ctranslate2"
    seq2seq_formats = (Format.TRANSFORMERS,)
    devices = (DeviceType.CPU, DeviceType.CUDA)
    option_names = ()

    def open(self, model: Model, target: Target) -> Session:
        raise UnsupportedError(f"{self.name} only runs Whisper and encoder-decoder models. Use another engine.")

    def precisions(self, device: Device) -> Sequence[str]:
        return precisions_on(device)

    def probe(self, device: Device) -> str:
        return cpu_name() if device.type is DeviceType.CPU else probe_cuda(device)

    def recogniser_rank(self, device: Device) -> int:
        return 3

    def imports(self, model: Model) -> Sequence[str]:
        return ["pipeline.engines.ctranslate2.recogniser", "pipeline.engines.ctranslate2.seq2seq"]

    def for_speech(self, model: Model, whisper: Whisper, target: Target) -> tuple[Model, bool]:
        require_settings(self.name, model, {"activation_function": "gelu"})
        return to_ctranslate2(model, target, partial(amend_whisper, whisper))

    def open_recogniser(self, model: Model, whisper: Whisper, target: Target) -> Recogniser:
        from pipeline.engines.ctranslate2.recogniser import CTranslate2Recogniser

        return CTranslate2Recogniser(model, whisper, target)

    def seq2seq_rank(self, device: Device) -> int:
        return 3

    def for_seq2seq(self, model: Model, start_id: int, target: Target) -> tuple[Model, bool]:
        return to_translator(model, start_id, target)

    def open_seq2seq(
        self, model: Model, start_id: int, end_ids: Sequence[int], target: Target, count: int
    ) -> list[Seq2SeqDecoder]:
        from pipeline.engines.ctranslate2.seq2seq import CTranslate2Seq2Seq

        return [CTranslate2Seq2Seq(model, start_id, end_ids, target) for _ in range(count)]
