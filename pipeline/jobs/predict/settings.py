"""All but the rows that decides a job's saved results. An update keeps results only while these stay the same.

`Task.identity` and `Build.identity` will not do: they follow the data, and whatever the cache happens to hold.
"""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pipeline
from pipeline.build.build import Build
from pipeline.build.convert import FULL_PRECISIONS
from pipeline.bundled import is_bundled
from pipeline.cache.digest import as_values, file_digest, files_digest
from pipeline.cache.store import key_of
from pipeline.config.secrets import Secrets
from pipeline.config.targets import stage_order
from pipeline.models.model import TORCH_FORMATS
from pipeline.predictor.context import RunContext
from pipeline.tasks.base import Task
from pipeline.tasks.scoring import Scorer

Settings = Iterator[tuple[str, Any]]

UNSET, LONGEST, DIGITS = "unset", 60, 12
#: The folders of this package through which a row becomes a result.
ANSWERING_CODE = ("build", "data", "engines", "generation", "models", "predictor", "speech", "tasks")
#: What reads each kind of input, and what runs or exports a torch model.
READERS = {"tables": "tokenizers", "images": "pillow", "audio": "av"}
TORCH_LIBRARIES = ("torch", "transformers")
#: Attributes of the bundled tasks that describe the whole input. Each row's key covers its own share.
OF_THE_INPUT = ("images", "recordings", "corrected")
#: The results that were made within one of these limits are also within a looser one.
CEILINGS = ("data.max_pixels", "data.max_cell_bytes", "parity.max_perplexity_ratio", "parity.max_cer")
FLOORS = ("parity.min_cosine", "parity.min_agreement")


def deciding_settings(context: RunContext, task: Task, scorer: Scorer | None) -> dict[str, str]:
    """Short texts with no secret in them, by the names that a user knows. The likeliest causes come first."""
    model, build, secrets = context.model, context.build, Secrets.found_in(context.config)
    found = [
        ("model", f"{Path(model.name).name} ({key_of(model.sha256, model.corrections)[:DIGITS]})"),
        ("task", task.name),
        *_of_task(task),
        *_of_server(context),
        *_of_build(build),
        *_of_data(context, task),
        # Some scorers save a column of their own with each result.
        ("data.label", "set" if scorer and type(scorer).columns is not Scorer.columns else None),
        ("TF32", context.record.engine.get("tf32")),
        *_of_code(context, task),
        *_of_rounding(context),
    ]
    return {name: _shown(name, value, secrets) for name, value in found if value is not None}


