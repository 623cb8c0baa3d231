"""The three bundled stages. A stage is any callable that takes the run's context."""

import logging

from pipeline.build.builder import GraphBuilder, prove_it_opens
from pipeline.config.targets import instantiate
from pipeline.devices.choice import DeviceRequest
from pipeline.devices.cpu import usable_cores
from pipeline.engines.base import Engine
from pipeline.engines.registry import engines_for
from pipeline.errors import RequestError
from pipeline.runs.context import RunContext

log = logging.getLogger(__name__)


def load(context: RunContext) -> None:
    # Refusals that need no model come first, so that nobody waits for a download to hear them.
    _builder(context).check()
    context.job.check(context)
    model = context.model = instantiate(context.config.model, "model").load()
    context.record.model.update(
        name=model.name, source=model.source, format=model.format, sha256=model.sha256, revision=model.revision
    )


def build(context: RunContext) -> None:
    built = context.build = _builder(context).build(context.model)
    record, target = context.record, built.target
    prove_it_opens(built)
    record.device.update(resolved=str(target.device), name=built.device.name, reason=built.device.reason)
    record.engine.update(
        name=built.engine.name,
        version=built.engine.version(),
        reason=built.engine_reason,
        precision=target.precision,
        threads=target.threads,
    )
    record.build.update(cache_hit=built.cache_hit)
    if built.parity:
        record.build.update(parity=built.parity.to_record())
    if target.threads > usable_cores():
        log.warning("%d threads compete for %d usable cores. Use threads=auto.", target.threads, usable_cores())


def execute(context: RunContext) -> None:
    context.job.run(context)


def _builder(context: RunContext) -> GraphBuilder:
    config = context.config
    device = DeviceRequest(**config.device)
    context.record.device.update(requested=str(device))
    settings = {
        "threads": config.threads,
        "precision": config.precision,
        "shapes": config.data.shapes,
        "dtypes": config.data.dtypes,
        "parity": config.parity,
    }
    return GraphBuilder(_engines(context)).with_config(settings).use_device(device)


def _engines(context: RunContext) -> list[Engine]:
    made = instantiate(context.config.engine, "engine")
    if not isinstance(made, Engine | list):
        raise RequestError(f"{context.config.engine._target_} is no engine. Derive it from pipeline.Engine.")
    engines, by_engine = engines_for(made), context.config.engine_options
    for engine in engines:
        engine.options = {**engine.options, **by_engine.get(engine.name, {})}
    return engines
