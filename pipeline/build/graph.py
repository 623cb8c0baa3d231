"""A model that is ready to run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.build.inputs import InputHints, batch_size_of, numpy_dtype, synthetic_inputs
from pipeline.devices.device import Device
from pipeline.engines.base import Session, Target
from pipeline.engines.memory import ran_out_of_memory
from pipeline.engines.placement import Placement
from pipeline.errors import NoMemoryError, PipelineError, RequestError, RunError, brief, suggest
from pipeline.models.model import BATCH, Arrays, TensorSpec
from pipeline.models.processing import PixelScaling

if TYPE_CHECKING:
    from pipeline.generation.reply import Token
    from pipeline.generation.vocabulary import Prompt
    from pipeline.speech.transcript import Transcript
    from pipeline.speech.voice_audio import Speech


class Graph:
    #: The further graphs of a model that has several, by the names that its task gave them.
    parts: Mapping[str, "Graph"] = {}
    #: If it takes pixels as bytes too, how it scales them.
    scaling: PixelScaling | None = None
    #: If it has a task's postprocessing in it, the key of that.
    postprocess_key: str | None = None

    def __init__(
        self,
        session: Session,
        inputs: Sequence[TensorSpec],
        target: Target,
        engine: str,
        metadata: Any = None,
        operators: Placement | None = None,
        indices: Mapping[str, range] | None = None,
    ) -> None:
        """Wrap an open session. `indices` has the valid values of inputs that the engine would not check."""
        self._session: Session | None = session
        self._outputs = tuple(session.outputs)
        self.inputs = tuple(session.inputs or inputs)
        self.device: Device = target.device
        self.precision = target.precision
        self.threads = session.threads or target.threads
        #: On an accelerator, the kinds of operator that run there and on the CPU.
        self.operators = operators
        self.placement = dict(session.placement or (operators.counts(target.device) if operators else {}))
        self._indices = indices or {}
        self.engine = engine
        self.metadata = metadata

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.outputs_for(InputHints(sequence_length=8))

    def outputs_for(self, hints: InputHints) -> tuple[TensorSpec, ...]:
        """The outputs. A torch module declares none, so they are read off a run, and have the sizes of that run."""
        if not self._outputs:
            self.run(synthetic_inputs(self.inputs, hints, batch_size_of(self.inputs, hints, None), seed=0))
        return self._outputs

    @property
    def compile_s(self) -> float | None:
        """Seconds that the engine has spent compiling so far; None if it does not compile."""
        return self._session.compile_s if self._session else None

    def run(self, feeds: Mapping[str, ArrayLike]) -> Arrays:
        outputs = self._explained(self.bind(feeds), feeds)
        if not self._outputs:
            self._outputs = tuple(_observed_spec(name, value) for name, value in outputs.items())
        return outputs

    def answer(self, feeds: Mapping[str, ArrayLike]) -> Arrays:
        """The least that a task needs of a call: the results of the graph's postprocessing, if it has any."""
        return self.run(feeds)

    def as_fed(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        """The inputs as they cross to the device, where pixels may be the nearest bytes."""
        return self.scaling.in_bytes(dict(feeds)) if self.scaling else feeds

    def checking(self) -> "Graph":
        """This graph for a check. It leaves postprocessing to the task, and fails if its own gives other results."""
        return self

    def generate(
        self,
        prompt: "Prompt",
        max_new_tokens: int | None = None,
        *,
        chat: bool | None = None,
        system: str | None = None,
        **options: Any,
    ) -> "Iterator[Token]":
        """A language model's reply, token by token. The options are stop, temperature, top_k, top_p and seed."""
        raise RequestError("This graph runs tensors. To generate text, call for_generation() on its builder.")

    def transcribe(self, audio: Any, **options: Any) -> "Transcript":
        """Whisper's transcript of a file, of a file's bytes, or of mono floats at 16 kHz.

        The options are language, translate, timestamps and ignore_settings.
        """
        raise RequestError("This graph does not transcribe. For Whisper, call for_transcription() on its builder.")

    def speak(
        self, text: str, *, speaker: int | str | None = None, speed: float = 1, pause_s: float = 0, seed: int = 0
    ) -> "Speech":
        """A Piper voice's audio for the text. `pause_s` is silence to add between its sentences."""
        raise RequestError("This graph does not speak. Build a Piper voice with GraphBuilder(EngineType.PIPER).")

    def bind(self, feeds: Mapping[str, ArrayLike]) -> Callable[[], Arrays]:
        """Check `feeds` once, and return the engine's bare call on them, for timing."""
        return partial(self._open_session().run, self._conformed(feeds))

    def bind_answer(self, feeds: Mapping[str, ArrayLike]) -> Callable[[], Arrays]:
        """The same for `answer`."""
        return self.bind(feeds)

    def locate_operators(self, feeds: Mapping[str, ArrayLike]) -> Placement | None:
        """Ask the engine where a call on `feeds` runs."""
        return self._open_session().operators(self._conformed({spec.name: feeds[spec.name] for spec in self.inputs}))

    def device_bytes(self) -> int | None:
        return self._session.device_bytes() if self._session else None

    def close(self) -> None:
        for part in self.parts.values():
            part.close()
        if self._session is not None:
            self._session.close()
            self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_session(self) -> Session:
        if self._session is None:
            raise RequestError("This graph is closed. Build it again.")
        return self._session

    def _conformed(self, feeds: Mapping[str, ArrayLike], inputs: Sequence[TensorSpec] | None = None) -> Arrays:
        inputs = inputs or self.inputs
        if not isinstance(feeds, Mapping):
            raise RequestError(f"Give the inputs by name, as in {{'{inputs[0].name}': array}}.")
        names = [spec.name for spec in inputs]
        for name in feeds:
            if name not in names:
                raise RequestError(f"The model has no input '{name}'. {suggest(name, names)}")
        if missing := [str(spec) for spec in inputs if spec.name not in feeds]:
            raise RequestError(f"Inputs are missing: {'; '.join(missing)}.")
        arrays = {spec.name: conform(spec, feeds[spec.name]) for spec in inputs}
        for name, valid in self._indices.items():
            if (outside := (arrays[name] < valid.start) | (arrays[name] >= valid.stop)).any():
                value = arrays[name][outside].flat[0]
                raise RunError(f"'{name}' holds {value}, but the model's table has {valid.stop} rows.")
        return arrays

    def _explained(self, call: Callable[[], Arrays], feeds: Mapping[str, ArrayLike]) -> Arrays:
        try:
            return call()
        except PipelineError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(np.shape(value))}" for name, value in feeds.items())
            kind = NoMemoryError if ran_out_of_memory(error) else RunError
            raise kind(f"{self.engine} failed on {shapes}: {type(error).__name__}: {brief(error)}.") from error


