"""How a reply is drawn, and where it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.config.rules import check_fields, rule
from pipeline.config.schema import SEED_RULE
from pipeline.errors import RequestError, RunError, suggest

#: Picks the next token of a row, given that row's logits, which are valid only during the call.
Choose = Callable[[int, NDArray[np.float32]], int]
PENALTY_RULE = rule(least=0.01)
NOT_FINITE = "The model's scores hold NaN or infinity. Try another precision or engine."


def likeliest(logits: NDArray[np.float32]) -> int:
    # NumPy counts NaN as the largest.
    if not np.isfinite(logits[token := int(logits.argmax())]):
        raise RunError(NOT_FINITE)
    return token


def as_tuple(value: Any) -> tuple[Any, ...]:
    """The values of a setting that takes none, one or a list."""
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


@dataclass(frozen=True)
class Options:
    #: Whether `chooser` holds the reply to a grammar, so that no search may go around it.
    is_constrained: ClassVar[bool] = False

    max_new_tokens: int = field(default=256, metadata=rule(least=1, most=2**20, whole=True))
    stop: Sequence[str] = ()
    temperature: float = field(default=0, metadata=rule(least=0))
    top_k: int | None = field(default=None, metadata=rule(least=1, whole=True))
    top_p: float | None = field(default=None, metadata=rule(least=0, most=1))
    seed: int = field(default=0, metadata=SEED_RULE)
    #: In place of the model's own. 1 is none.
    repetition_penalty: float | None = field(default=None, metadata=PENALTY_RULE)
    #: Names of the model's own generation settings.
    ignore_settings: Sequence[str] = ()

    @classmethod
    def of(cls, prefix: str = "", **given: Any) -> "Options":
        """The options, checked. A value of None stands for the default."""
        known = [option.name for option in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise RequestError(f"Unknown option '{unknown[0]}'. {suggest(unknown[0], [*known, 'chat', 'system'])}")
        given = {name: value for name, value in given.items() if value is not None}
        check_fields(cls, given, prefix)
        for name in ("stop", "ignore_settings"):
            given[name] = texts = as_tuple(given.get(name))
            if not all(isinstance(text, str) and text for text in texts):
                raise RequestError(
                    f"{prefix}{name} is a text or a list of texts, none of them empty. Put each in quotes."
                )
        if not given.get("temperature") and (idle := [name for name in ("top_p", "top_k") if given.get(name, 1) != 1]):
            raise RequestError(f"{prefix}{idle[0]} acts only on sampling. Set {prefix}temperature above 0 too.")
        return cls(**given)

    def chooser(self, numbers: Sequence[int]) -> Choose | None:
        """A sampler. Each row draws from the seed and its own number, so no batch, engine or resume alters it."""
        return Sampler(self, numbers) if self.temperature else None

    def _draw(self, logits: NDArray[np.float32], uniform: float) -> int:
        """Sample a token by temperature, then top-k, then top-p, which is transformers' order."""
        if not np.isfinite(best := logits.max()):
            raise RunError(NOT_FINITE)
        weights = np.exp((logits - best).astype(np.float64) / self.temperature)
        if self.top_k and self.top_k < len(weights):
            weights[weights < np.partition(weights, -self.top_k)[-self.top_k]] = 0
        if self.top_p is not None and self.top_p < 1:
            ordered = np.sort(weights)[::-1]
            running = np.cumsum(ordered)
            weights[weights < ordered[np.searchsorted(running, self.top_p * running[-1])]] = 0
        running = np.cumsum(weights)
        return int(np.searchsorted(running, uniform * running[-1], side="right"))


class Draw(NamedTuple):
    """All that decides one sampled token but the logits."""

    temperature: float
    top_k: int | None
    top_p: float
    uniform: float


class Sampler:
    """A `Choose` whose random numbers are known beforehand, so that an engine can sample on its device."""

    def __init__(self, options: Options, numbers: Sequence[int]) -> None:
        self._options = options
        self._generators = [np.random.default_rng([options.seed, number]) for number in numbers]
        self._uniforms, self._made = [list[float]() for _ in numbers], [0] * len(numbers)

    def __call__(self, row: int, logits: NDArray[np.float32]) -> int:
        self._made[row] += 1
        return self._options._draw(logits, self.draw(row, self._made[row] - 1).uniform)

    def draw(self, row: int, made: int) -> Draw:
        """For the row's next token, once it has `made` so many."""
        options, uniforms = self._options, self._uniforms[row]
        uniforms += (self._generators[row].random() for _ in range(made + 1 - len(uniforms)))
        return Draw(options.temperature, options.top_k, 1 if options.top_p is None else options.top_p, uniforms[made])


def draws_of(choose: Choose | None, row: int) -> Callable[[int], Draw] | None:
    """The row's draws, if sampling is all that `choose` does."""
    return partial(choose.draw, row) if isinstance(choose, Sampler) else None
