"""Modules made by the user's own Python."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from pipeline.config.targets import import_object
from pipeline.errors import RequestError, brief
from pipeline.models.model import Factory
from pipeline.models.sniff import FETCH_AGAIN, read_head
from pipeline.models.trust import load_pickle


def make_module(factory: Factory, trust: bool) -> torch.nn.Module:
    make = import_object(factory.path, "model.factory")
    with _seeded(factory.seed):
        module = make(**factory.kwargs)
    if not isinstance(module, torch.nn.Module):
        raise RequestError(f"{factory.path} returned a {type(module).__name__}. Return a torch.nn.Module.")
    if factory.weights:
        _load_weights(module, factory.weights, trust)
    return module


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _load_weights(module: torch.nn.Module, path: Path, trust: bool) -> None:
    is_safetensors = read_head(path)[8:9] == b"{"
    try:
        state: Any = load_file(path) if is_safetensors else load_pickle(path, trust)
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(f"Weight file {path} is truncated or damaged: {brief(error)}. {FETCH_AGAIN}") from error
    if isinstance(state, torch.nn.Module):
        state = state.state_dict()
    if not isinstance(state, Mapping):
        raise RequestError(f"{path} holds a {type(state).__name__}. Save module.state_dict() instead.")
    # Training checkpoints keep the weights beside the optimiser's state.
    state = next((state[key] for key in ("state_dict", "model_state_dict") if key in state), state)
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:400]
        raise RequestError(f"{path} does not fit the module: {detail} Check model.kwargs.") from error
    # safetensors stores tied weights once.
    own = module.state_dict()
    filled = {own[name].data_ptr() for name in state if name in own}
    missing = [name for name in missing if own[name].data_ptr() not in filled]
    if missing or unexpected:
        problems = {"Missing weights": missing, "Weights the module has no place for": unexpected}
        detail = " ".join(f"{label}: {', '.join(names[:6])}." for label, names in problems.items() if names)
        raise RequestError(f"{path} does not fit the module. {detail} Check model.factory and model.kwargs.")
