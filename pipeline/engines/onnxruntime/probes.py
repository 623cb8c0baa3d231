"""Prove that ONNX Runtime computes on a device. A provider can be listed, and even start, and compute nothing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.devices import vulkan
from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType, require_macos
from pipeline.devices.nvidia import no_cuda_because, nvidia_gpu_name
from pipeline.engines.onnxruntime.package import (
    SWITCH_TO_GPU,
    import_runtime,
    load_cuda_libraries,
    require_webgpu,
    wheel_clash,
)
from pipeline.engines.onnxruntime.providers import COREML, CUDA, TENSORRT, ExecutionProviderDispatch
from pipeline.errors import PipelineError, RunError, UnavailableError, brief
from pipeline.process.parent import quietly

Providers = Sequence[ExecutionProviderDispatch]
#: Opens a graph on a device, with these providers or the device's usual ones.
Start = Callable[[bytes, Device, Providers], Any]

PROBE_TIMEOUT_S = 60
#: The ONNX graph y = Relu(x) on float[1,2], as bytes, since an exported model goes without the onnx package.
RELU = bytes.fromhex(
    "08083a410a0e0a0178120179220452656c753a00120570726f62655a130a0178120e0a0c080112080a0208010a0208026213"
    "0a0179120e0a0c080112080a0208010a02080242040a001011"
)
NOT_FOR_A_PROBE = ("enable_cuda_graph", "trt_engine_cache", "trt_profile", "ModelCacheDirectory")


def probe(start: Start, device: Device, providers: Providers) -> str:
    if device.type is DeviceType.CPU:
        return cpu_name()
    if device.type is DeviceType.VULKAN:
        require_webgpu()
        return _probe_adapter(start, vulkan.adapter_at(device.index), device)
    return (_probe_cuda if device.type is DeviceType.CUDA else _probe_metal)(start, device, providers)


def _probe_cuda(start: Start, device: Device, providers: Providers) -> str:
    if CUDA not in import_runtime().get_available_providers():
        cause = no_cuda_because("This onnxruntime build has no CUDA provider", SWITCH_TO_GPU)
        raise UnavailableError(wheel_clash() or cause)
    if missing := load_cuda_libraries():
        raise UnavailableError(no_cuda_because(f"onnxruntime cannot load {', '.join(missing)}", SWITCH_TO_GPU))
    try:
        compute_on(start, device, providers)
    except Exception as error:
        cause = f"onnxruntime cannot open {device}: {brief(error)}"
        fix = "Check device.index and the CUDA libraries"
        fix += ", and that TensorRT 10's are in LD_LIBRARY_PATH" * any(each.name == TENSORRT for each in providers)
        raise UnavailableError(wheel_clash() or no_cuda_because(cause, fix)) from error
    return nvidia_gpu_name(device.index)


def _probe_metal(start: Start, device: Device, providers: Providers) -> str:
    require_macos()
    if device.index:
        raise UnavailableError(f"There is no {device}: CoreML chooses the GPU itself. Use device=metal.")
    if COREML not in import_runtime().get_available_providers():
        raise UnavailableError("This onnxruntime build has no CoreML provider. Use engine=torch.")
    try:
        compute_on(start, device, providers)
    except Exception as error:
        raise UnavailableError(f"onnxruntime cannot start CoreML: {brief(error)}. Use engine=torch.") from error
    return cpu_name()


@functools.cache
def _probe_adapter(start: Start, adapter: vulkan.Adapter, device: Device) -> str:
    """Probe the adapter in a child: a driver may crash, and this process stays free to take any adapter."""
    try:
        quietly(compute_on, start, device, (), timeout_s=PROBE_TIMEOUT_S)
    except (PipelineError, TimeoutError) as error:
        raise UnavailableError(
            f"onnxruntime cannot compute on {device} ({adapter.name}, {adapter.driver}): {brief(error)}. "
            "Update the driver, or choose another device.index."
        ) from error
    return adapter.name


def compute_on(start: Start, device: Device, providers: Providers) -> None:
    plain = [
        replace(each, options={key: v for key, v in each.options.items() if not key.startswith(NOT_FOR_A_PROBE)})
        for each in providers
    ]
    if start(RELU, device, plain).run(None, {"x": np.array([[-1, 2]], np.float32)})[0].tolist() != [[0, 2]]:
        raise RunError("it gives a wrong answer")
