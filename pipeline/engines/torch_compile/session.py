"""A torch module that runs compiled, or not at all."""

import os
import threading
import time
import types
from typing import Any

import torch

from pipeline.cache.store import compiler_cache
from pipeline.engines.base import Target
from pipeline.engines.torch.cuda import CudaOptions
from pipeline.engines.torch.session import TorchSession
from pipeline.errors import ConversionError, brief
from pipeline.models.model import Model
from pipeline.models.torch_module import Tensors, TorchModule

# Compiling is not safe from two threads at once, and any call may compile.
_ONE_CALLER = threading.Lock()


def _forward(module: TorchModule, tensors: Tensors) -> Tensors:
    return module(tensors)


class CompiledSession(TorchSession):
    def __init__(self, model: Model, target: Target, mode: str, dynamic: bool, cuda: CudaOptions) -> None:
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir

        # torch's default is under /tmp, and it writes that into the variable as soon as it is imported.
        if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compiler_cache("inductor"))
        super().__init__(model, target, cuda)
        self._compile_s, self._graphs = 0.0, 0
        self._varying = {
            spec.name: [axis for axis, size in enumerate(spec.shape or ("batch",)) if isinstance(size, str) and dynamic]
            for spec in self._module.inputs
        }
        inductor = torch._TorchCompileInductorWrapper(mode, None, None)

        def backend(graph: Any, inputs: Any) -> Any:
            self._graphs += 1
            return inductor(graph, inputs)

        # torch counts recompilations by code object, so each session needs one of its own. With fullgraph,
        # a graph break or one recompilation too many raises, where it would quietly run eager.
        own = types.FunctionType(_forward.__code__.replace(), globals())
        self._compiled = torch.compile(own, backend=backend, fullgraph=True, dynamic=None if dynamic else False)

    @property
    def compile_s(self) -> float:  # type: ignore[override]
        return self._compile_s + (super().compile_s or 0)

    def _call(self, tensors: Tensors) -> Tensors:
        for name, axes in self._varying.items():
            for axis in axes:
                torch._dynamo.maybe_mark_dynamic(tensors[name], axis)
        with _ONE_CALLER:
            before, start = self._graphs, time.perf_counter()
            try:
                outputs: Tensors = self._compiled(self._module, tensors)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                raise ConversionError(
                    f"torch.compile cannot run this model without dropping to eager: {brief(error)}. Use engine=torch."
                ) from error
            if self._graphs != before:
                self._compile_s += time.perf_counter() - start
        if not self._graphs:
            raise ConversionError(
                "torch.compile ran the model eagerly. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE."
            )
        return outputs
