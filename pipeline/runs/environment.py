"""The machine and the software that a run had."""

import functools
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from pipeline.devices.cpu import cpu_flags, cpu_name, usable_cores
from pipeline.devices.nvidia import nvidia_gpus

PACKAGES = (
    "inference-pipeline",
    "hydra-core",
    "jax",
    "libtpu",
    "llama-cpp-python",
    "mlcommons-loadgen",
    "mlflow",
    "mlx",
    "mlx-lm",
    "numpy",
    "onnx",
    "onnxruntime",
    "onnxruntime-ep-webgpu",
    "onnxruntime-genai",
    "onnxruntime-genai-cuda",
    "onnxruntime-gpu",
    "onnxscript",
    "openvino",
    "ray",
    "tokenizers",
    "torch",
    "torchax",
    "transformers",
)


def describe_environment() -> dict[str, Any]:
    return {
        "cpu_model": cpu_name(),
        "cpu_flags": cpu_flags(),
        "usable_cores": usable_cores(),
        "memory_mb": psutil.virtual_memory().total // 2**20,
        "gpus": nvidia_gpus(),
        "os": platform.platform(),
        "python": platform.python_version(),
        "packages": _versions(),
        "working_dir": str(Path.cwd()),
        **_git_state(),
    }


def hardware_of(environment: Mapping[str, Any]) -> str:
    """Timings compare only where this is the same."""
    gpus = [gpu["name"] for gpu in environment.get("gpus", [])]
    return ", ".join([str(environment.get("cpu_model")), f"{environment.get('usable_cores')} cores", *gpus])


@functools.cache
def _versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def _git_state() -> dict[str, Any]:
    """Of the working folder, which is where the user's configs live. Untracked files, runs among them, are not dirt."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()

    try:
        return {"git_commit": git("rev-parse", "HEAD"), "git_dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return {}
