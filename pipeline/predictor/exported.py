"""An exported model in a run: its task and settings are the defaults, and its build is the only one."""

from dataclasses import asdict, fields, replace
from typing import Any, cast

from pipeline.build.build import Build
from pipeline.cache.store import cached_fact, key_of
from pipeline.config.bundled import bundled_options, task_keys
from pipeline.config.endpoint import is_endpoint
from pipeline.config.old_names import SHARED_OPTIONS
from pipeline.config.rules import typed_values
from pipeline.config.schema import ParityConfig
from pipeline.config.targets import instantiate
from pipeline.data.listing import Wants
from pipeline.data.rows import as_names
from pipeline.devices.cpu import usable_cores
from pipeline.engines.choice import DeviceRequest
from pipeline.engines.onnxruntime.providers import to_dispatches
from pipeline.engines.table import engines_for
from pipeline.errors import RequestError, UnsupportedError
from pipeline.frozen.answers import check_answers, machine_here
from pipeline.frozen.manifest import check_files, read_manifest
from pipeline.frozen.stored import StoredBuild
from pipeline.models.model import Model
from pipeline.predictor.context import RunContext
from pipeline.predictor.request import task_for

#: The keys of `data` that belong to the model, and those that choose among the data's columns.
OF_THE_MODEL, OF_COLUMNS = ("shapes", "dtypes", "gaps_as_nan"), ("column", "inputs", "group")


def exported_wants(found: Model) -> Wants:
    return StoredBuild.read(found.path).task_class.wants()


def exported_task(context: RunContext, found: Model) -> tuple[Any, Model]:
    """The task and the source of the export that a source has `found`. The context takes on its settings."""
    check_files(found.path)
    stored, config = StoredBuild.read(found.path), context.config
    if config.model.get("assets"):
        raise _fixed(found, "model.assets", "its own tokenizer and settings")
    task: Any = stored.make_task(_task_changes(context, stored, found))
    context.wants = task.wants()
    if is_endpoint(config.engine):
        # The export is the local model that a server is held to.
        own, task = task, task_for(context)
        task.asked, task.follows_the_model = own, False
    elif stored.batch_size and config.batch_size == "auto" and not context.job.exact_batches:
        config["batch_size"] = stored.batch_size
    if not config.seed and not _is_given(context, "seed"):
        config["seed"] = stored.seed
    _take_data_settings(context, stored)
    return task, replace(stored.model, name=found.name, source=found.source, revision=found.revision)


def exported_build(context: RunContext, index: int | None = None) -> Build:
    """The export's build, once the request is known to be for it and its examples have passed here."""
    model, config = context.model, context.config
    assert model.frozen
    stored = StoredBuild.read(model.frozen.folder)
    target, request = stored.build.target, DeviceRequest(**config.device)
    context.record.device.update(requested=str(request))
    _check_engine(context, stored)
    if config.precision not in ("auto", target.precision):
        raise _fixed(model, f"precision={config.precision}", f"precision={target.precision}")
    is_free = (request.type, request.index) == ("auto", 0)
    is_met = target.device.type in (device.type for device in request.candidates())
    if not is_free and (not is_met or (stored.build.engine.providers and request.index != target.device.index)):
        raise _fixed(model, f"device={request}", f"device={target.device}")
    for key, limit in config.parity.items():
        if limit not in (getattr(ParityConfig, key), own := getattr(stored.limits, key)):
            raise _fixed(model, f"parity.{key}={limit}", f"parity.{key}={own}")
    index = index or (None if is_free else request.index)
    build = stored.build_here(context.number("threads") or usable_cores(), index)

    def check() -> None:
        with build.open() as graph:
            check_answers(stored, build, stored.own_task()[0], graph)

    cached_fact(key_of("examples", read_manifest(model.frozen.folder)["files"], machine_here(stored, build)), check)
    return replace(build, cache_hit=True)


def exported_reference(model: Model) -> dict[str, Any]:
    """The reference check's verdict from before the export. It needs the source's weights, so it cannot run again."""
    assert model.frozen
    return cast(dict[str, Any], read_manifest(model.frozen.folder)["gate"].get("reference", {"checked": False}))


def _task_changes(context: RunContext, stored: StoredBuild, found: Model) -> dict[str, Any]:
    settings = dict(context.config.task)
    asked = bundled_options("task").get(target := settings.pop("_target_"), target)
    if asked not in ("auto", stored.task):
        raise _fixed(found, f"task={asked}", f"task={stored.task}")
    defaults = {option.name: option.default for option in fields(stored.task_class)} if asked != "auto" else {}  # type: ignore[arg-type]
    changes = {key: v for key, v in settings.items() if v != defaults.get(key) or _is_given(context, f"task.{key}")}
    for key in changes.keys() - task_keys()[stored.task]:
        if changes.pop(key) not in (None, SHARED_OPTIONS.get(key)):
            raise RequestError(f"task.{key} does not apply to the task {stored.task}. Remove it.")
    # These are part of the build.
    if "encoder_s" in changes and changes["encoder_s"] != (own := stored.options["encoder_s"]):
        raise _fixed(found, f"task.encoder_s={changes['encoder_s']}", f"task.encoder_s={own or 'null'}")
    changes = typed_values(stored.task_class, changes, "task.")
    if (context_length := stored.build.limits().get("context")) and (changes.get("max_length") or 0) > context_length:
        raise _fixed(found, f"task.max_length={changes['max_length']}", f"a context of {context_length:,} tokens")
    return changes


def _take_data_settings(context: RunContext, stored: StoredBuild) -> None:
    """The export's columns are the defaults only for data that has them."""
    given, data = context.config.data, context.data
    own = asdict(stored.rows_config if data else stored.data)
    taken = {key: own[key] for key in OF_THE_MODEL}
    for key in OF_COLUMNS:
        names = [n for each in own[key].values() for n in as_names(each)] if key == "inputs" else as_names(own[key])
        is_chosen = key != "group" and (given.column or given.inputs or context.config.task.get("template"))
        if not is_chosen and (data is None or all(map(data.find_column, names))):
            taken[key] = own[key]
    taken = {key: value for key, value in taken.items() if value and given[key] in (None, {})}
    given.update(taken)
    if data:
        data.config = replace(data.config, **taken)


def _check_engine(context: RunContext, stored: StoredBuild) -> None:
    config, own = context.config, stored.build.engine
    engines = engines_for(instantiate(config.engine, "engine"))
    if (engine := next((each for each in engines if type(each) is type(own)), None)) is None:
        raise _fixed(context.model, f"engine={engines[0].name}", f"engine={own.name}")
    for key, value in {**engine.options, **config.engine_options.get(own.name, {})}.items():
        if own.options.get(key) != value:
            raise _fixed(context.model, f"engine.options.{key}={value}", f"the engine options {dict(own.options)}")
    if engine.providers and to_dispatches(engine.providers) != list(own.providers):
        raise _fixed(context.model, "engine.providers", "its own")
    if engine.strict and (operators := stored.build.operators):
        operators.enforce(context.model.name, stored.build.target.device, strict=True)


def _is_given(context: RunContext, key: str) -> bool:
    """Whether the command line sets the key, which its value cannot show if that is the default."""
    return any(override.lstrip("+").partition("=")[0] == key for override in context.record.overrides)


def _fixed(model: Model, asked: str, own: str) -> UnsupportedError:
    return UnsupportedError(
        f"{model.name} was exported with {own}, so {asked} cannot be obeyed. Remove it, or export a run that has it."
    )
