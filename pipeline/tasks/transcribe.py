"""The words in each recording."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, cast

import numpy as np
import pyarrow as pa

from pipeline.build.graph import Graph
from pipeline.build.kinds import SPEECH, GraphKind
from pipeline.build.speech.graph import SpeechGraph, usual_batch_size
from pipeline.config.rules import rule
from pipeline.data.arrays import text_column
from pipeline.data.audio import Audio, AudioError, DecodedAudio, start_of
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.devices.device import Device
from pipeline.models.language import architecture_of
from pipeline.models.model import Arrays, Format, Model
from pipeline.speech.built_in import built_in_speech
from pipeline.speech.ctc_files import is_ctc
from pipeline.speech.reference import transformers_texts
from pipeline.speech.transcript import SpeechOptions, Transcript
from pipeline.speech.whisper import HOP, RATE
from pipeline.speech.whisper_files import is_whisper, require_whisper, whisper_of
from pipeline.tasks.base import AUDIO_S, RowError, RunFacts, Task, Total
from pipeline.tasks.batches import Batching, Encoded, Positions
from pipeline.tasks.clips import audio_column
from pipeline.tasks.given_tensors import has_fixed_length, why_tensors
from pipeline.tasks.listening import ListeningTask

UNFINISHED = ":unfinished"
UNFINISHED_WARNING = "Recordings in which the model never ended some stretch's text, as when it repeats itself: %d."
SEGMENT = pa.struct([("start", pa.float64()), ("end", pa.float64()), ("text", pa.string())])
#: A recording of up to this length is decoded before its batch runs. A longer one is streamed.
HELD_S = 30
#: With fewer recordings than this for each stream, a long one would leave the other streams idle.
ROWS_PER_STREAM = 2
REFERENCE_CLIPS = 2
TENSOR_INPUTS = ("input_features", "input_values")


@dataclass
class Transcribe(ListeningTask):
    name = "transcribe"
    kind: ClassVar[GraphKind] = SPEECH
    has_reference_rows = True
    totals: ClassVar[Mapping[str, Total]] = {
        UNFINISHED: Total("rows_unfinished", UNFINISHED_WARNING),
        **ListeningTask.totals,
    }

    language: str | None = None
    translate: bool | None = None
    timestamps: bool | None = None
    encoder_s: int | None = field(default=None, metadata=rule(least=1, whole=True))
    ignore_settings: Any = None

    def __post_init__(self) -> None:
        self._batch_size: int | None = None

    @classmethod
    def matches(cls, model: Model) -> bool:
        return is_whisper(model) or is_ctc(model)

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        architecture = architecture_of(config)
        return architecture == "WhisperForConditionalGeneration" or architecture.endswith("ForCTC")

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        audio_column(data)

    @classmethod
    def objection(cls, model: Model, options: Mapping[str, Any], run: RunFacts) -> str | None:
        is_asked_for = options.keys() & {option.name for option in fields(cls)}
        has_clips = run.data and "audio" in run.data.schema.names and not run.config.data.inputs
        if is_asked_for or has_clips or model.format is Format.WHISPER or not any(each.formats for each in run.engines):
            return None
        why = why_tensors(run, TENSOR_INPUTS)
        if not (why or run.data) and has_fixed_length(model):
            why = "it takes only one length"
        return (
            why
            and f"The model is run on tensors, and nothing is transcribed: {why}. To confirm that, set task=tensors."
        )

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        self._batch_size = None if run.config.batch_size == "auto" else int(run.config.batch_size)
        return super().for_run(model, run)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        if is_ctc(model):
            from pipeline.tasks.transcribe_ctc import TranscribeCtc

            return TranscribeCtc(**asdict(self)).for_model(model)
        require_whisper(model)
        asked = {name: getattr(self, name) for name in ("language", "translate", "timestamps", "ignore_settings")}
        self._options = replace(SpeechOptions.of(whisper_of(model), "task.", **asked), batch_size=self._batch_size)
        return self, model

    def build_settings(self) -> dict[str, Any]:
        return {"encoder_s": self.encoder_s, "speech_options": self._options}

    def encode(self, rows: Rows) -> Encoded:
        clips = self.reader.clips(rows)

        def feeds(positions: Positions) -> Arrays:
            audios = np.empty(len(positions), object)
            try:
                audios[:] = [_held(clip.audio, clip.seconds) for at in positions if (clip := clips[at])]
            except AudioError as problem:
                raise RowError(str(problem)) from problem
            return {"audio": audios}

        seconds = np.array([(clip and clip.seconds) or 0 for clip in clips])
        is_short = (seconds <= (self.encoder_s or 0)).tolist()
        return Encoded(np.maximum(HELD_S, seconds).astype(np.int64), feeds, is_short)

    def batching(self, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> Batching:
        rows = max_rows or usual_batch_size(weights, device)
        return Batching(rows * HELD_S, rows, is_slow=True, rows_per_stream=ROWS_PER_STREAM)

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        try:
            return as_answer(cast(SpeechGraph, graph).transcribe_all(feeds["audio"].tolist(), self._options))
        except AudioError as problem:
            raise RowError(str(problem)) from problem

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return outputs

    def columns(self, answer: Arrays) -> dict[str, Any]:
        columns = {"prediction": text_column(answer["prediction"].tolist())}
        columns["language"] = _or_null(answer["language"].tolist())
        if self.timestamps:
            columns["segments"] = pa.array(answer["segments"].tolist(), pa.list_(SEGMENT))
        return columns | {name: answer[name] for name in self.totals}

    def example_answer(self, graph: Graph) -> Arrays:
        return as_answer([Transcript("", None, [], 0.0)])

    def options_to_tune(self, model: Model, seconds: Sequence[float]) -> dict[str, list[Any]]:
        """Encoder inputs that nine in ten of the short clips fit in. A longer one is likelier to pass the gate."""
        full = whisper_of(model).frames * HOP // RATE
        short = [each for each in seconds if each < full]
        least = math.floor(np.quantile(short, 0.9, method="higher")) + 1 if 2 * len(short) > len(seconds) else full
        sizes = sorted({least, (2 * least + full) // 3, (least + 2 * full) // 3})
        return {"encoder_s": [*(size for size in sizes if size < full), None]}

    def natural_rows(self) -> Rows:
        return self._built_in(None)

    def reference_rows(self) -> Rows:
        return self._built_in(REFERENCE_CLIPS)

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        if model.format is not Format.TRANSFORMERS:
            return None
        sounds = [np.concatenate(list(clip.audio.chunks(RATE))) for clip in self.reader.clips(rows) if clip]
        return {"prediction": transformers_texts(model, whisper_of(model), sounds, self._options)}

    def _built_in(self, count: int | None) -> Rows:
        return Rows(pa.table({self.reader.column: [path.read_bytes() for path, _ in built_in_speech()[:count]]}))


def as_answer(transcripts: Sequence[Transcript]) -> Arrays:
    segments = np.empty(len(transcripts), object)
    for position, transcript in enumerate(transcripts):
        segments[position] = [segment._asdict() for segment in transcript.segments]
    return {
        "prediction": np.array([each.text for each in transcripts], object),
        "language": np.array([each.language for each in transcripts], object),
        "segments": segments,
        AUDIO_S: np.array([each.duration_s for each in transcripts]),
        UNFINISHED: np.array([not each.is_finished for each in transcripts], np.int64),
    }


def _or_null(texts: Sequence[str | None]) -> pa.Array:
    """Built from buffers, since `pa.array` would import pandas, which is slow."""
    is_given = np.packbits([text is not None for text in texts], bitorder="little")
    _, *buffers = text_column([text or "" for text in texts]).buffers()
    return pa.Array.from_buffers(pa.string(), len(texts), [pa.py_buffer(is_given), *buffers])


def _held(audio: Audio, seconds: float | None) -> Audio:
    """A short recording's samples, or a long one as it is. The header is not trusted to bound the memory."""
    if seconds and seconds > HELD_S + 1:
        return audio
    samples, goes_on = start_of(audio, RATE, (HELD_S + 1) * RATE)
    return audio if goes_on else DecodedAudio(samples, RATE)
