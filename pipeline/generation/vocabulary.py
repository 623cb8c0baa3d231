"""Text to token ids and back. Every engine gets the source model's own, so all of them see the same prompt."""

import functools
import numbers
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import cycle, islice, takewhile
from pathlib import Path
from typing import Any

from pipeline.cache.store import cached_fact, cached_folder, key_of
from pipeline.errors import RequestError
from pipeline.files import read_json, write_json
from pipeline.generation.chat import Messages, render
from pipeline.generation.model_settings import read_settings, switched_on
from pipeline.generation.options import as_tuple
from pipeline.generation.seq2seq import Seq2SeqSettings
from pipeline.models.language import any_tokenizer, auto_tokenizer, end_ids
from pipeline.models.model import Format, Model
from pipeline.models.seq2seq import is_seq2seq

Prompt = str | Messages | Sequence[int]

VOCABULARY_VERSION = 2
#: What `clean_up_tokenization_spaces` replaces, in order.
TIDIED = {text: text.strip() for text in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")}
#: With trust, transformers runs this in place of its own `generate`.
CUSTOM_GENERATE = "custom_generate/generate.py"
# Such a tokenizer switches itself between the source's table and the reply's.
_ONE_PYTHON_TOKENIZER = threading.Lock()
NO_DEFAULT_TEMPLATE = "{{ raise_exception('the model has several chat templates, and none is named default') }}"


@dataclass(frozen=True)
class Vocabulary(ABC):
    file: Path
    #: How many ids the model takes.
    size: int
    end_ids: Sequence[int]
    chat_template: str | None
    special_tokens: Mapping[str, str]
    #: The model's own generation settings that can change a reply.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: The tokenizer's `split_special_tokens` and `clean_up_tokenization_spaces`.
    splits_special_tokens: bool = False
    tidies_spaces: bool = False
    #: What `sanitize_control_tokens` would have a message's text not read as.
    control_tokens: Sequence[str] = ()
    #: For an encoder-decoder model. Its beams are here, and not in `settings`.
    seq2seq: Seq2SeqSettings | None = None

    @abstractmethod
    def encode(self, text: str, add_special: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text, less special tokens. Bytes that are not yet a whole character become U+FFFD."""

    def opening_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before every text of an encoder-decoder model, as BART's <s>."""
        return list(takewhile(lambda token: token not in self.end_ids, self.encode("", add_special=True)))

    def uses_chat(self, asked: bool | None, system: str | None) -> bool:
        if (asked or system is not None) and not self.chat_template:
            raise RequestError("This model has no chat template. Remove the chat and system settings.")
        if asked is False and system is not None:
            raise RequestError("A system message needs the chat template. Remove one of chat=false and system.")
        return bool(self.chat_template) if asked is None else asked

    def prompt_ids(self, prompt: Prompt, chat: bool, system: str | None) -> list[int]:
        """The prompt's token ids. Raises `RequestError` with a clause that says what is wrong with the prompt."""
        given: Any = prompt
        if isinstance(prompt, str):
            ids = self._chat(prompt, system) if chat else self.encode(prompt, True)
        elif _is_list_of(given, numbers.Integral):
            ids = [int(token) for token in given]
        elif _is_list_of(given, Mapping) and all(_is_message(message) for message in given):
            if not chat:
                raise RequestError("it is a list of messages, which needs the chat template")
            ids = self._chat(given, system)
        else:
            raise RequestError(
                "it is not text, token ids, or a list of messages with a role and a content or tool_calls"
            )
        if not ids:
            raise RequestError("it has no tokens, and this model adds none")
        if strays := [token for token in ids if not 0 <= token < self.size]:
            raise RequestError(f"it holds the token {strays[0]}, and the model has only {self.size:,}")
        return ids

    @staticmethod
    def conversation(prompt: str | Messages, system: str | None) -> Messages:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        needs_system = system is not None and messages[0]["role"] != "system"
        return [{"role": "system", "content": system}, *messages] if needs_system else messages

    def _chat(self, prompt: str | Messages, system: str | None) -> list[int]:
        messages = self.conversation(prompt, system)
        if self.control_tokens and (
            held := [t for text in _texts_in(messages) for t in self.control_tokens if t in text]
        ):
            raise RequestError(
                f"it spells out the token {held[0]}, and the tokenizer's sanitize_control_tokens cannot be applied here"
            )
        return self.encode(render(self.chat_template or "", messages, self.special_tokens), add_special=False)


def _is_list_of(value: Any, kind: type) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return is_list and all(isinstance(item, kind) for item in value)


def _is_message(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    only_calls_a_tool = content is None and bool(message.get("tool_calls"))
    return isinstance(message.get("role"), str) and (isinstance(content, str) or only_calls_a_tool)


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        return [text for item in (value.items() if isinstance(value, Mapping) else value) for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


class TransformersVocabulary(Vocabulary):
    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special).ids)

    def decode(self, ids: Sequence[int]) -> str:
        text = str(self._tokenizer.decode(list(ids)))
        for loose, tidy in TIDIED.items() if self.tidies_spaces else ():
            text = text.replace(loose, tidy)
        return text

    @property
    def _tokenizer(self) -> Any:
        return _tokenizer(self.file, self.splits_special_tokens)


@dataclass(frozen=True, kw_only=True)
class PythonVocabulary(Vocabulary):
    """An encoder-decoder model's tokenizer that has no `tokenizers` form, as Marian's and ByT5's."""

    model: Model

    def encode(self, text: str, add_special: bool) -> list[int]:
        # Only the parts of a reply go without special tokens, and Marian splits those by another table.
        given = {"text": text} if add_special else {"text_target": text, "add_special_tokens": False}
        with _ONE_PYTHON_TOKENIZER:
            return list(_python_tokenizer(self.model)(**given, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        with _ONE_PYTHON_TOKENIZER:
            return str(_python_tokenizer(self.model).decode(list(ids), skip_special_tokens=True))


def vocabulary_of(model: Model) -> Vocabulary:
    return model.finding("vocabulary", lambda: _vocabulary_of(model))


def _vocabulary_of(model: Model) -> Vocabulary:
    if model.format is Format.GGUF:
        from pipeline.generation.gguf_vocabulary import read_vocabulary

        return read_vocabulary(model.path)

    def fill(folder: Path) -> None:
        tokenizer = (any_tokenizer if is_seq2seq(model) else auto_tokenizer)(model)
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # The file's own padding and truncation are leftovers from whoever saved it last.
            backend.no_padding()
            backend.no_truncation()
            backend.save(str(folder / "tokenizer.json"))
        write_json(folder / "facts.json", _facts(model, tokenizer))

    key = key_of("vocabulary", VOCABULARY_VERSION, model.sha256, version("transformers"))
    folder, _ = cached_folder("builds", key, fill)
    facts = read_json(folder / "facts.json")
    if model.trust and (model.path / CUSTOM_GENERATE).is_file():
        facts["settings"]["custom_generate"] = CUSTOM_GENERATE
    if is_seq2seq(model):
        stated = cached_fact(key_of("generation settings", key), lambda: read_settings(model.path))
        facts["seq2seq"] = Seq2SeqSettings.of(stated, model.name)
        facts["settings"].pop("num_beams", None)
    size = model.inputs[0].value_limit or 0
    if not (folder / "tokenizer.json").is_file():
        # Without its weights, which a cluster's workers may not need.
        return PythonVocabulary(folder / "facts.json", size, **facts, model=replace(model, files=()))
    return TransformersVocabulary(folder / "tokenizer.json", size, **facts)


def _facts(model: Model, tokenizer: Any) -> dict[str, Any]:
    stated, template = read_settings(model.path), tokenizer.chat_template
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.content.isspace()]
    # transformers leaves a BPE tokenizer's spaces alone, unless it is told twice.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    may_tidy = type(backend and backend.model).__name__ != "BPE" or getattr(
        tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", True
    )
    return {
        "end_ids": end_ids(model.path) or as_tuple(stated.get("eos_token_id", tokenizer.eos_token_id)),
        "chat_template": template.get("default", NO_DEFAULT_TEMPLATE)
        if isinstance(template, dict)
        else template or None,
        "special_tokens": tokenizer.special_tokens_map,
        "settings": switched_on(stated),
        "splits_special_tokens": bool(tokenizer.split_special_tokens),
        "tidies_spaces": bool(tokenizer.clean_up_tokenization_spaces and may_tidy),
        "control_tokens": added if getattr(tokenizer, "sanitize_control_tokens", False) else [],
    }


@functools.cache
def _tokenizer(file: Path, splits_special_tokens: bool) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    # The file does not hold this.
    tokenizer.encode_special_tokens = splits_special_tokens
    return tokenizer


@functools.cache
def _python_tokenizer(model: Model) -> Any:
    return any_tokenizer(model)


def passages() -> list[str]:
    return Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").splitlines()


def fixed_prompts(vocabulary: Vocabulary, texts: Iterable[str], length: int, count: int) -> Sequence[list[int]]:
    """The texts joined end to end, and cut into prompts of exactly `length` tokens."""
    start = vocabulary.encode("", add_special=True)[: min(1, length - 1)]
    each, tokens = length - len(start), []
    for text in filter(None, texts):
        # A row that cannot be tokenised is for predict to report.
        with suppress(RequestError):
            tokens += vocabulary.encode(f"{text}\n", add_special=False)
        if len(tokens) >= count * each:
            break
    if not tokens:
        raise RequestError("The first rows hold no text to make prompts from. Check data.column.")
    endless = cycle(tokens)
    return [[*start, *islice(endless, each)] for _ in range(count)]
