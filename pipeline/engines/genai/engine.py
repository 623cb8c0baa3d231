"""ONNX Runtime GenAI, on a graph from its own model builder."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from pipeline.devices.cpu import cpu_name
from pipeline.devices.device import Device, DeviceType
from pipeline.devices.nvidia import no_cuda_because, nvidia_gpu_name
from pipeline.engines.base import Target, TextEngine
from pipeline.engines.converters import converted, own_files, run_converter
from pipeline.engines.decoder import Decoder
from pipeline.engines.onnxruntime import OnnxRuntimeEngine
from pipeline.engines.onnxruntime.package import load_cuda_libraries
from pipeline.errors import UnavailableError, not_one_of
from pipeline.files import read_json, write_json
from pipeline.models.language import end_ids
from pipeline.models.model import Format, Model

#: The model builder's options for int8 and int4.
CHOICES: dict[str, Sequence[object]] = {
    "algo_config": ("default", "rtn", "k_quant", "rtn_last", "k_quant_last", "k_quant_mixed"),
    "block_size": (16, 32, 64, 128, 256),
    "accuracy_level": (1, 2, 3, 4),
}
# The builder's default rounds the output layer to 4 bits too, and barely passes the gate.
INT4_ALGORITHM = "k_quant_last"


class GenAiEngine(TextEngine):
    name = package = "onnxruntime_genai"
    extra = "genai"
    devices = (DeviceType.CPU, DeviceType.CUDA)
    option_names = tuple(CHOICES)

    def precisions(self, device: Device) -> Sequence[str]:
        return ("fp32", "int8", "int4") if device.type is DeviceType.CPU else ("fp32", "fp16", "bf16", "int8", "int4")

    def version(self) -> str:
        wheel = "onnxruntime-genai-cuda" if _has_cuda_wheel() else "onnxruntime-genai"
        return f"{importlib.metadata.version(wheel)} (onnxruntime {OnnxRuntimeEngine().version()})"

    def check_options(self) -> None:
        super().check_options()
        for key, value in self.options.items():
            if value not in CHOICES[key] or type(value) not in (int, str):
                raise not_one_of(f"engine.options.{key}", value, CHOICES[key])

    def probe(self, device: Device) -> str:
        if device.type is DeviceType.CPU:
            return cpu_name()
        if device.index:
            raise UnavailableError(
                f"onnxruntime_genai allocates on the first GPU whatever it is asked, so it cannot use {device}. "
                "Set CUDA_VISIBLE_DEVICES to that card alone, and use device=cuda."
            )
        if not _has_cuda_wheel():
            fix = "Install onnxruntime-genai-cuda in its place"
            raise UnavailableError(no_cuda_because("This onnxruntime-genai build has no CUDA", fix))
        OnnxRuntimeEngine().probe(device)
        return nvidia_gpu_name(device.index)

    def uses_tf32(self, target: Target) -> bool | None:
        return False

    def decoder_rank(self, device: Device) -> int:
        return 1

    def imports(self, model: Model) -> Sequence[str]:
        return ["pipeline.engines.genai.decoder"]

    def for_decoding(self, model: Model, target: Target) -> tuple[Model, bool]:
        # Without pruning, a prompt's every position goes through the output layer, where only the last is read.
        # A windowed cache overflows where the graph itself has no window.
        options: dict[str, object] = {"hf_token": False, "prune_lm_head": True, "windowed_kv_cache": False}
        if target.precision in ("int8", "int4"):
            options |= {"algo_config": INT4_ALGORITHM if target.precision == "int4" else "default", **self.options}
        how = ["-p", target.precision, "-e", target.device.type, "--extra_options"]
        how += [f"{key}={value}" for key, value in options.items()]

        def write(to: Path) -> None:
            with own_files(model) as source:
                command = ["-m", "onnxruntime_genai.models.builder", "-i", source, "-o", to, "-c", "scratch", *how]
                command.append(f"hf_remote={model.trust}")
                run_converter("ONNX Runtime GenAI's model builder", model, command, source.parent)
            # The runtime ends a row by itself, so it must agree with us on where.
            config = read_json(to / "genai_config.json")
            config["model"]["eos_token_id"] = end_ids(model.path) or config["model"]["eos_token_id"]
            write_json(to / "genai_config.json", config)

        return converted(model, Format.GENAI, target.precision, [self.version(), how], write)

    def keeps_the_window(self, model: Model) -> bool:
        import onnx

        nodes = onnx.load(model.path / "model.onnx", load_external_data=False).graph.node
        return any(each.name == "local_window_size" and each.i > 0 for node in nodes for each in node.attribute)

    def open_decoder(self, model: Model, target: Target) -> Decoder:
        from pipeline.engines.genai.decoder import GenAiDecoder

        if target.device.type is DeviceType.CUDA:
            load_cuda_libraries()
        return GenAiDecoder(model.path, target)


def _has_cuda_wheel() -> bool:
    return any(importlib.metadata.distributions(name="onnxruntime-genai-cuda"))
