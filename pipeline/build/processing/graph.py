"""A graph whose model runs with its task's pixel scaling and postprocessing."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.build.graph import CallSession, Graph
from pipeline.engines.base import Target
from pipeline.errors import ConversionError, RequestError
from pipeline.models.model import Arrays, Model
from pipeline.models.processing import ANSWER

#: Of a result's largest value. The order of a sum moves it by less, and so does TF32.
SAME_WITHIN = 1e-3
LESS_THAN_AN_INDEX = 0.5


class ProcessedGraph(Graph):
    """`run` gives the model's own outputs, as on any graph. `answer` fetches the formula's results alone."""

    def __init__(self, model: Model, open_plain: Callable[[], Graph] | None, *of_any_graph: Any) -> None:
        """`open_plain` opens the model as it came, for pixels that no bytes stand for."""
        super().__init__(*of_any_graph)
        assert model.processing
        self._processing = processing = model.processing
        self.scaling, self.postprocess_key = processing.scaling, processing.key
        self._fed_inputs = replace(model, inputs=self.inputs).fed_inputs
        self._outputs = tuple(spec for spec in self._outputs if spec.name in processing.own_outputs)
        self._open_plain, self._plain = open_plain, list[Graph]()

    def bind(self, feeds: Mapping[str, ArrayLike]) -> Callable[[], Arrays]:
        if (fed := self._exactly_in_bytes(feeds)) is not None:
            return self._fetching(fed, self._processing.own_outputs)
        if not self._open_plain:
            raise RequestError("This build takes images of 8 bits, scaled as its model's processor does. Give such.")
        self._plain = self._plain or [self._open_plain()]
        return self._plain[0].bind(feeds)

    def bind_answer(self, feeds: Mapping[str, ArrayLike]) -> Callable[[], Arrays]:
        return self._fetching(feeds, self._processing.answers or self._processing.own_outputs)

    def answer(self, feeds: Mapping[str, ArrayLike]) -> Arrays:
        results = self._explained(self.bind_answer(feeds), feeds)
        return {name.removeprefix(ANSWER): array for name, array in results.items()}

    def checking(self) -> Graph:
        target = Target(self.device, self.precision, self.threads)
        return Graph(CallSession(self._run_and_check), self.inputs, target, self.engine)

    def close(self) -> None:
        while self._plain:
            self._plain.pop().close()
        super().close()

    def _conformed(self, feeds: Mapping[str, ArrayLike], inputs: Any = None) -> Arrays:
        return super()._conformed(self.as_fed(feeds), self._fed_inputs)

    def _fetching(self, feeds: Mapping[str, ArrayLike], names: Sequence[str]) -> Callable[[], Arrays]:
        return functools.partial(self._open_session().fetch, self._conformed(feeds), names)

    def _exactly_in_bytes(self, feeds: Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike] | None:
        if not (scaling := self.scaling) or scaling.bytes_input in feeds:
            return feeds
        self._open_session()
        given = super()._conformed(feeds)
        fed = scaling.in_bytes(given)
        return fed if np.array_equal(scaling.scaled(fed[scaling.bytes_input]), given[scaling.input]) else None

    def _run_and_check(self, feeds: Arrays) -> Arrays:
        processing = self._processing
        outputs = self._fetching(feeds, [*processing.own_outputs, *processing.answers])()
        own = {name: outputs[name] for name in processing.own_outputs}
        with np.errstate(all="ignore"):
            expected = processing.formula.evaluate(feeds | own) if processing.formula else {}
        # The order of scores that hold NaN means nothing, and the task fails such a row.
        is_sound = np.logical_and.reduce([~np.isnan(array).any(axis=1) for array in expected.values()])
        for name, array in expected.items():
            wanted, got = array[is_sound], outputs[name]
            allowed = min(SAME_WITHIN * np.abs(wanted[np.isfinite(wanted)]).max(initial=0), LESS_THAN_AN_INDEX)
            if got.shape != array.shape or not np.allclose(got[is_sound], wanted, rtol=0, atol=allowed):
                raise ConversionError(f"Its '{name.removeprefix(ANSWER)}' is not what NumPy makes of the same outputs.")
        return own
