"""`task.choices`: the reply is the one of a few texts that the model finds likeliest."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import RequestError, RunError
from pipeline.generation.chat import render
from pipeline.generation.options import NOT_FINITE
from pipeline.generation.prefix import shared_length
from pipeline.generation.vocabulary import Vocabulary

#: Stands for a reply, to find where a chat template puts one.
MARK = "REPLY\N{SECTION SIGN}"


def choice_names(given: Any) -> list[str]:
    if not isinstance(given, list | tuple) or len(given) < 2:
        raise RequestError("task.choices is a list of two or more replies, such as task.choices=[billing,bug,other].")
    # YAML reads yes as true and 1.50 as 1.5, and the spelling is lost.
    if odd := [choice for choice in given if type(choice) not in (str, int) or not str(choice).strip()]:
        raise RequestError(
            f"task.choices holds {odd[0]!r}, which is no text. Put each choice in quotes, and leave none empty."
        )
    names = list(map(str, given))
    if twice := [name for place, name in enumerate(names) if name in names[:place]]:
        raise RequestError(f"task.choices holds '{twice[0]}' twice. Remove one.")
    return names


@dataclass(frozen=True)
class Choices:
    names: Sequence[str]
    vocabulary: Vocabulary
    chat: bool
    system: str | None

    def check(self, most_tokens: int | None) -> None:
        """Refuse choices that the model cannot write, or cannot tell apart."""
        seen: dict[tuple[int, ...], str] = {}
        for name in self.names:
            ids = self.vocabulary.encode(name, add_special=False)
            if _letters(written := self.vocabulary.decode(ids)) != _letters(name):
                raise RequestError(f"The model's tokenizer turns the choice '{name}' into '{written}'. Reword it.")
            if (twin := seen.setdefault(tuple(ids), name)) != name:
                raise RequestError(f"The choices '{twin}' and '{name}' have the same tokens. Reword one.")
            if most_tokens and len(ids) > most_tokens:
                raise RequestError(f"The choice '{name}' has {len(ids)} tokens. Remove task.max_new_tokens.")

    def split(self, prompt: Any, prompt_ids: list[int]) -> tuple[list[int], list[list[int]]]:
        """The tokens that all choices follow, and each choice's own.

        A choice is tokenised together with its prompt, since its first token may take in the prompt's last space.
        """
        words = self.vocabulary
        if words.seq2seq:
            return prompt_ids, [[*words.encode(name, add_special=False), *words.end_ids[:1]] for name in self.names]
        if not isinstance(prompt, str) and not isinstance(prompt[0], dict):
            raise RequestError("it is token ids, and task.choices needs text or messages")
        wholes = [words.encode(text, add_special=not self.chat) for text in self.texts(prompt)]
        if not (cut := min(shared_length(*wholes), min(map(len, wholes)) - 1)):
            raise RequestError("it has no tokens of its own before the choices")
        return wholes[0][:cut], [whole[cut:] for whole in wholes]

    def texts(self, prompt: Any) -> list[str]:
        """The prompt as the model reads it, followed by each choice."""
        if self.chat:
            start = self._rendered(self.vocabulary.conversation(prompt, self.system)) + self._before_a_reply
            return [start + name for name in self.names]
        return [prompt + " " * bool(prompt[-1:].strip() and name[0].strip()) + name for name in self.names]

    @cached_property
    def _before_a_reply(self) -> str:
        """What the chat template puts between its prompt and a reply: nothing, a space, or an empty thought."""
        asked = self.vocabulary.conversation("Hi", self.system)
        try:
            start, whole = self._rendered(asked), self._rendered([*asked, {"role": "assistant", "content": MARK}])
        except RequestError:
            return ""
        before, found, _ = whole.partition(MARK)
        return before[len(start) :] if found and before.startswith(start) else ""

    def _rendered(self, messages: Any) -> str:
        return render(self.vocabulary.chat_template or "", messages, self.vocabulary.special_tokens)


def shares(replies: Sequence[Sequence[int]], log_probabilities: Sequence[float]) -> NDArray[np.float64]:
    """Each choice's share of the probability that the reply begins with any of them.

    A reply counts for the longest choice that it begins with. Otherwise "bug report" could never beat "bug".
    """
    if not np.isfinite(best := np.max(log_probabilities)):
        raise RunError(NOT_FINITE)
    begins = np.exp(np.array(log_probabilities) - best)
    own, places = begins.copy(), {tuple(reply): place for place, reply in enumerate(replies)}
    for place, reply in enumerate(replies):
        starts = (tuple(reply[:length]) for length in range(len(reply) - 1, 0, -1))
        if (shorter := next((places[start] for start in starts if start in places), None)) is not None:
            own[shorter] -= begins[place]
    own = own.clip(min=0)
    return np.asarray(own / own.sum())


def _letters(text: str) -> str:
    """The text less what tokenizers commonly fold: spacing, case and the forms of a character."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())
