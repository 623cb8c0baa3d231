"""A model's `Processing` in torch's operators, which XLA traces too."""

import torch

from pipeline.models.formula import Operators
from pipeline.models.processing import Processing
from pipeline.models.torch_module import Tensors

TORCH: Operators = {
    "floats": lambda x: x.to(torch.float32),
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "product": torch.matmul,
    "at_least": torch.maximum,
    "exceeds": lambda x, y: (x > y).to(torch.float32),
    "where": lambda chosen, x, y: torch.where(chosen > 0, x, y),
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
    "total": lambda x, axis: x.sum(axis, keepdim=True),
    "largest": lambda x, axis: x.amax(axis, keepdim=True),
    "running_total": lambda x: x.cumsum(1),
    "with_last_axis": lambda x: x.unsqueeze(-1),
    "as_rows": lambda x: x.flatten(1),
    "joined": lambda *parts: torch.cat(parts, 1),
    "first": lambda x, count: x[:, :count].contiguous(),
}


class TorchProcessing(torch.nn.Module):
    """A module, so that its constants move to the device once. With no `processing` it changes nothing."""

    def __init__(self, processing: Processing | None) -> None:
        super().__init__()
        self._scaling, self._formula = (processing.scaling, processing.formula) if processing else (None, None)
        arrays = dict(zip(("scale", "shift"), self._scaling.factors, strict=True)) if self._scaling else {}
        arrays |= {f"constant_{at}": array for at, array in self._formula.constants.items()} if self._formula else {}
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))

    def before(self, inputs: Tensors) -> Tensors:
        if not (scaling := self._scaling):
            return inputs
        others = dict(inputs)
        pixels = others.pop(scaling.bytes_input).to(torch.float32) * self.scale + self.shift  # type: ignore[operator]
        return others | {scaling.input: pixels}

    def after(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        if not (formula := self._formula):
            return outputs
        constants = {at: getattr(self, f"constant_{at}") for at in formula.constants}
        return outputs | formula.evaluate(inputs | outputs, TORCH, constants)
