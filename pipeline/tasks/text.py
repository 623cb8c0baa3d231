"""Text into token tensors, exactly as the model's transformers tokenizer would, without importing it."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.chat_format import ChatFormat
from pipeline.tasks.long_texts import Shortener, longest_uncut
from pipeline.tasks.padding import harmless_pad_id
from pipeline.tasks.token_rows import TokenRows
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
        ids, types, are_cut = self._tokenise(list(zip(texts, *second, strict=True)))
        if not all(ids):
            for position in (position for position, each in enumerate(ids) if not each):
                rows.problems.setdefault(position, "the text has no tokens, and this model adds none")
        if self.chat and (full := [each for each in ids if len(each) == self.limit]):
            ending = self.chat.ending(
                self.prompt, lambda text: self._tokenizer(None).encode(text, None, False, False).ids
            )
            ending = ending[-self.limit :]
            for each in full:
                each[self.limit - len(ending) :] = ending
        return replace(self._encoded(TokenRows.of(ids, types)), truncated=np.array(are_cut, bool))

    def _encoded(self, tokens: TokenRows) -> Encoded:
        fixed = fixed_length(self.inputs)
        feeds = functools.partial(tokens.padded, self.inputs, width=fixed, pad_id=self.pad_id)
        costs = np.full_like(tokens.lengths, fixed) if fixed else tokens.lengths
        return Encoded(costs, feeds, None if self.can_pad else tokens.lengths.tolist())

    def _as_rows(self, texts: list[str]) -> Rows:
        return Rows(pa.table({name: text_column(texts[n:] + texts[:n]) for n, name in enumerate(self.columns)}))

    def _tokenise(self, rows: Sequence[tuple[str, ...]]) -> tuple[list[list[int]], list[list[int]], list[bool]]:
        """Each row's ids, its types if they count, and whether it was cut. A row is a text or a pair."""
        ids, types, are_cut = list[list[int]](), list[list[int]](), list[bool]()
        start = size = 0
        for end, row in enumerate(rows, 1):
            size += len(row[0]) if len(row) == 1 else sum(map(len, row))
            if size >= CHARACTERS_PER_CALL or end == len(rows):
                encodings, limit = self._encodings(rows[start:end]), self.limit
                ids += [each.ids for each in encodings]
                types += [each.type_ids for each in encodings] if self.has_types else []
                are_cut += [len(each) == limit and bool(each.overflowing) for each in encodings]
                start, size = end, 0
        return ids, types, are_cut

    def _encodings(self, rows: Sequence[tuple[str, ...]]) -> list["Encoding"]:
        tokenizer, special = self._tokenizer(self.limit), self.adds_special and not self.chat
        texts: list[Any] = [row if len(row) > 1 else row[0] for row in rows]
        long_pairs, longest = {}, longest_uncut(self.limit)
        has_long = max(map(len, chain.from_iterable(rows))) > longest
        for at in (at for at, row in enumerate(rows if has_long else ()) if max(map(len, row)) > longest):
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
        return [long_pairs.get(at, each) for at, each in enumerate(encodings)] if long_pairs else encodings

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
            row = TokenRows.of(*self._tokenise([("no",)])[:2])
            return row.padded(self.inputs, np.zeros(1, np.intp), len(row.ids) + count, pad_id)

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
