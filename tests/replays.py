"""What a CUDA graph does to a step, on the CPU: the same operators run again on the same memory, with no Python.

It shows that a step can be replayed. That CUDA captures it is for tests/devices to show.
"""

from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.errors import ConversionError

#: A capture fails at a value that is read on the host, or made there.
ON_THE_HOST = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select", "lift_fresh")


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if (name := operator.overloadpacket.__name__) in ON_THE_HOST:
            raise ConversionError(f"It calls {name}.")
        self.calls.append((operator, args, kwargs or {}, result := operator(*args, **kwargs or {})))
        return result


class OperatorRecorder:
    def __init__(self):
        self.recordings = self.replays = 0

    def record(self, step):
        step()
        # transformers asks this before it looks at a tensor's values.
        with mock.patch("torch.cuda.is_current_stream_capturing", lambda: True), _Tape() as tape:
            outputs = step()
        self.recordings += 1

        def replay():
            self.replays += 1
            for operator, args, kwargs, result in tape.calls:
                for then, now in zip(*map(pytree.tree_leaves, (result, operator(*args, **kwargs))), strict=True):
                    if isinstance(then, torch.Tensor) and then.data_ptr() != now.data_ptr():
                        then.copy_(now)
            return outputs

        return replay

    def forget(self):
        pass

    def close(self):
        pass


def replay_steps(monkeypatch):
    """Have torch's decoders in this process replay their steps, as they do on CUDA."""
    recorder = OperatorRecorder()
    monkeypatch.setattr("pipeline.engines.torch.decoder.recorder_for", lambda device: recorder)
    return recorder
