import numpy as np
import torch
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

from pipeline.engines.torch.processing import TORCH
from pipeline.models.formula import NUMPY, READ, Formula, Symbol, best_of


@given(arrays(np.float32, (3, 9), elements=st.sampled_from([-np.inf, -1, 0, 2, np.inf])), st.integers(1, 9))
def test_the_best_classes_are_those_of_a_stable_sort(logits, count):
    expected = np.argsort(-logits, axis=1, kind="stable")[:, :count]
    symbol = Symbol(READ, argument="logits")
    formula = Formula.of(dict(zip(("classes", "best"), best_of(symbol, symbol, 9, count), strict=True)))
    constants = {at: torch.tensor(array) for at, array in formula.constants.items()}
    for found in (
        formula.evaluate({"logits": logits}),
        formula.evaluate({"logits": torch.tensor(logits)}, TORCH, constants),
    ):
        assert found["classes"].tolist() == expected.tolist()
        assert found["best"].tolist() == np.take_along_axis(logits, expected, 1).tolist()


def test_torch_has_every_operation():
    assert TORCH.keys() == NUMPY.keys()
