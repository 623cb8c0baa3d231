"""From a label for each token to entities, as transformers' pipeline groups them with aggregation_strategy="first"."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.spans import tidy_span
from pipeline.tasks.windows import Document

OUTSIDE = "O"
#: BILOU's letters for BIOES's.
SAME_AS = {"L": "E", "U": "S"}


class Entity(NamedTuple):
    label: str
    text: str
    start: int
    end: int
    score: float


class Tag(NamedTuple):
    #: B begins an entity, I is inside one, E ends one, and S is one on its own.
    place: str
    label: str

    @classmethod
    def of(cls, name: str) -> "Tag":
        if name[1:2] == "-" and name[0] in "BIESLU":
            return cls(SAME_AS.get(name[0], name[0]), name[2:])
        return cls("I", name)

    def continues(self, last: "Tag") -> bool:
        return self.label == last.label and self.place in "IE" and last.place in "BI"


def starts_by_prefix(tokens: Sequence[str], prefix: str) -> list[bool]:
    """Whether each token begins a word, where the tokenizer marks those that do not, as WordPiece does with ##."""
    return [not token.startswith(prefix) for token in tokens]


def starts_by_space(text: str, starts: Sequence[int]) -> list[bool]:
    """The pipeline's rule for tokenizers with no such mark: a word begins at a space."""
    return [start == 0 or " " in text[start - 1 : start + 1] for start in starts]


def starts_by_kind(text: str, starts: Sequence[int]) -> list[bool]:
    """A word also begins at any white space, and on both sides of punctuation, a symbol or a wide character."""
    # The bytes of one character may be several tokens.
    return [
        start != last and any(map(_stands_alone, text[max(0, start - 1) : start + 1]))
        for last, start in pairwise([-1, *starts])
    ]


def _stands_alone(character: str) -> bool:
    is_wide = unicodedata.east_asian_width(character) == "W" and not "가" <= character <= "힣"
    return character.isspace() or unicodedata.category(character)[0] in "PS" or is_wide


def entities_in(document: Document, logits: NDArray[Any], tags: Sequence[Tag]) -> list[Entity]:
    """`logits` has a row for each of the document's tokens. A word takes the label of its first."""
    firsts = document.word_starts
    of_words = logits[firsts]
    best = of_words.argmax(axis=1)
    scores = 1 / np.exp(of_words - of_words.max(axis=1, keepdims=True)).sum(axis=1)
    runs: list[list[int]] = []
    for word in np.flatnonzero(np.array([tag.label != OUTSIDE for tag in tags])[best]).tolist():
        if runs and runs[-1][-1] == word - 1 and tags[best[word]].continues(tags[best[word - 1]]):
            runs[-1].append(word)
        else:
            runs.append([word])
    lasts, found = np.append(firsts[1:], len(document.ids)) - 1, []
    for run in runs:
        start, end = int(document.offsets[firsts[run[0]], 0]), int(document.offsets[lasts[run[-1]], 1])
        start, end = tidy_span(document.text, start, end)
        if start < end:
            score = float(scores[run].mean())
            found.append(Entity(tags[best[run[0]]].label, document.text[start:end], start, end, score))
    return _apart(found)


def _apart(entities: Sequence[Entity]) -> list[Entity]:
    """Tokens can share a character, as an emoji's bytes do. Of entities that then overlap, the longer stays."""
    kept: list[Entity] = []
    for entity in entities:
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda each: (len(each.text), each.score))
        else:
            kept.append(entity)
    return kept
