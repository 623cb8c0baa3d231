"""Text into token tensors, exactly as the model's transformers tokenizer would, without importing it."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data.arrays import text_column
from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError, UnsupportedError
from pipeline.files import read_json_if_present
from pipeline.models.language import has_tokenizer
from pipeline.models.model import NO_PAD_ID, Arrays, Format, Model, TensorSpec
from pipeline.models.reader import with_task_files, with_torch_signature
from pipeline.tasks.batches import Encoded, Positions, RowContent
from pipeline.tasks.chat_format import ChatFormat
from pipeline.tasks.long_texts import Shortener, longest_uncut
from pipeline.tasks.padding import harmless_pad_id
from pipeline.tasks.tokenizer import TokenizerFacts, tokenizer_of

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

NATURAL_TEXTS = Path(__file__).with_name("sentences.txt")
# For a model that states no limit; attention's memory grows with the square of the length.
DEFAULT_LIMIT = 8192
#: Parts of some tokenizers: Marian's SentencePiece models, and Whisper's table of spellings.
TOKENIZER_PARTS = ("*.spm", "normalizer.json")
TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
# The tokenizer keeps about 100 bytes for each character of a call, cut off or not.
CHARACTERS_PER_CALL = 1 << 18
#: For the reference check. It adds a text past the limit, if that is at most `LONGEST_CHECKED` tokens.
CHECKED_TEXTS = (
    "A fine film, and not too long.",
    "no",
    "  Ünïcode, 漢字 and\nCAPITALS: [SEP] </s> 1234 ",
    "It rained.",
)
LONGEST_CHECKED = 512


def reads_text(model: Model) -> bool:
    """Whether it has a tokenizer, and takes tokens and nothing else."""
    inputs = {spec.name for spec in model.inputs}
    return has_tokenizer(model) and "input_ids" in inputs and inputs <= TEXT_INPUTS


def text_tokenizer(model: Model, **settings: Any) -> TokenizerFacts:
    """The tokenizer of a model that a text task can feed."""
    if not any(spec.name == "input_ids" for spec in model.inputs) or not has_tokenizer(model):
        raise UnsupportedError(
            f"A text task needs a model that takes input_ids and has a tokenizer, and {model.name} does not. "
            "Put tokenizer.json beside it or name its folder with model.assets, or use task=tensors."
        )
    if others := [spec.name for spec in model.inputs if spec.name not in TEXT_INPUTS]:
        raise UnsupportedError(f"{model.name} also takes {others[0]}, which a text task cannot give. Use task=tensors.")
    return tokenizer_of(model, settings)


def with_token_types(model: Model) -> Model:
    """The model with token_type_ids if its tokenizer lists them, for one that has no `type_vocab_size` to say so."""
    is_loadable = model.format is Format.TRANSFORMERS and not model.frozen
    if is_loadable and "type_vocab_size" not in read_json_if_present(model.path / "config.json"):
        # A benchmark on noise needs no tokenizer.
        with suppress(RequestError):
            if text_tokenizer(with_task_files(model, TOKENIZER_PARTS)).lists_types:
                return with_torch_signature(replace(model, offers_types=True))
    return model


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    is_cut: bool


@dataclass(frozen=True)
class TextEncoder:
    tokenizer_file: Path
    inputs: tuple[TensorSpec, ...]
    columns: tuple[str, ...]
    limit: int
    pad_id: int
    truncation_side: str
    max_cell_bytes: int
    prompt: str = ""
    lowercase: bool = False
    adds_special: bool = True
    splits_special: bool = False
    chat: ChatFormat | None = None
    #: Whether token_type_ids are the tokenizer's. If not they are 0, as in a model that is given none.
    has_types: bool = False
    #: If not, only rows of one length share a batch.
    can_pad: bool = True
    #: The settings above on which the first release gave other answers.
    corrections: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        model: Model,
        data: Dataset | None,
        limit: int | None,
        facts: TokenizerFacts | None = None,
        columns: Sequence[str] = (),
        **settings: Any,
    ) -> "TextEncoder":
        """The encoder for this model and data. A `limit` of None means the tokenizer's own."""
        facts = facts or text_tokenizer(model)
        ids, fixed = next(spec for spec in model.inputs if spec.name == "input_ids"), fixed_length(model.inputs)
        limit = min(limit or facts.limit or ids.max_length or DEFAULT_LIMIT, fixed or ids.max_length or 1 << 30)
        columns = columns or (data.chosen_columns or [data.main_column(TEXT_COLUMNS, "text")] if data else ["text"])
        max_cell_bytes = data.config.max_cell_bytes if data else 1 << 20
        made = cls(
            facts.file, model.inputs, tuple(columns), limit, facts.pad_id, facts.side, max_cell_bytes, **settings
        )
        changed = {"splits_special": facts.splits_special, "adds_special": not made.adds_special, "chat": made.chat}
        made = replace(made, splits_special=facts.splits_special, corrections=tuple(filter(changed.get, changed)))
        return made._with_types(facts.lists_types)._with_padding(model)

    @property
    def whole_tokenizer(self) -> "Tokenizer":
        """The tokenizer with no truncation."""
        return self._tokenizer(None)

    def natural_rows(self) -> Rows:
        return self._as_rows(NATURAL_TEXTS.read_text(encoding="utf-8").splitlines())

    def reference_rows(self) -> Rows:
        long = " ".join((NATURAL_TEXTS.read_text(encoding="utf-8").split() * 2)[: self.limit])
        texts = [*CHECKED_TEXTS, *[long] * (self.limit <= LONGEST_CHECKED)]
        self.encode(rows := self._as_rows(texts))
        return Rows(rows.table.filter(pa.array([at not in rows.problems for at in range(len(rows))])))

    def prompt_ids(self) -> tuple[list[int], bool]:
        """The tokens of the prompt on its own, and whether the tokenizer added the last of them."""
        encoding = self._tokenizer(self.limit).encode(self.prompt, add_special_tokens=self.adds_special)
        return encoding.ids, any(encoding.special_tokens_mask[-1:])

    def row_content(self, rows: Rows) -> RowContent:
        return [rows.texts(column, self.max_cell_bytes) for column in self.columns]

    def encode(self, rows: Rows) -> Encoded:
        first, *second = [rows.texts(column, self.max_cell_bytes) for column in self.columns]
        texts = [self.chat(text, self.prompt) if self.chat else self.prompt + text for text in first]
        tokens = list(self._tokenise(list(zip(texts, *second, strict=True))))
        lengths = [len(each.ids) for each in tokens]
        for position in (position for position, length in enumerate(lengths) if not length):
            rows.problems.setdefault(position, "the text has no tokens, and this model adds none")
        if self.chat and self.limit in lengths:
            ending = self.chat.ending(
                self.prompt, lambda text: self._tokenizer(None).encode(text, None, False, False).ids
            )
            ending = ending[-self.limit :]
            for each in (each for each in tokens if len(each.ids) == self.limit):
                each.ids[self.limit - len(ending) :] = ending
        fixed = fixed_length(self.inputs)

        def feeds(positions: Positions) -> Arrays:
            chosen = [tokens[position] for position in positions.tolist()]
            return self._feeds(chosen, fixed or max(len(each.ids) for each in chosen), self.pad_id)

        truncated = np.array([each.is_cut for each in tokens])
        return Encoded(
            np.array([fixed] * len(lengths) if fixed else lengths), feeds, None if self.can_pad else lengths, truncated
        )

    def _as_rows(self, texts: list[str]) -> Rows:
        return Rows(pa.table({name: text_column(texts[n:] + texts[:n]) for n, name in enumerate(self.columns)}))

    def _tokenise(self, rows: Sequence[tuple[str, ...]]) -> Iterator[Tokens]:
        """Each row's tokens. A row is a text or a pair."""
        start = size = 0
        for end, row in enumerate(rows, 1):
            size += sum(map(len, row))
            if size >= CHARACTERS_PER_CALL or end == len(rows):
                for each in self._encodings(rows[start:end]):
                    is_cut = len(each) == self.limit and bool(each.overflowing)
                    yield Tokens(each.ids, each.type_ids if self.has_types else [], is_cut)
                start, size = end, 0

    def _encodings(self, rows: Sequence[tuple[str, ...]]) -> list["Encoding"]:
        tokenizer, special = self._tokenizer(self.limit), self.adds_special and not self.chat
        texts: list[Any] = [row if len(row) > 1 else row[0] for row in rows]
        long_pairs, longest = {}, longest_uncut(self.limit)
        for at in (at for at, row in enumerate(rows) if max(map(len, row)) > longest):
            shortener = Shortener(self._tokenizer(None), self.truncation_side)
            if len(rows[at]) == 1:
                texts[at] = shortener.text(texts[at], self.limit)
            else:
                room = self.limit - tokenizer.num_special_tokens_to_add(is_pair=True)
                first, second = shortener.pair(rows[at][0], rows[at][1], room)
                texts[at], long_pairs[at] = "", tokenizer.post_process(first, second)
        if len(texts) == 1 and isinstance(texts[0], str):
            # A batch goes to other threads, and waking them takes longer than one text does.
            encodings = [tokenizer.encode(texts[0], add_special_tokens=special)]
        elif len(texts) == 1:
            encodings = [tokenizer.encode(texts[0][0], texts[0][1], add_special_tokens=special)]
        else:
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=special)
        return [long_pairs.get(at, each) for at, each in enumerate(encodings)]

    def _feeds(self, chosen: Sequence[Tokens], width: int, pad_id: int) -> Arrays:
        def padded(name: str, row: Tokens) -> Sequence[int]:
            if name == "position_ids":
                return range(width)
            values = row.ids if name == "input_ids" else row.types if name == "token_type_ids" else [1] * len(row.ids)
            return values + [pad_id if name == "input_ids" else 0] * (width - len(values))

        return {
            spec.name: np.array([padded(spec.name, row) for row in chosen], spec.dtype or "int64")
            for spec in self.inputs
        }

    def _with_types(self, are_listed: bool | None) -> "TextEncoder":
        is_pair = len(self.columns) > 1
        if all(spec.name != "token_type_ids" for spec in self.inputs):
            return self
        if not any(
            self._tokenizer(self.limit).encode(CHECKED_TEXTS[0], CHECKED_TEXTS[1] if is_pair else None).type_ids
        ):
            return self
        has_types = is_pair if are_listed is None else are_listed
        return replace(
            self, has_types=has_types, corrections=self.corrections + ("has_types",) * (has_types != is_pair)
        )

    def _with_padding(self, model: Model) -> "TextEncoder":
        fixed = fixed_length(self.inputs)
        if all(spec.name != "attention_mask" for spec in self.inputs) or NO_PAD_ID in model.corrections:
            return replace(self, can_pad=False)

        def one_row(pad_id: int, count: int) -> Arrays:
            # In a short row the padding lies within reach of every token.
            (row,) = self._tokenise([("no",)])
            return self._feeds([row], len(row.ids) + count, pad_id)

        pad_id = model.finding("pad id", lambda: harmless_pad_id(model, self.pad_id, None if fixed else one_row))
        if pad_id == self.pad_id:
            return self
        if pad_id is not None:
            return replace(self, pad_id=pad_id, corrections=(*self.corrections, "pad_id"))
        if fixed:
            raise UnsupportedError(
                f"{model.name} takes exactly {fixed} tokens, and by the summary_type or pad_token_id of its config it "
                "would read the padding. Export it with a sequence axis that varies."
            )
        return replace(self, can_pad=False, corrections=(*self.corrections, "can_pad"))

    def _tokenizer(self, limit: int | None) -> "Tokenizer":
        return _load(self.tokenizer_file, limit, self.truncation_side, self.lowercase, self.splits_special)


def fixed_length(inputs: Sequence[TensorSpec]) -> int | None:
    shape = next(spec.shape for spec in inputs if spec.name == "input_ids")
    return shape[1] if shape and isinstance(shape[1], int) else None


@functools.cache
def _load(file: Path, limit: int | None, side: str, lowercase: bool, splits_special: bool) -> "Tokenizer":
    from tokenizers import Tokenizer, normalizers

    tokenizer = Tokenizer.from_file(str(file))
    # The file's own padding and truncation are leftovers from whoever saved it last.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if limit is not None:
        if limit <= tokenizer.num_special_tokens_to_add(is_pair=True):
            raise RequestError(f"A limit of {limit} tokens leaves no room for text. Raise task.max_length.")
        tokenizer.enable_truncation(limit, direction=side)
    tokenizer.encode_special_tokens = splits_special
    if lowercase:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer
