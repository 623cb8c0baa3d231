"""The keys that `GraphBuilder.with_config` understands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Self

from pipeline.build.inputs import InputHints
from pipeline.config.rules import check_fields, rule
from pipeline.config.schema import PRECISIONS, THREAD_RULE, ParityConfig
from pipeline.errors import RequestError, nearest, suggest
from pipeline.models.processing import PixelScaling, Postprocess
from pipeline.speech.transcript import SpeechOptions

#: A caller's own key may well look like one of these, as `encoder` does.
COMMON_WORDS = ("encoder_s", "speech_options", "earlier_int8", "has_saved_rows")


@dataclass(frozen=True)
class BuildSettings:
    threads: int | str = field(default="auto", metadata=THREAD_RULE)
    precision: str = field(default="auto", metadata=rule(choices=PRECISIONS))
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    parity: Mapping[str, float] = field(default_factory=dict)
    #: Batches of real inputs to verify and calibrate on.
    samples: Sequence[Mapping[str, Any]] = ()
    #: For Whisper, the seconds that a short clip is padded to, in place of 30.
    encoder_s: int | None = field(default=None, metadata=rule(least=1, whole=True))
    #: For Whisper, what the gate transcribes `samples` with.
    speech_options: SpeechOptions | None = None
    #: For a language model, whether the gate also compares the answers to the samples, as it can for a list of choices.
    gates_answers: bool = False
    trust: bool = False
    model_name: str | None = None
    #: For an update, the `int8` note of the build that made the earlier results.
    earlier_int8: Any = None
    #: For a job that was interrupted, whether a given build made its saved rows.
    has_saved_rows: Callable[[Any], bool] | None = None
    #: The parts of a task that are to run with the model. They come from `with_processing`, and from no config.
    scaling: PixelScaling | None = None
    postprocess: Postprocess | None = None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Read the settings. Other keys are the caller's own metadata, unless they look like a slip for one of ours."""
        if is_dataclass(config) and not isinstance(config, type):
            config = asdict(config)
        if not isinstance(config, Mapping):
            raise RequestError(f"with_config takes a mapping or a dataclass, not a {type(config).__name__}.")
        known = [setting.name for setting in fields(cls) if setting.name not in ("scaling", "postprocess")]
        for key in config:
            if key not in known and (match := nearest(str(key), set(known) - {*COMMON_WORDS}, cutoff=0.85)):
                raise RequestError(f"Unknown setting '{key}'. Did you mean '{match}'?")
        given = {key: value for key, value in config.items() if key in known and value is not None}
        check_fields(cls, given)
        limits = [limit.name for limit in fields(ParityConfig)]
        for key in given.get("parity", {}):
            if key not in limits:
                raise RequestError(f"Unknown setting 'parity.{key}'. {suggest(key, limits)}")
        check_fields(ParityConfig, given.get("parity", {}), "parity.")
        return cls(**given)

    @property
    def hints(self) -> InputHints:
        return InputHints(self.shapes, self.dtypes)

    @property
    def limits(self) -> ParityConfig:
        return ParityConfig(**self.parity)