class CallSession(Session):
    """A function as a session, for a graph whose calls are watched or altered."""

    def __init__(self, call: Callable[[Arrays], Arrays]) -> None:
        self._call = call

    def run(self, feeds: Arrays) -> Arrays:
        return self._call(feeds)


def total_compile_s(graphs: Sequence[Graph]) -> float | None:
    """Seconds spent compiling, with a session that streams share counted once."""
    spent = {id(graph._session or graph): graph.compile_s for graph in graphs if graph.compile_s is not None}
    return sum(spent.values()) if spent else None


def conform(spec: TensorSpec, value: ArrayLike, shown: TensorSpec | None = None) -> NDArray[Any]:
    """`value` with the input's type, in contiguous memory. A cast may round a float, but never alters an integer."""
    shown = shown or spec
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise RequestError(f"Got rows of unequal length, but the model takes {shown}. Pad them.") from error
    if spec.shape is not None and (
        array.ndim != len(spec.shape)
        or any(isinstance(axis, int) and axis != size for axis, size in zip(spec.shape, array.shape, strict=True))
    ):
        raise RequestError(f"Got shape {list(array.shape)}, but the model takes {shown}.")
    # A module that names no shape names no type either: integers may well be indices.
    if spec.shape is None and array.dtype.kind in "iub":
        return np.asarray(array, order="C")
    dtype = numpy_dtype(spec.dtype) if spec.dtype else array.dtype
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    if (array.dtype.kind in "OUS") != (dtype.kind == "O") or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise RequestError(f"Got {array.dtype.name} values, but the model takes {shown}.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, order="C")
    if dtype.kind in "iubf":
        lost = np.isinf(cast) & np.isfinite(array) if dtype.kind == "f" else cast != array
        if lost.any():
            raise RequestError(f"The value {array[lost].flat[0]} does not fit the model's input {shown}.")
    return cast


def _observed_spec(name: str, value: Any) -> TensorSpec:
    array = np.asarray(value)
    return TensorSpec(name, array.dtype.name, (BATCH, *array.shape[1:]) if array.ndim else ())
