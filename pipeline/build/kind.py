"""How an engine runs a graph, and how its build is verified. The plain kind takes whole calls on tensors."""

from collections.abc import Callable, Collection

from pipeline.build.build import Build
from pipeline.build.convert import convert
from pipeline.build.samples import Samples
from pipeline.build.settings import BuildSettings
from pipeline.build.several import convert_several
from pipeline.devices.device import Device
from pipeline.engines.base import Engine, Target
from pipeline.models.model import TORCH_FORMATS, Format, Model


class GraphKind:
    """A graph that takes tensors and gives tensors. The gate compares the answers."""

    has_profiler = True
    #: What is said of an engine that opens no graph of this kind.
    lack = "runs no graph of tensors, which this task needs of {model}"

    def formats(self, engine: Engine) -> Collection[Format]:
        """The model formats from which `engine` can be given such a graph."""
        return {*engine.formats, *(TORCH_FORMATS if Format.ONNX in engine.formats else ())}

    def for_model(self, model: Model) -> "GraphKind":
        """The kind that does this one's work for `model`."""
        return self

    def takes(self, engine: Engine, model_format: Format) -> bool:
        return model_format in self.formats(engine)

    def in_order(self, engines: list[Engine], model: Model, device: Device) -> list[Engine]:
        """The engines as `auto` tries them. Raises if the model is no graph of this kind."""
        return engines

    def best_streams(self, engine: Engine, model: Model, target: Target) -> int:
        return engine.best_streams(model, target)

    def finish(self, build: Build, settings: BuildSettings, samples: Callable[[], Samples], has_data: bool) -> Build:
        """Convert the source that `build` names, and pass it through the gate."""
        return (convert_several if build.parts else convert)(build, settings, samples, has_data)
