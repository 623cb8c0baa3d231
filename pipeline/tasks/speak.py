"""Speech for each text, in a Piper voice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import numpy as np
import pyarrow as pa

from pipeline.build.graph import Graph
from pipeline.build.voice import VOICE
from pipeline.build.voice.graph import VoiceGraph
from pipeline.config.old_names import SHARED_OPTIONS
from pipeline.data.arrays import text_column
from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows
from pipeline.devices.device import Device
from pipeline.errors import RequestError
from pipeline.models.model import Arrays, Model
from pipeline.models.side_files import MODEL_FILE
from pipeline.speech.voice import LENGTHS, is_voice, voice_of
from pipeline.speech.voice_audio import PAUSE_RULE, SPEED_RULE, Speech, VoiceOptions
from pipeline.speech.voice_text import UnspeakableError, check_text, phonemes_of, phonemiser_version
from pipeline.tasks.base import AUDIO_S, RowError, RunFacts, Task, Total
from pipeline.tasks.batches import Batching, Encoded, Positions, RowContent
from pipeline.tasks.excerpts import Excerpt, text_excerpt
from pipeline.tasks.given_tensors import why_tensors
from pipeline.tasks.speech import SpeechTask
from pipeline.tasks.text import NATURAL_TEXTS

MISSING = ":phonemes_missing"
MISSING_WARNING = "Phonemes that the voice lacks, and left out: %d. Check that the text is in the voice's language."


@dataclass
class Speak(SpeechTask):
    name = "speak"
    files = (f"{MODEL_FILE}.json",)
    kind = VOICE
    file_column = ("audio", ".wav")
    totals: ClassVar[Mapping[str, Total]] = {MISSING: Total("phonemes_missing", MISSING_WARNING), **SpeechTask.totals}
    #: The run's own.
    seed = 0
    #: Until there is data.
    column, _max_cell_bytes = "text", 1 << 20

    #: A number, or a name.
    speaker: Any = None
    speed: float | None = field(default=None, metadata=SPEED_RULE)
    pause_s: float | None = field(default=None, metadata=PAUSE_RULE)

    @classmethod
    def matches(cls, model: Model) -> bool:
        return is_voice(model)

    @classmethod
    def objection(cls, model: Model, options: Mapping[str, Any], run: RunFacts) -> str | None:
        why = None if options.keys() - SHARED_OPTIONS.keys() else _why_tensors(run)
        return why and f"The voice is run on tensors, and no text is spoken: {why}. To confirm that, set task=tensors."

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        self.seed = run.config.seed
        return super().for_run(model, run)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        self._voice = voice = model.finding("voice", lambda: voice_of(model))
        phonemiser_version(voice)
        given = {"speed": self.speed, "pause_s": self.pause_s, "seed": self.seed}
        self._options = VoiceOptions.of(voice, "task.", self.speaker, **given)
        return self, model

    def prepare(self, model: Model, data: Dataset | None) -> None:
        if data is None:
            return
        if data.label_column:
            raise RequestError("The task speak has no score. Remove data.label.")
        self.column, *others = data.chosen_columns or [data.main_column(TEXT_COLUMNS, "text")]
        self._max_cell_bytes = data.config.max_cell_bytes
        if others:
            raise RequestError("The task speak takes one column. Name just one in data.column.")

    def row_content(self, rows: Rows) -> RowContent:
        return [rows.texts(self.column, self._max_cell_bytes)]

    def encode(self, rows: Rows) -> Encoded:
        texts = rows.texts(self.column, self._max_cell_bytes)
        for position, text in enumerate(texts):
            try:
                check_text(text)
            except UnspeakableError as problem:
                rows.problems.setdefault(position, str(problem))

        def feeds(positions: Positions) -> Arrays:
            # Here and not above, so that one stream makes phonemes while the others speak.
            try:
                return {"phonemes": np.array([phonemes_of(texts[at], self._voice) for at in positions], object)}
            except UnspeakableError as problem:
                raise RowError(str(problem)) from problem

        return Encoded(np.fromiter(map(len, texts), np.int64, len(texts)), feeds)

    def deciding_settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "the version of piper-tts": phonemiser_version(self._voice)}

    def batching(self, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> Batching:
        # Padding would leak into the end of a shorter sentence, so each runs alone.
        return Batching(1, 1, is_slow=True, rows_per_stream=2)

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        speak = cast(VoiceGraph, graph).speak_phonemes
        try:
            return _as_answer([speak(phonemes, self._options) for phonemes in feeds["phonemes"]])
        except UnspeakableError as problem:
            raise RowError(str(problem)) from problem

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        return outputs

    def columns(self, answer: Arrays) -> dict[str, Any]:
        columns = {"audio": _bytes_column(answer["audio"].tolist()), "duration_s": answer[AUDIO_S]}
        return columns | {name: answer[name] for name in self.totals}

    def example_answer(self, graph: Graph) -> Arrays:
        return _as_answer([Speech(np.zeros(0, np.int16), self._voice.sample_rate)])

    def natural_rows(self) -> Rows:
        return Rows(pa.table({self.column: text_column(NATURAL_TEXTS.read_text(encoding="utf-8").splitlines())}))

    def excerpt(self, row: Rows, longest_s: float) -> Excerpt:
        (text,) = row.texts(self.column, self._max_cell_bytes)
        if row.problems:
            raise RowError(row.problems[0])
        return text_excerpt(text, self.column, longest_s)


def _as_answer(spoken: Sequence[Speech]) -> Arrays:
    return {
        "audio": np.array([speech.wav() for speech in spoken], object),
        AUDIO_S: np.array([speech.duration_s for speech in spoken]),
        MISSING: np.array([speech.phonemes_missing for speech in spoken], np.int64),
    }


def _bytes_column(contents: Sequence[bytes]) -> pa.Array:
    """Built from buffers, since `pa.array` would import pandas. Its 64-bit offsets hold many hours of speech."""
    offsets = np.cumsum([0, *map(len, contents)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(contents))]
    return pa.Array.from_buffers(pa.large_binary(), len(contents), buffers)


def _why_tensors(run: RunFacts) -> str | None:
    """What in the rest of the request shows that it is for the voice's bare graph, if anything does."""
    data, engines = run.data, run.engines
    if not any(engine.formats for engine in engines):
        return None
    if why := why_tensors(run, [LENGTHS]):
        return why
    return None if data or any(engine.speaks for engine in engines) else f"{engines[0].name} does not speak"
