"""ONNX Runtime's execution providers as checked values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from pipeline.devices.device import Device
from pipeline.errors import RequestError, suggest


@dataclass(frozen=True)
class ExecutionProviderDispatch:
    """A provider's name and options, spelt as ONNX Runtime takes them."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        if self.name == "CPUExecutionProvider":
            return Device.cpu()
        return Device.cuda(int(self.options.get("device_id", 0)))


@dataclass(frozen=True)
class ExecutionProvider:
    def build(self) -> ExecutionProviderDispatch:
        given = {key: value for key, value in asdict(self).items() if value is not None}
        options = {key: str(int(value) if isinstance(value, bool) else value) for key, value in given.items()}
        return ExecutionProviderDispatch(type(self).__name__, options)


@dataclass(frozen=True)
class CPUExecutionProvider(ExecutionProvider):
    pass


@dataclass(frozen=True)
class CUDAExecutionProvider(ExecutionProvider):
    device_id: int = 0
    #: In bytes.
    gpu_mem_limit: int | None = None
    arena_extend_strategy: str | None = None
    cudnn_conv_algo_search: str | None = None
    #: ONNX Runtime's own default is on, which is not fp32.
    use_tf32: bool = False

    def __post_init__(self) -> None:
        Device.cuda(self.device_id)
        if self.gpu_mem_limit is not None and not (type(self.gpu_mem_limit) is int and self.gpu_mem_limit > 0):
            raise RequestError(f"gpu_mem_limit is a positive number of bytes, not {self.gpu_mem_limit!r}.")
        choices = {
            "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
            "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
        }
        for key, allowed in choices.items():
            if (value := getattr(self, key)) not in (None, *allowed):
                raise RequestError(f"{key} cannot be '{value}'. {suggest(str(value), allowed)}")


_PROVIDERS = {provider.__name__: provider for provider in (CUDAExecutionProvider, CPUExecutionProvider)}


def to_dispatch(provider: Any) -> ExecutionProviderDispatch:
    """From a built or unbuilt provider, a name, or YAML's `{name: ..., option: value}`."""
    if isinstance(provider, ExecutionProviderDispatch):
        return provider
    if isinstance(provider, ExecutionProvider):
        return provider.build()
    options = dict(provider) if isinstance(provider, Mapping) else {"name": provider}
    name = str(options.pop("name", ""))
    if name not in _PROVIDERS:
        raise RequestError(f"Unknown execution provider '{name}'. {suggest(name, _PROVIDERS)}")
    known = [option.name for option in fields(_PROVIDERS[name])]
    for key in options:
        if key not in known:
            raise RequestError(f"{name} has no option '{key}'. {suggest(key, known)}")
    return _PROVIDERS[name](**options).build()
