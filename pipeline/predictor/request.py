"""What a run asks for, as the objects that load and build it."""

from typing import Any

from pipeline.build.builder import GraphBuilder
from pipeline.build.inputs import InputHints
from pipeline.bundled import is_bundled
from pipeline.config.endpoint import NO_MODEL
from pipeline.config.targets import instantiate
from pipeline.engines.base import Engine
from pipeline.engines.choice import DeviceRequest
from pipeline.engines.table import engines_for
from pipeline.errors import RequestError, UnsupportedError
from pipeline.predictor.context import RunContext
from pipeline.tasks.base import RunFacts
from pipeline.tasks.table import make_task


def task_for(context: RunContext) -> Any:
    """The config's task. For a server, what chooses the task that talks to it."""
    task, engine = make_task(context.config.task), _engines(context)[0]
    if engine.is_remote:
        from pipeline.predictor.server import server_task

        return server_task(context, task, engine)
    if context.config.model._target_ == NO_MODEL:
        raise UnsupportedError("model=none is for engine=endpoint, where a server has the model. Name a model.")
    return task


def run_facts(context: RunContext) -> RunFacts:
    job = context.job
    return RunFacts(context.config, context.data, _engines(context), job.takes_any_graph, job.rows_come_later)


def builder_for(context: RunContext, hints: InputHints, **of_the_task: Any) -> GraphBuilder:
    config = context.config
    device = DeviceRequest(**config.device)
    context.record.device.update(requested=str(device))
    settings = {key: config[key] for key in ("threads", "precision", "parity")}
    settings |= {"shapes": hints.shapes, "dtypes": hints.dtypes, **of_the_task}
    return GraphBuilder(_engines(context)).with_config(settings).use_device(device)


def _engines(context: RunContext) -> list[Engine]:
    made = instantiate(context.config.engine, "engine")
    if not isinstance(made, Engine | list):
        raise RequestError(f"{context.config.engine._target_} is no engine. Derive it from pipeline.Engine.")
    engines, by_engine = engines_for(made), context.config.engine_options
    for engine in engines:
        engine.options = {**engine.options, **by_engine.get(engine.name, {})}
        if "url" in engine.options and is_bundled(type(engine)) and not engine.is_remote:
            raise RequestError("engine.options.url names a server. Add engine=endpoint, or remove it.")
    return engines
