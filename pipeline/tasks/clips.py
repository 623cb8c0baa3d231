"""The audio that each row names or holds."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.data.audio import AudioError, AudioFile
from pipeline.data.dataset import AUDIO_COLUMNS, Dataset
from pipeline.data.rows import CarriedFile, Rows
from pipeline.errors import RequestError
from pipeline.tasks.file_column import FileColumn


@dataclass(frozen=True)
class Clip:
    audio: AudioFile
    #: From the header; None if it does not say.
    seconds: float | None


class ClipReader(FileColumn):
    @classmethod
    def of(cls, data: Dataset | None, takes_paths: bool = True) -> "ClipReader":
        return cls("audio") if data is None else cls(audio_column(data), takes_paths=takes_paths).with_copies(data)

    def clips(self, rows: Rows) -> list[Clip | None]:
        """Each row's clip, with only its header read. A row that has none is noted in `rows.problems`."""
        clips: list[Clip | None] = [None] * len(rows)
        for position, (content, uri) in enumerate(zip(self.contents(rows), self.uris(rows), strict=True)):
            try:
                if position not in rows.problems:
                    clips[position] = Clip(audio := _audio_file(content, uri), audio.seconds())
            except AudioError as error:
                rows.problems[position] = str(error)
        return clips


def audio_column(data: Dataset) -> str:
    # Public data sets have `audio` and, beside it, the `path` or `file` that it once had.
    columns = data.chosen_columns or [data.find_column("audio") or data.main_column(AUDIO_COLUMNS, "audio")]
    if len(columns) != 1:
        raise RequestError("transcribe takes one column of audio files. Set data.column to one name.")
    return columns[0]


def _audio_file(content: Path | bytes | CarriedFile, uri: str | None) -> AudioFile:
    if not isinstance(content, CarriedFile):
        return AudioFile(content, uri or (str(content) if isinstance(content, Path) else "the audio"))
    name = uri or str(content.path)
    if content.content is None:
        raise AudioError(f"there is no audio file {name}")
    if isinstance(content.content, OSError):
        raise AudioError(f"{name} cannot be read: {content.content.strerror}")
    return AudioFile(content.content, name)
