"""`transcribe` through OpenAI's transcriptions. A recording is sent as the file that it is."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.build.build import Build
from pipeline.data.arrays import optional_texts, text_column
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.engines.endpoint import transcriptions
from pipeline.engines.endpoint.client import Client
from pipeline.models.model import Arrays, Model
from pipeline.speech.built_in import built_in_speech
from pipeline.tasks.base import AUDIO_S
from pipeline.tasks.batches import Encoded, Positions
from pipeline.tasks.endpoint import EndpointTask, objects
from pipeline.tasks.endpoint_rows import file_bytes
from pipeline.tasks.endpoint_workload import EndpointSpeechWorkload, Exchange, TimedTask
from pipeline.tasks.listening import ListeningTask
from pipeline.tasks.speech_workload import ROW_S
from pipeline.tasks.transcribe import SEGMENT
from pipeline.tasks.workload import Workload, WorkloadRequest

#: By a file's first bytes. OpenAI goes by the name, which a row of bytes does not have.
SUFFIXES = {b"RIFF": ".wav", b"OggS": ".ogg", b"fLaC": ".flac", b"\x1aE\xdf\xa3": ".webm", b"\0\0\0": ".m4a"}


class EndpointTranscribe(EndpointTask, ListeningTask):
    totals = ListeningTask.totals
    obeys = ("language", "timestamps")

    def __init__(self, local: Any, *rest: Any) -> None:
        super().__init__(local, *rest)
        self.language, self.timestamps = local.language, local.timestamps

    def prepare(self, model: Model, data: Dataset | None) -> None:
        EndpointTask.prepare(self, model, data)
        ListeningTask.prepare(self, model, data)

    def identity(self) -> Any:
        return [self.name, self.language, self.timestamps, self.recordings]

    def encode(self, rows: Rows) -> Encoded:
        clips = self.reader.clips(rows)
        seconds = np.array([(clip and clip.seconds) or 0 for clip in clips], float)

        def feeds(positions: Positions) -> Arrays:
            sources: list[Path | bytes] = [clip.audio.source for at in positions if (clip := clips[at])]
            return {"audio": objects(map(file_bytes, sources)), AUDIO_S: seconds[positions]}

        return Encoded(seconds.astype(np.int64), feeds)

    def exchange(self, client: Client, feeds: Arrays) -> Exchange:
        (audio,) = feeds["audio"]
        name = "audio" + next((suffix for start, suffix in SUFFIXES.items() if audio.startswith(start)), ".mp3")
        reply = client.send(transcriptions.request(client, audio, name, self.language, bool(self.timestamps)))
        heard = reply.value
        # OpenAI names the language, where other servers give its code. The code decides how English is scored.
        language = self.language or ("en" if str(heard.language).lower() == "english" else heard.language)
        values = {"prediction": heard.text.strip(), "language": language, "segments": heard.segments}
        answer = {name: objects([value]) for name, value in values.items()}
        return Exchange.of(answer | {AUDIO_S: feeds[AUDIO_S]}, reply)

    def columns(self, answer: Arrays) -> dict[str, Any]:
        columns = {"prediction": text_column(answer["prediction"].tolist())}
        columns["language"] = optional_texts(answer["language"].tolist())
        if self.timestamps:
            columns["segments"] = pa.array(answer["segments"].tolist(), pa.list_(SEGMENT))
        return columns | {AUDIO_S: answer[AUDIO_S]}

    def natural_rows(self) -> Rows:
        """As WAV, the one format that every server reads."""
        clips = (Rows(pa.table({self.reader.column: [path.read_bytes()]})) for path, _ in built_in_speech())
        return Rows(pa.concat_tables([self.excerpt(clip, ROW_S).table for clip in clips]))

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        clips = ListeningTask.workload(self, build, request)
        return EndpointSpeechWorkload(clips.batches, clips.batch_size, clips.facts, TimedTask(self))
