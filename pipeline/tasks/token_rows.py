"""Rows of token ids as padded tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.models.model import Arrays, TensorSpec
from pipeline.tasks.batches import Positions


@dataclass(frozen=True)
class TokenRows:
    """Many rows' tokens end to end, so that a batch is cut out of them with no loop in Python."""

    ids: NDArray[np.int64]
    #: Empty if all are 0.
    types: NDArray[np.int64]
    lengths: NDArray[np.int64]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]]) -> "TokenRows":
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        flat_ids, flat_types = (np.fromiter(chain.from_iterable(each), np.int64) for each in (ids, types))
        return cls(flat_ids, flat_types, lengths, np.cumsum(lengths) - lengths)

    def padded(self, inputs: Sequence[TensorSpec], positions: Positions, width: int | None, pad_id: int) -> Arrays:
        """Without a `width`, that of the longest row."""
        lengths = self.lengths[positions]
        places = np.arange(width or lengths.max())
        is_token = places < lengths[:, None]
        sources = (self.starts[positions, None] + places)[is_token]

        def tensor(spec: TensorSpec) -> NDArray[Any]:
            made = np.full(is_token.shape, pad_id if spec.name == "input_ids" else 0, spec.dtype or "int64")
            if spec.name == "input_ids":
                made[is_token] = self.ids[sources]
            elif spec.name == "token_type_ids":
                made[is_token] = self.types[sources] if len(self.types) else 0
            else:
                made[:] = places if spec.name == "position_ids" else is_token
            return made

        return {spec.name: tensor(spec) for spec in inputs}
