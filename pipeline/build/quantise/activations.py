"""Run an altered copy of the float graph on some rows, to see what happens inside it."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from pipeline.build.build import Build
from pipeline.build.graph import CallSession, Graph
from pipeline.build.quantise.layers import save_graph
from pipeline.build.samples import Samples
from pipeline.cache.store import cache_folder
from pipeline.errors import RunError
from pipeline.models.model import Arrays

Call = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Probe:
    reference: Build
    samples: Samples
    batches: Sequence[Arrays]

    @contextmanager
    def opened(self, model: onnx.ModelProto) -> Iterator[Call]:
        """`model` is left without its weights."""
        reference = self.reference
        with tempfile.TemporaryDirectory(dir=cache_folder("builds")) as folder:
            save_graph(model, path := Path(folder, "probed.onnx"))
            with closing(reference.engine.open(replace(reference.model, path=path), reference.target)) as session:
                yield session.run

    def answers(self, call: Call) -> list[Arrays]:
        """The task's answers, with `call` as the model. A row that the source refuses is the job's to report."""
        reference, found = self.reference, []
        graph = Graph(CallSession(call), reference.inputs, reference.target, reference.engine.name)
        for feeds in self.batches:
            with suppress(RunError):
                found.append(self.samples.answer(graph, feeds))
        return found

    def summaries(
        self, model: onnx.ModelProto, names: Sequence[str], summary: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, list[np.ndarray]]:
        """For each named tensor, the `summary` of its values in each call."""
        found: dict[str, list[np.ndarray]] = {name: [] for name in names}
        (shown := onnx.ModelProto()).CopyFrom(model)
        own = [output.name for output in model.graph.output]
        further = (name for name in found if name not in own)
        shown.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in further)

        def watched(feeds: Arrays) -> Arrays:
            tensors = run(feeds)
            for name, values in found.items():
                values += [summary(tensors[name])] if tensors[name].size else []
            return {name: tensors[name] for name in own}

        with self.opened(shown) as run:
            self.answers(watched)
        return {name: values for name, values in found.items() if values and np.isfinite(values).all()}
