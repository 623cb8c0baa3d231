"""`task.json_schema`: at each step, llguidance leaves only the tokens that keep the reply valid."""

import functools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import RequestError, RunError, UnsupportedError, brief
from pipeline.generation.gguf_vocabulary import GgufVocabulary
from pipeline.generation.options import Choose, Options, likeliest
from pipeline.generation.vocabulary import PythonVocabulary, Vocabulary
from pipeline.models.gguf_file import GgufHeader

MOST_BYTES = 1 << 20
#: A schema with none of these lets any JSON pass, so the file is an example of a reply or a wrapper around a schema.
OPENING_KEYWORDS = ("type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")
#: These replace the file's own `x-guidance`. Given free white space, a small model fills its reply with it.
COMPILING = {
    "lenient": False,
    "coerce_one_of": False,
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def read_grammar(path: Path) -> str:
    """The file's schema as a grammar for llguidance. Raises unless every keyword can be enforced."""
    from llguidance import LLMatcher

    if not path.is_file():
        raise RequestError(f"task.json_schema names {path}, which is no file. Check the path.")
    if path.stat().st_size > MOST_BYTES:
        raise RequestError(f"{path} has over {MOST_BYTES:,} bytes, the limit for task.json_schema. Shorten it.")
    try:
        schema = json.loads(path.read_bytes(), object_pairs_hook=functools.partial(_checked_object, path))
    except (OSError, ValueError, RecursionError) as error:
        raise RequestError(f"Cannot read {path} as JSON: {brief(error)}. Correct it.") from error
    if not isinstance(schema, dict) or schema.keys().isdisjoint(OPENING_KEYWORDS):
        raise RequestError(
            f'{path} is no JSON Schema. It needs an object such as {{"type": "object", "properties": ...}} at its top.'
        )
    # The space is for tokenizers that begin a reply with one.
    grammar = f'start: " "? reply\nreply: %json {json.dumps(schema | {"x-guidance": COMPILING})}'
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if problems:
        problem = problems[0].partition("\n   1 | ")[0].rpartition("failed to compile JSON schema: ")[2]
        raise _unenforceable(path, " ".join(problem.split())[:400])
    return grammar


def _checked_object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise RequestError(f"{path} has the key '{twice[0]}' twice in one object. Remove one.")
    found = dict(pairs)
    if isinstance(least := found.get("minProperties"), int | float) and least > 1:
        raise _unenforceable(path, "a reply could reach minProperties by repeating a key")
    return found


def _unenforceable(path: Path, why: str) -> UnsupportedError:
    return UnsupportedError(f"The schema in {path} cannot be enforced: {why}. Remove or reword that part.")


@dataclass(frozen=True)
class JsonReplies:
    grammar: str
    vocabulary: Vocabulary

    def matcher(self) -> Any:
        """A new reply's state."""
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, self.grammar, log_level=0)
        if matcher.is_error():
            raise UnsupportedError(f"task.json_schema cannot be enforced on this model: {_why(matcher)}.")
        return matcher

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse a model that cannot write JSON. `settings` are those of its own that are in force."""
        if "stop_strings" in settings:
            raise UnsupportedError(
                "The model's own stop_strings could cut its JSON short. Set task.ignore_settings=[stop_strings]."
            )
        words, signs = self.vocabulary, '{}[]":,'
        if isinstance(words, PythonVocabulary):
            raise UnsupportedError("llguidance cannot read a tokenizer written in Python. Remove task.json_schema.")
        if not words.end_ids:
            raise UnsupportedError("This model has no token that ends a reply. Remove task.json_schema.")
        if missing := [sign for sign in signs if sign not in words.decode(words.encode(sign, add_special=False))]:
            raise UnsupportedError(f"This model has no token for {missing[0]}, so it cannot write JSON. Use another.")
        self.matcher()

    def text(self, ids: Sequence[int]) -> str:
        """The very bytes that the grammar passed. The model's own decoder may tidy the spaces in a string."""
        written = [token for token in ids if token not in self.vocabulary.end_ids]
        return str(self._tokenizer.decode_str(written)).removeprefix(" ")

    @property
    def _tokenizer(self) -> Any:
        words = self.vocabulary
        return _tokenizer(words.file, isinstance(words, GgufVocabulary), tuple(words.end_ids))[0]


@dataclass(frozen=True, kw_only=True)
class JsonOptions(Options):
    is_constrained: ClassVar[bool] = True

    replies: JsonReplies

    def chooser(self, numbers: Sequence[int]) -> Choose:
        draw, start = super().chooser(numbers), self.replies.matcher()
        matchers, ended = [start.deep_copy() for _ in numbers], set[int]()
        end_ids = self.replies.vocabulary.end_ids

        def choose(row: int, logits: NDArray[np.float32]) -> int:
            # An engine may keep a finished row in its batch.
            if row in ended:
                return end_ids[0]
            # It raises on NaN, which the mask could hide.
            likeliest(logits)
            matcher = matchers[row]
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logits)].nonzero()[0]
            if matcher.is_error():
                raise RunError(f"The reply cannot go on under task.json_schema: {_why(matcher)}.")
            masked = np.full(len(logits), -np.inf, np.float32)
            masked[allowed] = logits[allowed]
            # An end token that is also plain text would pass inside a string.
            if not matcher.is_accepting():
                masked[list(end_ids)] = -np.inf
            if masked.max() == -np.inf:
                raise RunError(
                    "The model's own generation settings ban every token that task.json_schema allows. "
                    "Name them in task.ignore_settings."
                )
            if (token := draw(row, masked) if draw else likeliest(masked)) in end_ids:
                ended.add(row)
            else:
                matcher.consume_token(token)
            return token

        return choose


@functools.cache
def _tokenizer(file: Path, is_gguf: bool, end_ids: tuple[int, ...]) -> tuple[Any, Any]:
    """llguidance's view of a vocabulary, and what must stay alive for it."""
    from llguidance import LLTokenizer

    try:
        if is_gguf:
            from llguidance.llamacpp import lltokenizer_from_vocab

            header = GgufHeader(file)
            return lltokenizer_from_vocab(header.vocabulary, eos_token=list(end_ids)), header
        described = json.loads(file.read_bytes())
        if (decoder := described["decoder"] or {}).get("type") == "Metaspace":
            described |= _as_in_llama(decoder["replacement"])
        return LLTokenizer(json.dumps(described), eos_token=list(end_ids)), None
    except ValueError as error:
        raise UnsupportedError(
            f"llguidance cannot read this model's tokenizer: {brief(error)}. Remove task.json_schema."
        ) from error


def _as_in_llama(mark: str) -> dict[str, Any]:
    """SentencePiece's mark for a space, in the one form that llguidance reads, where no space is added or dropped."""

    def replacing(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    decoder = {"type": "Sequence", "decoders": [replacing(mark, " "), {"type": "ByteFallback"}]}
    return {"normalizer": replacing(" ", mark), "pre_tokenizer": None, "decoder": decoder}


def _why(matcher: Any) -> str:
    return brief(ValueError(matcher.get_error()))
