"""When `task=auto` gives a language model one forward pass, and does not generate."""

from typing import Any

from pipeline.build.kinds import DECODER, SEQ2SEQ
from pipeline.engines.base import Engine
from pipeline.engines.choice import DeviceRequest
from pipeline.errors import UnavailableError
from pipeline.models.model import Model
from pipeline.tasks.base import RunFacts


def why_one_forward_pass(run: RunFacts, model: Model) -> str | None:
    """What in the rest of the request shows that it is for one forward pass, if anything does."""
    config, data, engines = run.config, run.data, run.engines
    if not any(engine.formats for engine in engines):
        return None
    has_tensors = config.data.shapes or config.data.dtypes or config.data.inputs or config.task.get("outputs")
    if has_tensors or (data and ("input_ids" in data.schema.names or data.files[0].suffix.lower() in (".npy", ".npz"))):
        return "the inputs or outputs are given as tensors"
    if not run.job_takes_any_graph or config.job.get("profile"):
        return "this job is for tensors"
    kind = DECODER.for_model(model)
    if kind is SEQ2SEQ and not (data or run.rows_come_later):
        return "an encoder-decoder model generates only from data, or with task=generate"
    able = [engine for engine in engines if (engine.formats or kind.formats(engine)) and _fits(engine, config)]
    if any(map(kind.formats, able)):
        return None
    if not any(map(kind.formats, engines)):
        return f"{engines[0].name} does not generate"
    return "no engine here generates with these settings" if able else None


def _fits(engine: Engine, config: Any) -> bool:
    try:
        engine.require_installed()
    except UnavailableError:
        return False
    devices = [device for device in DeviceRequest(**config.device).candidates() if device.type in engine.devices]
    has_precision = any(config.precision in ("auto", *engine.precisions(device)) for device in devices)
    known = engine.option_names is None or set(engine.options) <= set(engine.option_names)
    return has_precision and known and (engine.takes_providers or not engine.providers)
