"""`transcribe` for a CTC model: one graph of tensors, which gives each frame's token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeline.build.ctc import CtcKind
from pipeline.build.graph import Graph
from pipeline.data.audio import Audio, AudioError
from pipeline.data.rows import Rows, as_names
from pipeline.devices.device import Device
from pipeline.errors import UnsupportedError
from pipeline.models.model import BATCH, Arrays, Format, Model, TensorSpec
from pipeline.speech.ctc import LOGITS, SAMPLES
from pipeline.speech.ctc_files import ctc_of, processor_of
from pipeline.speech.transcript import Transcript
from pipeline.tasks.base import RowError, Task, Total
from pipeline.tasks.batches import Batching, Encoded
from pipeline.tasks.given_tensors import has_fixed_length
from pipeline.tasks.listening import ListeningTask
from pipeline.tasks.transcribe import ROWS_PER_STREAM, Transcribe, as_answer

#: The setting that names a language model, whose beam search we do not run.
LANGUAGE_MODEL = "processor_class"
NOT_FOR_CTC = {
    "language": "it writes the one language that it was trained on",
    "translate": "it cannot translate",
    "encoder_s": "it pads no clip",
}


@dataclass
class TranscribeCtc(Transcribe):
    kind = CtcKind()
    totals: ClassVar[Mapping[str, Total]] = ListeningTask.totals

    def for_model(self, model: Model) -> tuple[Task, Model]:
        for option, reason in NOT_FOR_CTC.items():
            if getattr(self, option):
                raise UnsupportedError(f"{model.name} is a CTC model, so {reason}. Remove task.{option}.")
        self._ctc = model.finding("ctc", lambda: ctc_of(model))
        if self._ctc.names_language_model and LANGUAGE_MODEL not in as_names(self.ignore_settings):
            raise UnsupportedError(
                f"The {LANGUAGE_MODEL} of {model.name} decodes with a language model, which cannot be used. To take "
                f"each frame's likeliest token instead, set task.ignore_settings={LANGUAGE_MODEL}."
            )
        if model.format is Format.TRANSFORMERS:
            model = replace(model, inputs=(TensorSpec(SAMPLES, "float32", (BATCH, "samples")),))
        elif has_fixed_length(model):
            raise UnsupportedError(f"{model.name} takes only {model.inputs[0]}. Export it with a length that varies.")
        return self, model

    def build_settings(self) -> dict[str, Any]:
        return {}

    def writes_english(self) -> bool:
        return self._ctc.is_english

    def encode(self, rows: Rows) -> Encoded:
        clips = self.reader.clips(rows)
        audios = np.array([clip and clip.audio for clip in clips], object)
        seconds = np.array([(clip and clip.seconds) or 0 for clip in clips])
        return Encoded(np.ceil(seconds).astype(np.int64), lambda positions: {"audio": audios[positions]})

    def batching(self, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> Batching:
        # No two stretches share a call, so a batch would only hold back the results of its rows.
        return Batching(1, 1, is_slow=True, rows_per_stream=ROWS_PER_STREAM)

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        try:
            return as_answer([self._transcript(graph, audio) for audio in feeds["audio"]])
        except AudioError as problem:
            raise RowError(str(problem)) from problem

    def options_to_tune(self, model: Model, seconds: Sequence[float]) -> dict[str, list[Any]]:
        return {}

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        """What transformers' automatic-speech-recognition pipeline gives for each clip alone."""
        if model.format is not Format.TRANSFORMERS:
            return None
        from transformers import AutomaticSpeechRecognitionPipeline

        from pipeline.models.transformers_folder import load_transformers

        extractor, tokenizer = processor_of(model)
        theirs = AutomaticSpeechRecognitionPipeline(load_transformers(model).module, extractor, tokenizer, device="cpu")
        chunks = (list(clip.audio.chunks(extractor.sampling_rate)) for clip in self.reader.clips(rows) if clip)
        return {"prediction": [theirs(np.concatenate(each))["text"] for each in chunks]}

    def _transcript(self, graph: Graph, audio: Audio) -> Transcript:
        ctc, texts, segments, samples = self._ctc, [], [], 0
        for stretch in ctc.stretches(audio):
            samples += len(stretch.samples)
            if ctc.may_hold_speech(stretch.samples):
                logits = graph.run(ctc.feeds(stretch.samples))[LOGITS][0]
                if np.isnan(logits).any():
                    raise RowError(f"the model gives NaN in '{LOGITS}'")
                texts.append(ctc.text(logits))
                segments += ctc.segments(logits, stretch.start) if self.timestamps else []
        return Transcript(" ".join(filter(None, texts)), None, segments, samples / ctc.rate)
