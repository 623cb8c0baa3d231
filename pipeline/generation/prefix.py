"""What several sequences of tokens have in common."""

from collections.abc import Sequence


def shared_length(*sequences: Sequence[int]) -> int:
    """How many tokens they all begin with."""
    differing = (place for place, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(differing, min(map(len, sequences)))
