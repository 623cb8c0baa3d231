"""What the load stage produces: a description of a model, light enough to pass between processes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar, cast

from numpy.typing import NDArray

from pipeline.models.processing import Processing

T = TypeVar("T")
Arrays = dict[str, NDArray[Any]]
Shape = tuple[int | str, ...]

BATCH = "batch"
SEQUENCE = "sequence"
DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", *DECODER_INPUTS)
#: In `Model.corrections`: a classifier whose config has no pad id, and which reads each row's last token.
NO_PAD_ID = "no pad id"
#: In `Model.corrections`: a trusted model that runs as transformers' class, and not as the one in its auto_map.
OWN_CLASS = "class of transformers"


class Format(StrEnum):
    ONNX = "onnx"
    PT2 = "pt2"
    TORCHSCRIPT = "torchscript"
    TRANSFORMERS = "transformers"
    PYTHON = "python"
    PICKLE = "pickle"
    GGUF = "gguf"
    #: The ggml file of whisper.cpp.
    WHISPER = "whisper"
    #: Folders that a build makes for the engine of that name.
    CTRANSLATE2 = "ctranslate2"
    GENAI = "onnxruntime_genai"
    MLX = "mlx"
    #: A folder from `pipeline export`, before the load stage has read it.
    FROZEN = "frozen"
    #: No model at all: only a server has it.
    NONE = "none"


class Part(StrEnum):
    """What a task reads of a transformers model, where that is less than the model computes."""

    #: One vector for an image, or for a text: one side of a model such as CLIP.
    IMAGE = "image"
    TEXT = "text"
    #: A detector's scores and boxes.
    BOXES = "boxes"


TORCH_FORMATS = frozenset({Format.PT2, Format.TORCHSCRIPT, Format.TRANSFORMERS, Format.PYTHON, Format.PICKLE})


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. An axis is a size, or a name where it varies. None means the model does not say."""

    name: str
    dtype: str | None = None
    shape: Shape | None = None
    #: For indices such as token ids: values lie in [0, value_limit).
    value_limit: int | None = None
    #: The longest sequence that the model has positions for.
    max_length: int | None = None
    #: Whether `value_limit` is the size of one table among several, and perhaps not the one that this input indexes.
    limit_is_a_guess: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))

    def __str__(self) -> str:
        axes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name}: {self.dtype or 'any'}[{axes}]"

    @property
    def fixed_batch(self) -> int | None:
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else None


@dataclass(frozen=True)
class Factory:
    """How to make a torch module again, with the same weights, in another process."""

    path: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    seed: int = 0


@dataclass(frozen=True)
class FrozenFacts:
    """What stands in for the weights, the cache and the libraries that an exported model goes without."""

    folder: Path
    #: What was once worked out from the source, such as its tokenizer, by name.
    findings: dict[str, Any]
    #: Whether a cell may name a file. If not, it holds the file's bytes.
    takes_paths: bool = True


@dataclass(frozen=True)
class Model:
    format: Format
    #: The file or folder that an engine opens.
    path: Path
    sha256: str
    name: str
    files: tuple[Path, ...] = ()
    inputs: tuple[TensorSpec, ...] = ()
    #: Arguments of a module's `forward` that default to None, and are fed only if the user has them.
    optional_inputs: tuple[str, ...] = ()
    precision: str = "fp32"
    #: The number of weights.
    weights: int = 0
    source: str = "files"
    revision: str | None = None
    trust: bool = False
    factory: Factory | None = None
    #: The folder with the tokenizer, image settings and labels, if there is one.
    assets: Path | None = None
    #: For a converted model, the folder with the sentence-transformers files of the model it came from.
    origin: Path | None = None
    #: Whether to load a transformers model without its head, to read hidden states.
    headless: bool = False
    part: Part | None = None
    #: Whether a text task has token_type_ids for a transformers model whose config does not ask for them.
    offers_types: bool = False
    #: How the loaded module differs from the first release's, whose exports and saved rows then do not serve.
    corrections: tuple[str, ...] = ()
    #: The files that match the task's `files`, by their names.
    task_files: Mapping[str, Path] = field(default_factory=dict, hash=False)
    #: Set for the source of an exported build. It is already as its task needs it, and has no weights to load.
    frozen: FrozenFacts | None = field(default=None, repr=False, compare=False)
    #: What an engine runs with it. An ONNX file holds that already.
    processing: Processing | None = field(default=None, repr=False, compare=False)

    @property
    def fed_inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs of an engine's session: with `processing`, pixels may be bytes."""
        if not (scaling := self.processing and self.processing.scaling):
            return self.inputs
        as_bytes = {"name": scaling.bytes_input, "dtype": "uint8"}
        return tuple(replace(spec, **as_bytes) if spec.name == scaling.input else spec for spec in self.inputs)  # type: ignore[arg-type]

    @property
    def takes_paths(self) -> bool:
        return not self.frozen or self.frozen.takes_paths

    def finding(self, name: str, find: Callable[[], T]) -> T:
        """What `find` works out from the source. An export notes it, and carries it from then on."""
        if not self.frozen:
            return find()
        if name not in self.frozen.findings:
            self.frozen.findings[name] = find()
        return cast(T, self.frozen.findings[name])
