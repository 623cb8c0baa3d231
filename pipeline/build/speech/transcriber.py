"""From recordings of any length to transcripts: cut, batch, recognise, and hear again what went wrong."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pipeline.build.speech.recording import Heard, Recording
from pipeline.data.ahead import one_ahead
from pipeline.data.audio import Audio, Sound
from pipeline.engines.recogniser import Guess, Hypothesis, Recogniser, SpeechRequest
from pipeline.speech.spectrogram import log_mel
from pipeline.speech.transcript import SpeechOptions, Transcript, closed_part, segments_in
from pipeline.speech.whisper import HOP, RATE, Whisper
from pipeline.speech.windows import Stretch, halves, is_silent, is_steady, stretches

#: Whisper's own test for a stretch with no speech: the no-speech token is likely, and the text is not.
NO_SPEECH, UNLIKELY_TEXT = 0.6, -1.0
#: On a steady noise Whisper is sure of words such as "you", so there this much doubt is enough.
SOME_DOUBT = 0.3
#: A stretch of at least this many seconds whose text does not end is heard again in halves.
DIVISIBLE_S = 10
#: A text that says a phrase twice, or ends on the same word twice.
REPEATED = re.compile(r"(.{12}).*\1|(\w.+?)\W*\2\W*$")


@dataclass(frozen=True)
class _Work:
    recording: Recording
    stretch: Stretch
    frames: int
    #: None until it is known, and on an English-only model.
    language: int | None


@dataclass(frozen=True)
class Transcriber:
    recogniser: Recogniser
    whisper: Whisper
    options: SpeechOptions
    #: The most stretches in a batch.
    batch_size: int
    #: The frames of the shorter encoder input, if there is one.
    short_frames: int | None = None

    def transcribe(self, audios: Sequence[Audio]) -> list[Transcript]:
        options = self.options
        language = self.whisper.languages.get(options.language or "")
        recordings = [Recording(language) for _ in audios]
        work = (each for pair in zip(recordings, audios, strict=True) for each in self._cut(*pair, language))
        for batch, features in one_ahead(self._batches(work)):
            again = deque([self._run(batch, features)])
            while again:
                again.extend(self._run(*each) for each in self._batches(again.popleft()))
        return [each.transcript(self.whisper, options.translate, options.timestamps) for each in recordings]

    def _cut(self, recording: Recording, audio: Audio, language: int | None) -> Iterator[_Work]:
        for stretch in stretches(audio.chunks(RATE), RATE, self.whisper.frames * HOP):
            recording.samples += len(stretch.samples)
            if not is_silent(stretch.samples, RATE):
                is_short = self.short_frames and len(stretch.samples) <= self.short_frames * HOP
                yield _Work(recording, stretch, (is_short and self.short_frames) or self.whisper.frames, language)

    def _batches(self, work: Iterable[_Work]) -> Iterator[tuple[list[_Work], NDArray[np.float32]]]:
        """In order, so that a recording's language does not depend on the other rows."""
        batch: list[_Work] = []
        for each in work:
            if batch and (len(batch) == self.batch_size or each.frames != batch[0].frames):
                yield batch, self._features(batch)
                batch = []
            batch.append(each)
        if batch:
            yield batch, self._features(batch)

    def _features(self, batch: Sequence[_Work]) -> NDArray[np.float32]:
        return np.stack([log_mel(each.stretch.samples, self.whisper.mel_filters, each.frames) for each in batch])

    def _run(self, batch: Sequence[_Work], features: NDArray[np.float32]) -> list[_Work]:
        """Hear a batch, and return what has to be heard again."""
        whisper, options, guesses = self.whisper, self.options, dict[int, Guess]()

        def pick(given: Sequence[Guess]) -> list[int]:
            guesses.update({row: guess for row, guess in enumerate(given) if guess.probability})
            return [each.language or each.recording.language_for(given[row]) for row, each in enumerate(batch)]

        known = [each.language for each in batch]
        count = whisper.positions - len(whisper.prompt(0 if whisper.languages else None, False, options.timestamps))
        # A shorter input has room for fewer words, so a text that goes round in circles is stopped sooner.
        count = max(1, count * batch[0].frames // whisper.frames)
        languages = pick if whisper.languages and None in known else known
        heard = self.recogniser.recognise(
            SpeechRequest(features, languages, options.translate, options.timestamps, count)
        )
        again = []
        for row, (work, found) in enumerate(zip(batch, heard, strict=True)):
            guess = None if work.language else guesses.get(row)
            if guess and (language := work.recording.language_for(guess)) != found.language:
                # An earlier stretch of this batch has shown the recording's language meanwhile.
                again.append(replace(work, language=language))
            elif work.frames < whisper.frames and self._is_doubtful(work, found, count):
                again.append(replace(work, frames=whisper.frames))
            elif _is_speech(found, work.stretch.samples):
                if guess and found.no_speech <= SOME_DOUBT:
                    work.recording.learn_from(guess)
                again += self._take(replace(work, frames=whisper.frames, language=found.language), found, count)
        return again

    def _is_doubtful(self, work: _Work, found: Hypothesis, count: int) -> bool:
        """Whether it shows one of the ways in which a shorter input goes wrong."""
        text = "".join(segment.text for segment in segments_in(found.tokens, self.whisper, 0, 0)).casefold()
        is_whole = text and len(found.tokens) < count and _is_speech(found, work.stretch.samples)
        return not is_whole or bool(REPEATED.search(text))

    def _take(self, work: _Work, found: Hypothesis, count: int) -> list[_Work]:
        """Keep a stretch's text, and return what of the stretch has to be heard again."""
        start, samples, is_finished = work.stretch.start, work.stretch.samples, len(found.tokens) < count
        if not is_finished and len(samples) >= DIVISIBLE_S * RATE:
            parts = halves(work.stretch, RATE)
            return [replace(work, stretch=part) for part in parts if not is_silent(part.samples, RATE)]
        tokens, done_s = closed_part(found.tokens, self.whisper)
        rest = Stretch(start + round(done_s * RATE), samples[round(done_s * RATE) :])
        has_rest = done_s > 0 and not is_silent(rest.samples, RATE)
        kept = tokens if has_rest else found.tokens
        work.recording.is_finished &= is_finished or has_rest
        if segments := segments_in(kept, self.whisper, start / RATE, (start + len(samples)) / RATE):
            work.recording.heard[start] = Heard(found.language, segments)
        return [replace(work, stretch=rest)] if has_rest else []


def _is_speech(found: Hypothesis, samples: Sound) -> bool:
    if found.no_speech > NO_SPEECH and found.log_probability / (len(found.tokens) + 1) < UNLIKELY_TEXT:
        return False
    return found.no_speech <= SOME_DOUBT or not is_steady(samples, RATE)
