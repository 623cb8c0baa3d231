"""A text paired with one hypothesis for each label. Each is tokenised once, and only the text is ever cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.data.rows import Rows
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.model import Arrays
from pipeline.tasks.batches import Batching, Encoded, Positions, filled
from pipeline.tasks.long_texts import Shortener
from pipeline.tasks.text import TextEncoder
from pipeline.tasks.token_rows import TokenRows


class Frame(NamedTuple):
    """A pair without its text: the tokens of the hypothesis and the special ones, and where the text goes."""

    ids: list[int]
    types: list[int]
    gap: int
    text_type: int


@dataclass(frozen=True)
class HypothesisEncoder(TextEncoder):
    """A row's inputs are its pair with the shortest hypothesis, which keeps the most text. `pairs` makes the rest."""

    hypotheses: tuple[str, ...] = ()

    def encode(self, rows: Rows) -> Encoded:
        tokenizer, frames = self._tokenizer(None), self.frames
        shortener = Shortener(tokenizer, self.truncation_side)
        texts = [shortener.text(text, self.limit) for text in rows.texts(self.columns[0], self.max_cell_bytes)]
        # A part of the window at a time, since the tokenizer keeps much for each character.
        found = (tokenizer.encode_batch_fast(texts[at : at + 64], False, False) for at in range(0, len(texts), 64))
        tokens = [self._cut(each.ids, self.limit) for part in found for each in part]
        longest = np.array([len(ids) + max(len(frame.ids) for frame in frames) for ids in tokens], np.int64)
        carried = self._batched([self._pair(ids, self._shortest) for ids in tokens])
        costs = np.minimum(longest, self.limit) * len(frames)
        return replace(carried, costs=costs, truncated=longest > self.limit)

    def pairs(self, feeds: Arrays, batching: Batching) -> Iterator[tuple[Positions, Arrays]]:
        """Batches of these rows' pairs, sorted by length. A pair's position counts the labels within each row."""
        ids, frame = feeds["input_ids"], self._shortest
        lengths = feeds["attention_mask"].sum(axis=1) if "attention_mask" in feeds else [ids.shape[1]] * len(ids)
        after = len(frame.ids) - frame.gap
        texts = [row[frame.gap : max(0, int(n) - after)].tolist() for row, n in zip(ids, lengths, strict=True)]
        encoded = self._batched([self._pair(text, each) for text in texts for each in self.frames])
        for positions in batching.split(encoded, range(len(encoded.costs))):
            yield positions, filled(encoded.feeds(positions), batching.fixed_rows)

    @cached_property
    def frames(self) -> list[Frame]:
        if self._width and all(spec.name != "attention_mask" for spec in self.inputs):
            raise UnsupportedError("The model takes one length and no attention_mask. Export it with that input.")
        frames = []
        for hypothesis in self.hypotheses:
            pair = self._tokenizer(None).encode("a", hypothesis)
            text = [at for at, sequence in enumerate(pair.sequence_ids) if sequence == 0]
            ids, types = (values[: text[0]] + values[text[-1] + 1 :] for values in (pair.ids, pair.type_ids))
            if len(ids) >= self.limit:
                raise RequestError(
                    f"The hypothesis '{hypothesis[:60]}' takes {len(ids)} of the {self.limit} tokens, and leaves no "
                    "room for the text. Shorten it, or raise task.max_length."
                )
            frames.append(Frame(ids, types, text[0], pair.type_ids[text[0]]))
        return frames

    @cached_property
    def _shortest(self) -> Frame:
        return min(self.frames, key=lambda frame: len(frame.ids))

    @cached_property
    def _width(self) -> int | None:
        """The one length that the model takes, if it takes only one."""
        shape = next(spec.shape for spec in self.inputs if spec.name == "input_ids")
        return shape[1] if shape and isinstance(shape[1], int) else None

    def _cut(self, ids: list[int], room: int) -> list[int]:
        return ids[:room] if self.truncation_side == "right" else ids[-room:]

    def _pair(self, text: list[int], frame: Frame) -> tuple[list[int], list[int]]:
        """Its ids and their types."""
        kept, gap = self._cut(text, self.limit - len(frame.ids)), frame.gap
        types = frame.types[:gap] + [frame.text_type] * len(kept) + frame.types[gap:] if self.has_types else []
        return frame.ids[:gap] + kept + frame.ids[gap:], types

    def _batched(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Encoded:
        return self._encoded(TokenRows.of([ids for ids, _ in pairs], [types for _, types in pairs]))
