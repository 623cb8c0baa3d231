"""Natural text, as the prompts that a language model is judged and timed on."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

from pipeline.errors import RequestError
from pipeline.generation.vocabulary import Vocabulary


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
