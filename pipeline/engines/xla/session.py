"""A torch module traced into JAX, and compiled for each shape."""

import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
import torchax
from torch.nn.utils import parametrize

from pipeline.cache.store import compiler_cache
from pipeline.engines.base import Session, Target
from pipeline.engines.buckets import Buckets, shapes_of
from pipeline.engines.placement import Placement
from pipeline.engines.torch.arrays import HALF_TYPES, recast, to_arrays, to_tensors
from pipeline.engines.torch.processing import TorchProcessing
from pipeline.errors import ConversionError, RunError, brief
from pipeline.models.model import Arrays, Model
from pipeline.models.torch_module import Tensors, TorchModule, load_module

# Tracing swaps the module's weights for stand-ins, and torchax has one state for the whole process.
_ONE_TRACE = threading.RLock()
NOT_WORK = ("constant", "return")


class _Traceable(torch.nn.Module):
    def __init__(self, module: TorchModule, dtype: torch.dtype | None, processing: TorchProcessing) -> None:
        super().__init__()
        # torchax cannot trace a weight that is worked out at each call, as wav2vec 2.0's weight norm is.
        for layer in list(filter(parametrize.is_parametrized, module.module.modules())):
            for name in list(layer.parametrizations):  # type: ignore[arg-type]
                parametrize.remove_parametrizations(layer, name)
        self.inner = module.module.to(dtype) if dtype else module.module
        self._call, self._dtype, self.processing = module, dtype, processing
        #: The outputs' names in their own order, since JAX sorts a mapping by its keys.
        self.names: list[str] = []

    def forward(self, tensors: Tensors) -> Tensors:
        tensors = self.processing.before(tensors)
        outputs = self._call(recast(tensors, self._dtype) if self._dtype else tensors)
        outputs = self.processing.after(tensors, recast(outputs, torch.float32) if self._dtype else outputs)
        self.names = list(outputs)
        return outputs


@dataclass(frozen=True)
class _Program:
    compiled: Any
    names: list[str]
    operators: list[str]


class XlaSession(Session):
    def __init__(self, model: Model, target: Target, device: Any, buckets: bool = True) -> None:
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(compiler_cache("xla")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        torch.set_num_threads(target.threads)
        module, self.device = load_module(model), device
        dtype = HALF_TYPES.get(target.precision) if target.precision != model.precision else None
        self._module = _Traceable(module, dtype, TorchProcessing(model.processing))
        with _ONE_TRACE, jax.default_device(device):
            weights, function = torchax.extract_jax(self._module)
        self._weights = jax.block_until_ready(jax.device_put(weights, device))
        self._jitted = jax.jit(lambda weights, feeds: function(weights, (feeds,)))
        # By default a TPU multiplies fp32 in bf16, and a GPU in TF32.
        self._products = "highest" if target.precision == "fp32" else "default"
        self._programs: dict[Any, _Program] = {}
        self._types: dict[str, np.dtype[Any]] = {}
        self._buckets = Buckets(model.fed_inputs, self._run_in_torch, target.precision) if buckets else None
        self.compile_s = 0.0

    def run(self, feeds: Arrays) -> Arrays:
        return self.fetch(feeds, None)

    def fetch(self, feeds: Arrays, names: Sequence[str] | None) -> Arrays:
        call = partial(self._run, names)
        return self._buckets.run(call, feeds) if self._buckets else call(feeds)

    def operators(self, feeds: Arrays) -> Placement:
        """The compiled program's operators. XLA has no CPU fallback: a program runs whole on its device."""
        self.run(feeds)
        program = next(iter(self._programs.values()))
        ran_on = {device for each in program.compiled.output_shardings.values() for device in each.device_set}
        if ran_on != {self.device}:
            raise RunError(f"XLA compiled the model for {', '.join(map(str, ran_on))}, not for {self.device}.")
        return Placement.of((), program.operators) if self.device.platform == "cpu" else Placement.of(program.operators)

    def device_bytes(self) -> int | None:
        return (self.device.memory_stats() or {}).get("peak_bytes_in_use")

    def close(self) -> None:
        for name in ("_module", "_weights", "_jitted"):
            vars(self).pop(name, None)
        self._programs, self._buckets = {}, None

    def _run(self, names: Sequence[str] | None, feeds: Arrays) -> Arrays:
        narrow = {name: _in_32_bits(name, array) for name, array in feeds.items()}
        program = self._programs.get(key := shapes_of(narrow)) or self._compile(key, feeds, narrow)
        # The call only queues the work. Reading each output waits for it.
        outputs = program.compiled(self._weights, narrow)
        return {name: np.array(outputs[name], self._types.get(name)) for name in names or program.names}

    def _compile(self, key: Any, feeds: Arrays, narrow: Arrays) -> _Program:
        with _ONE_TRACE:
            if key in self._programs:
                return self._programs[key]
            start = time.perf_counter()
            try:
                with jax.default_device(self.device), jax.default_matmul_precision(self._products), torch.no_grad():
                    lowered = self._jitted.lower(self._weights, narrow)
                    compiled = lowered.compile()
            except Exception as error:
                # If torch refuses these inputs too, the fault is theirs.
                self._run_in_torch(feeds)
                raise ConversionError(
                    f"xla cannot compile this model: {type(error).__name__}: {brief(error)}. It needs shapes and "
                    "branches that do not depend on a tensor's values. Use engine=torch."
                ) from error
            if not self._programs:
                self._types = self._types_in_torch(lowered.out_info, feeds)
            kinds = [kind for kind in re.findall(r"\bstablehlo\.(\w+)", lowered.as_text()) if kind not in NOT_WORK]
            self._programs[key] = _Program(compiled, self._module.names, kinds)
            self.compile_s = (self.compile_s or 0) + time.perf_counter() - start
            return self._programs[key]

    def _types_in_torch(self, outputs: Any, feeds: Arrays) -> dict[str, np.dtype[Any]]:
        """The types to give the outputs. JAX has narrowed every int64, and only torch knows which outputs were one."""
        if any(output.dtype == np.int32 for output in outputs.values()):
            return {name: array.dtype for name, array in self._run_in_torch(feeds).items()}
        return {name: np.dtype(np.float32) for name, output in outputs.items() if output.dtype.name == "bfloat16"}

    def _run_in_torch(self, feeds: Arrays) -> Arrays:
        with _ONE_TRACE, torch.no_grad():
            return to_arrays(self._module(to_tensors(feeds)))


def _in_32_bits(name: str, array: Any) -> Any:
    """The array with its integers narrowed and checked, since JAX would wrap a larger one silently."""
    if array.dtype.kind not in "iu" or array.itemsize < 8:
        return array
    narrow = array.astype(f"{array.dtype.kind}4")
    if (lost := narrow != array).any():
        raise RunError(f"xla has 32-bit integers, and '{name}' holds {array[lost].flat[0]}. Use engine=torch.")
    return narrow
