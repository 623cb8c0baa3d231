"""The kinds of graph: tensors, a language model's decoder, an encoder-decoder model, Whisper, and a voice."""

import math
from collections.abc import Callable, Collection, Sequence

from pipeline.build.build import Build
from pipeline.build.decoder.convert import convert_decoder, convert_seq2seq
from pipeline.build.kind import GraphKind as GraphKind
from pipeline.build.samples import Samples
from pipeline.build.settings import BuildSettings
from pipeline.build.speech.convert import convert_speech
from pipeline.build.voice import VOICE
from pipeline.devices.device import Device, DeviceType
from pipeline.engines.base import Engine, Target
from pipeline.models.language import require_language_model
from pipeline.models.model import Format, Model
from pipeline.models.seq2seq import is_seq2seq
from pipeline.speech.whisper_files import require_whisper

#: Each stream holds its own copy of the weights.
MOST_SPEECH_STREAMS = MOST_SEQ2SEQ_STREAMS = 4


class DecoderKind(GraphKind):
    """A language model with its key-value cache. The gate compares next tokens and perplexity."""

    has_profiler = False
    lack = "does not generate text"

    def formats(self, engine: Engine) -> Collection[Format]:
        return engine.text_formats

    def for_model(self, model: Model) -> GraphKind:
        return SEQ2SEQ if is_seq2seq(model) else self

    def in_order(self, engines: list[Engine], model: Model, device: Device) -> list[Engine]:
        require_language_model(model)
        return sorted(engines, key=lambda engine: engine.decoder_rank(device))

    def best_streams(self, engine: Engine, model: Model, target: Target) -> int:
        # Decoding is bound by memory, so a batch helps it and a second stream does not.
        return 1

    def finish(self, build: Build, settings: BuildSettings, samples: Callable[[], Samples], has_data: bool) -> Build:
        return convert_decoder(build, settings.limits, samples if has_data and settings.gates_answers else None)


class Seq2SeqKind(GraphKind):
    """A decoder with the encoder that reads its prompt. The gate compares them on the source model's own replies."""

    has_profiler = False
    lack = "does not generate with an encoder-decoder model"

    def formats(self, engine: Engine) -> Collection[Format]:
        return engine.seq2seq_formats

    def in_order(self, engines: list[Engine], model: Model, device: Device) -> list[Engine]:
        return sorted(engines, key=lambda engine: engine.seq2seq_rank(device))

    def best_streams(self, engine: Engine, model: Model, target: Target) -> int:
        # A step is many small operators, which threads share badly. torch's would wait for Python's lock.
        is_native = target.device.type is DeviceType.CPU and model.format is not Format.TRANSFORMERS
        return math.gcd(target.threads, MOST_SEQ2SEQ_STREAMS) if is_native else 1

    def finish(self, build: Build, settings: BuildSettings, samples: Callable[[], Samples], has_data: bool) -> Build:
        return convert_seq2seq(build, settings.limits, samples if has_data and settings.gates_answers else None)


class SpeechKind(GraphKind):
    """Whisper's encoder and decoder. The gate compares transcripts."""

    has_profiler = False
    lack = "does not run Whisper"

    def formats(self, engine: Engine) -> Collection[Format]:
        return engine.speech_formats

    def in_order(self, engines: list[Engine], model: Model, device: Device) -> list[Engine]:
        require_whisper(model)
        return sorted(engines, key=lambda engine: engine.recogniser_rank(device))

    def best_streams(self, engine: Engine, model: Model, target: Target) -> int:
        return math.gcd(target.threads, MOST_SPEECH_STREAMS) if target.device.type is DeviceType.CPU else 1

    def finish(self, build: Build, settings: BuildSettings, samples: Callable[[], Samples], has_data: bool) -> Build:
        return convert_speech(build, settings, samples, has_data)


TENSORS, DECODER, SEQ2SEQ, SPEECH = GraphKind(), DecoderKind(), Seq2SeqKind(), SpeechKind()


def usual_kind(engines: Sequence[Engine], model: Model) -> GraphKind:
    """The kind to build when nobody says: the first that one of the engines makes of this model, or of any."""
    kinds = (TENSORS, DECODER.for_model(model), SPEECH, VOICE)
    able = (kind for kind in kinds if any(kind.takes(engine, model.format) for engine in engines))
    only = {Format.GGUF: DECODER, Format.WHISPER: SPEECH}.get(model.format)
    return only or next(able, None) or next((kind for kind in kinds if any(map(kind.formats, engines))), TENSORS)