def why_not_reusable(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """A clause about the first setting that differs, or None if the earlier results serve."""
    for name in {**now, **before}:
        was, is_now = before.get(name, UNSET), now.get(name, UNSET)
        if before.get(name) != now.get(name) and not _was_loosened(name, was, is_now):
            return f"{name} was {was}, and is {is_now}"
    return None


def _was_loosened(name: str, was: str, is_now: str) -> bool:
    try:
        rise = float(is_now) - float(was)
    except ValueError:
        return False
    return (name in CEILINGS and rise >= 0) or (name in FLOORS and rise <= 0)


def _of_task(task: Task) -> Settings:
    if type(task).identity is not Task.identity:
        values = {"identity()": task.identity()}
    elif is_bundled(type(task)) and is_dataclass(task):
        values = {option.name: getattr(task, option.name) for option in fields(task)}
    else:
        inherited = OF_THE_INPUT if any(map(_is_bundled_task, type(task).__mro__)) else ()
        values = {name: value for name, value in task.identity()[1].items() if name not in inherited}
    named = {f"task.{name}": value for name, value in values.items()}
    yield from (named | task.deciding_settings()).items()


def _of_server(context: RunContext) -> Settings:
    """A server's model can change under the same name, so only the user can say that it has not."""
    if (engine := context.build.engine).is_remote:
        is_vouched_for = engine.options.get("revision") is not None
        yield "the server's revision", None if is_vouched_for else f"unknown (run {context.record.id})"
        yield "the server's model", context.record.engine.get("served_model")


def _of_build(build: Build) -> Settings:
    engine = build.engine
    yield "engine", engine.name
    yield "precision", build.target.precision
    yield "device", None if engine.is_remote else str(build.target.device.type)
    yield f"the version of {engine.name}", engine.version()
    deciding = {name: value for name, value in engine.options.items() if name not in engine.incidental_options}
    yield from ((f"engine.options.{name}", value) for name, value in deciding.items())
    yield "engine.providers", list(engine.providers) or None
    if not is_bundled(type(engine)):
        others = vars(engine).keys() - {"options", "providers", "strict"}
        yield from ((f"engine.{name}", getattr(engine, name)) for name in sorted(others))
    yield from ((f"the build's {name}", value) for name, value in build.limits().items())


def _of_data(context: RunContext, task: Task) -> Settings:
    """The settings for reading a file are left out: they decide a row's content, and so its key."""
    data = context.config.data
    # For an input that the model leaves open, the first row decides the shape that all must have.
    yield "data.shapes", dict(context.hints.shapes) or None
    yield "data.dtypes", dict(data.dtypes) or None
    yield "data.gaps_as_nan", data.gaps_as_nan or None
    if task.wants() == "images" or not is_bundled(type(task)):
        yield "data.max_pixels", data.max_pixels
    if not is_bundled(type(task)):
        yield "data.max_cell_bytes", data.max_cell_bytes
        yield from ((f"data.{key}", data[key] or None) for key in ("column", "inputs", "group", "decimal"))


def _of_code(context: RunContext, task: Task) -> Settings:
    root = Path(pipeline.__file__).parent
    files = {str(file.relative_to(root)): file for name in ANSWERING_CODE for file in (root / name).rglob("*.py")}
    # A checkout's code changes far more often than its version.
    yield "the version of inference-pipeline", f"{_version('inference-pipeline')} ({files_digest(files)[:DIGITS]})"
    is_torch = context.model.format in TORCH_FORMATS
    readers = [library for kind, library in READERS.items() if task.wants() in (kind, None)]
    for library in (*readers, *TORCH_LIBRARIES * is_torch):
        yield f"the version of {library}", _version(library)
    for kind in (*type(task).__mro__, *type(context.build.engine).__mro__):
        if kind.__module__.partition(".")[0] not in ("pipeline", "abc", "builtins", "typing"):
            with suppress(TypeError, OSError):
                yield f"the code in {kind.__module__}", file_digest(Path(inspect.getfile(kind)))[:DIGITS]
    # A user's stage may have replaced the build with any other.
    if any(not is_bundled(stage["_target_"]) for stage in stage_order(context.config.stages).values()):
        yield "the build after your own stages", key_of(as_values(context.build.identity()))[:DIGITS]


def _of_rounding(context: RunContext) -> Settings:
    """Which layers int8 keeps in float, and its calibration, follow the rows. Any build that passed the gate serves."""
    if (build := context.build).target.precision not in FULL_PRECISIONS:
        yield from ((f"parity.{key}", limit) for key, limit in context.config.parity.items() if key != "max_error")
    if int8 := build.notes.get("int8"):
        yield "int8's recipe", int8["recipe"] + ", 7 bits" * int8["reduced_range"]


def _shown(name: str, value: Any, secrets: Secrets) -> str:
    """The value as a short text. If that leaves anything out, a digest of the whole follows."""
    key, plain = name.rpartition(".")[2], as_values(value)
    whole, masked = (_as_text(each) for each in (plain, secrets.mask_config({key: plain})[key]))
    if masked != whole:
        # A quick digest would let a short password be guessed.
        digest = hashlib.scrypt(whole.encode(errors="replace"), salt=name.encode(), n=2**14, r=8, p=1).hex()
    elif len(whole) > LONGEST:
        digest = key_of(whole)
    else:
        return whole
    return f"{masked[: LONGEST // 2]}... ({digest[:DIGITS]})"


def _as_text(value: Any) -> str:
    """Plain words stay bare. Any other text is quoted, so that "1" and 1 differ."""
    if isinstance(value, str) and value.isprintable() and value == value.strip() and value:
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    try:
        return json.dumps(value, default=_unlisted)
    except TypeError:
        # A mapping whose keys are tuples.
        return ascii(value)


def _unlisted(value: Any) -> Any:
    """A set's order differs from process to process."""
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


def _is_bundled_task(kind: type) -> bool:
    return kind is not Task and is_bundled(kind)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
