"""Modules made by the user's own Python."""

import hashlib
import random
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.utils import get_object
from safetensors.torch import load_file

from pipeline.cache.digest import file_digest
from pipeline.cache.store import key_of
from pipeline.errors import RequestError, brief
from pipeline.models.model import Factory
from pipeline.models.sniff import FETCH_AGAIN, read_head
from pipeline.models.trust import load_pickle


def make_module(factory: Factory, trust: bool) -> torch.nn.Module:
    try:
        make = get_object(factory.path)
    except (ImportError, ValueError) as error:
        raise RequestError(
            f"Cannot import model.factory '{factory.path}': {brief(error.__cause__ or error)}. Give it as "
            "module.function, with the module installed, in the working folder or under --config-dir."
        ) from error
    with _seeded(factory.seed):
        module = make(**factory.kwargs)
    if not isinstance(module, torch.nn.Module):
        raise RequestError(f"{factory.path} returned a {type(module).__name__}. Return a torch.nn.Module.")
    if factory.weights:
        _load_weights(module, factory.weights, trust)
    return module


def fingerprint(module: torch.nn.Module) -> str:
    """A factory may read any file and import any code, so hash what it made rather than what was asked."""
    digest = hashlib.sha256(repr(module).encode())
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        digest.update(name.encode() + _tensor_bytes(tensor))
    for part in module.modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                digest.update(name.encode() + _tensor_bytes(value))
            elif _is_plain(value) and not name.startswith("_"):
                digest.update(f"{name}={value!r}".encode())
    return key_of(digest.hexdigest(), sorted(file_digest(file) for file in _source_files(module)))


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str)


def _source_files(module: torch.nn.Module) -> set[Path]:
    """The files that define the module's classes, and all imported code that is not an installed package."""
    installed = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib", "scripts")), str(Path(__file__).parents[1]))
    defining = {type(part).__module__ for part in module.modules()}
    files = {
        name: vars(loaded).get("__file__") for name, loaded in list(sys.modules.items()) if hasattr(loaded, "__dict__")
    }
    return {
        Path(file)
        for name, file in files.items()
        if isinstance(file, str) and (name in defining or not file.startswith(installed)) and Path(file).is_file()
        if not name.startswith(("_remote_module", "__main__"))
    }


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
