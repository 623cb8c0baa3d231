"""The distributions that opening a frozen build and predicting with it import."""

from collections.abc import Iterator
from importlib.metadata import distributions

import numpy as np

from pipeline.devices.device import DeviceType
from pipeline.frozen.stored import StoredBuild
from pipeline.generation.vocabulary import PythonVocabulary, TransformersVocabulary
from pipeline.models.model import Format
from pipeline.models.side_files import asset_names, names_in
from pipeline.models.timm_config import timm_settings
from pipeline.tasks.pixels import ByTransformers
from pipeline.tasks.tokenizer import TokenizerFacts

ALWAYS = ("filelock", "numpy", "platformdirs", "pyarrow", "pyyaml")
OF_ENGINES = {
    "onnxruntime": ("onnxruntime",),
    "piper": ("onnxruntime",),
    "openvino": ("openvino",),
    "torch": ("torch", "safetensors"),
    "torch_compile": ("torch", "safetensors"),
    "xla": ("torch", "safetensors", "jax", "torchax"),
    "onnxruntime_genai": ("onnxruntime-genai", "onnxruntime"),
    "ggml": ("llama-cpp-python",),
    "mlx": ("mlx", "mlx-lm"),
    "ctranslate2": ("ctranslate2",),
    "whisper": ("pywhispercpp",),
}
#: What takes a package's place on CUDA.
ON_CUDA = {"onnxruntime": "onnxruntime-gpu", "onnxruntime-genai": "onnxruntime-genai-cuda"}
#: Plug-ins that a package finds by itself, and that are named where they are installed.
PLUG_INS = {
    ("mlx", DeviceType.CPU): ("mlx-cpu",),
    ("jax", DeviceType.TPU): ("libtpu",),
    ("jax", DeviceType.CUDA): ("jax-cuda12-plugin", "jax-cuda13-plugin"),
    ("onnxruntime", DeviceType.VULKAN): ("onnxruntime-ep-webgpu",),
}


def packages_of(stored: StoredBuild) -> list[str]:
    found, device = {*ALWAYS, *_of_build(stored), *_of_task(stored)}, stored.build.target.device.type
    found |= {name for package in found for name in PLUG_INS.get((package, device), ()) if _is_installed(name)}
    if device is DeviceType.CUDA:
        found = {"nvidia-ml-py", *(ON_CUDA.get(name, name) for name in found)}
    return sorted(found)


def _of_build(stored: StoredBuild) -> Iterator[str]:
    build = stored.build
    yield from OF_ENGINES[build.engine.name]
    if build.model.format is Format.TRANSFORMERS:
        yield "transformers"
        yield from ("timm", "torchvision") if timm_settings(build.model.path) else ()
    if any(spec.dtype and spec.dtype not in np.sctypeDict for spec in build.inputs):
        yield "ml-dtypes"


def _of_task(stored: StoredBuild) -> Iterator[str]:
    model = stored.model
    assert model.frozen
    for finding in model.frozen.findings.values():
        if getattr(finding, "chat_template", None):
            yield "jinja2"
        if isinstance(finding, TokenizerFacts | TransformersVocabulary):
            yield "tokenizers"
        elif isinstance(finding, PythonVocabulary):
            yield "transformers"
            yield from filter(_is_installed, ("sentencepiece", "sacremoses"))
        elif isinstance(finding, ByTransformers):
            yield from ("timm", "torch", "torchvision") if timm_settings(finding.folder) else ()
            yield "transformers"
    yield from {"images": ["pillow"], "audio": ["av", "rapidfuzz"]}.get(stored.task_class.wants() or "", ())
    if stored.options.get("json_schema"):
        yield "llguidance"
    if stored.task == "speak" and model.frozen.findings["voice"].language:
        yield "piper-tts"
    home = model.origin or model.assets
    if home and any("/" in name and not name.endswith(".json") for name in asset_names(names_in(home))):
        # The weights of sentence-transformers' steps after the pooling.
        yield from ("safetensors", "ml-dtypes")


def _is_installed(name: str) -> bool:
    return any(distributions(name=name))
