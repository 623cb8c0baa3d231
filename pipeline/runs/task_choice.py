"""`task=auto` makes a language model generate, unless the rest of the request is for one forward pass."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pipeline.config.schema import GenerateConfig, TaskConfig
from pipeline.config.targets import import_object, instantiate
from pipeline.devices.choice import DeviceRequest
from pipeline.engines.base import Engine
from pipeline.errors import UnavailableError
from pipeline.jobs.benchmark import Benchmark
from pipeline.jobs.predict.job import Predict
from pipeline.models.language import is_language_model
from pipeline.models.model import Format, Model
from pipeline.runs.context import RunContext
from pipeline.runs.survey import NoJob
from pipeline.tasks.auto import AutoTask
from pipeline.tasks.base import Task
from pipeline.tasks.generate import Generate

log = logging.getLogger(__name__)


def make_task(settings: Mapping[str, Any]) -> Any:
    """A config that starts from `auto` and names another class brings the options of generation along, unset."""
    kind = import_object(settings["_target_"], "task._target_")
    if "max_new_tokens" in settings and not (isinstance(kind, type) and issubclass(kind, GenerateConfig)):
        shared, own = asdict(TaskConfig()), asdict(GenerateConfig())
        given = {key: value for key, value in settings.items() if value is not None or key not in own}
        settings = {key: value for key, value in shared.items() if key in settings} | given
    return instantiate(settings, "task")


def choose_task(task: Any, model: Model, context: RunContext, engines: Sequence[Engine]) -> tuple[Task, Model]:
    is_open = isinstance(task, AutoTask) and not task.generation_options()
    if is_open and model.format is not Format.GGUF and is_language_model(model) and (why := _why_not(context, engines)):
        log.warning("One forward pass is run, and no text generated: %s. To confirm that, set task=tensors.", why)
        chosen, model = task.for_model(model, may_generate=False)
    else:
        chosen, model = task.for_model(model)
    if isinstance(chosen, Generate):
        chosen.seed = context.config.seed
    return chosen, model


def _why_not(context: RunContext, engines: Sequence[Engine]) -> str | None:
    config, data = context.config, context.data
    if not any(engine.formats for engine in engines):
        return None
    has_tensors = config.data.shapes or config.data.dtypes or config.data.inputs or config.task.get("outputs")
    if has_tensors or (data and ("input_ids" in data.schema.names or data.files[0].suffix.lower() in (".npy", ".npz"))):
        return "the inputs or outputs are given as tensors"
    if not isinstance(context.job, Benchmark | Predict | NoJob) or config.job.get("profile"):
        return "this job is for tensors"
    able = [engine for engine in engines if _fits(engine, context)]
    if any(engine.text_formats for engine in able):
        return None
    if not any(engine.text_formats for engine in engines):
        return f"{engines[0].name} does not generate"
    return "no engine here generates with these settings" if able else None


def _fits(engine: Engine, context: RunContext) -> bool:
    try:
        engine.require_installed()
    except UnavailableError:
        return False
    devices = [
        device for device in DeviceRequest(**context.config.device).candidates() if device.type in engine.devices
    ]
    has_precision = any(context.config.precision in ("auto", *engine.precisions(device)) for device in devices)
    known = engine.option_names is None or set(engine.options) <= set(engine.option_names)
    return has_precision and known and (engine.takes_providers or not engine.providers)
