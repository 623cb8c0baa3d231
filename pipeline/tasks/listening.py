"""What every task that turns recordings into text shares: reading the clips, and scoring the words."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.data.dataset import Dataset
from pipeline.data.listing import Wants
from pipeline.data.rows import Rows
from pipeline.data.subtitles import is_subtitles
from pipeline.errors import RequestError
from pipeline.files import read_json
from pipeline.models.model import Model
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.batches import RowContent
from pipeline.tasks.clips import ClipReader
from pipeline.tasks.excerpts import Excerpt, sound_excerpt
from pipeline.tasks.scoring import Scorer
from pipeline.tasks.speech import SpeechTask
from pipeline.tasks.word_errors import WordScorer, require_text_labels

#: British spellings and their American forms, for the English normaliser.
SPELLINGS = "normalizer.json"


class ListeningTask(SpeechTask):
    """Its columns are `prediction` and `language`, and with `timestamps` also `segments`."""

    files = (SPELLINGS,)
    gives_segments = True
    recordings: str | None = None

    language: str | None = None
    translate: bool | None = None
    timestamps: bool | None = None

    @classmethod
    def wants(cls) -> Wants:
        return "audio"

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        if is_subtitles(run.config.job.get("output")):
            if self.timestamps is False:
                raise RequestError("Subtitles need timestamps. Remove task.timestamps=false, or change job.output.")
            self.timestamps = True
        return super().for_run(model, run)

    def list_columns(self, model: Model) -> list[str]:
        return ["audio"]

    def prepare(self, model: Model, data: Dataset | None) -> None:
        self.reader = ClipReader.of(data, model.takes_paths)
        # A program's own rows are never resumed, so their files need no digest.
        self.recordings = self.reader.digest(data) if data and data.files and self.reader.may_name_files(data) else None
        self._spellings = model.task_files.get(SPELLINGS)

    def files_of(self, rows: Rows) -> Sequence[Path]:
        return self.reader.files_of(rows)

    def row_content(self, rows: Rows) -> RowContent:
        return [self.reader.sources(rows)]

    def named_files_sha256(self) -> str | None:
        return self.recordings

    def excerpt(self, row: Rows, longest_s: float) -> Excerpt:
        return sound_excerpt(self.reader, row, longest_s)

    def writes_english(self) -> bool | None:
        """Whether all its text is English, which decides the normaliser. None if each row's `language` says."""
        return True if self.translate else self.language == "en" if self.language else None

    def scorer(self, data: Dataset, skip_unknown: bool) -> Scorer:
        require_text_labels(data)
        return WordScorer(read_json(self._spellings) if self._spellings else {}, self.writes_english())
