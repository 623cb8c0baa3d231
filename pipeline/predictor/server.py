"""The stages' part in `engine=endpoint`: what cannot be asked of a server, a first request, and an honest record."""

import logging
from dataclasses import replace
from typing import Any, cast

import numpy as np

from pipeline.build.endpoint import EndpointBuild, EndpointGraph
from pipeline.config.endpoint import NO_MODEL, is_loopback
from pipeline.engines.base import UNKNOWN, Engine
from pipeline.engines.endpoint.engine import EndpointEngine
from pipeline.engines.endpoint.failures import EndpointError, Fault
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.model import Arrays
from pipeline.predictor.context import RunContext
from pipeline.predictor.server_gate import compare_with_model
from pipeline.records.run import Section
from pipeline.tasks.base import RowError
from pipeline.tasks.endpoint import EndpointTask, ServerError
from pipeline.tasks.endpoint_choice import EndpointChoice
from pipeline.tasks.endpoint_rows import EndpointRows

log = logging.getLogger(__name__)

NOT_CHECKED = "no local model was named to compare them with"


def server_task(context: RunContext, asked: Any, engine: Engine) -> EndpointChoice:
    config = context.config
    if config.device.type != "auto" or config.device.index:
        raise UnsupportedError("endpoint cannot choose the server's device, or tell what it is. Use device=auto.")
    for key in (key for key in ("precision", "threads") if config[key] != "auto"):
        raise UnsupportedError(f"endpoint cannot set the server's {key}, or tell what it is. Use {key}=auto.")
    for key in (key for key in ("shapes", "dtypes") if config.data[key]):
        raise UnsupportedError(f"data.{key} describes tensors, and a server is sent rows. Remove it.")
    if config.job.get("executor") == "ray":
        raise UnsupportedError("endpoint does its work on the server. Remove job.executor=ray, and raise streams.")
    if config.job.get("profile"):
        raise UnsupportedError("endpoint has no profiler. Remove job.profile.")
    return EndpointChoice(asked, cast(EndpointEngine, engine).server, config.model._target_ != NO_MODEL)


def meet_server(context: RunContext) -> None:
    """Ask the server for one row, pass it through the gate, and record what is known of it."""
    build, task = cast(EndpointBuild, context.build), cast(EndpointTask, context.prepared_task)
    record, url = context.record, build.options.url_for(build.protocol)
    record.device.update(resolved=UNKNOWN, name=UNKNOWN, reason="a server does not say")
    record.engine.update(name=build.engine.name, version=UNKNOWN, reason=build.engine_reason, precision=UNKNOWN)
    record.engine.update(url=url, protocol=str(build.protocol), on_this_machine=is_loopback(url))
    with build.open() as graph:
        try:
            options = replace(build.options, model=graph.client.model)
        except EndpointError as error:
            raise ServerError(str(error)) from error
        task.known_good = _first_answer(context, task, graph)
        if retried := graph.client.retried:
            log.warning("The server's first answer took %d retries.", retried)
    record.engine.update({"served_model": options.model} if options.model else {})
    answer = task.known_good[1] if task.known_good else {}
    outline = {name: _outline(column.tolist()[0]) for name, column in answer.items()}
    context.build = replace(build, options=options, fingerprint=outline)
    if context.config.job.get("update") and build.engine.options.get("revision") is None:
        log.warning(
            "job.update computes every row, since the server's model may have changed. To reuse results, set "
            "engine.options.revision to a name that you change whenever the model does."
        )
    record.build.update(answers_checked=False)
    if task.has_model:
        record.build.update(parity=Section(compare_with_model(context)), answers_checked=True)
    else:
        record.build.update(reason=NOT_CHECKED)


def _first_answer(context: RunContext, task: EndpointTask, graph: EndpointGraph) -> tuple[Arrays, Arrays] | None:
    """The first row that the server answers. If it refuses them all, the fault is not in the rows."""
    # Only a caller's own rows will show which columns such a server takes.
    if context.job.rows_come_later and isinstance(task, EndpointRows) and not (context.data or task.has_model):
        return None
    rows, refusals, breakdowns = task.probe_rows(context.data), [], 0
    encoded = task.encode(rows)
    for position in (position for position in range(len(rows)) if position not in rows.problems):
        namings = task.namings if isinstance(task, EndpointRows) else [[]]
        for _ in namings:
            try:
                feeds = encoded.feeds(np.array([position]))
                return feeds, task.for_probe().infer(graph, feeds)
            except RowError as refusal:
                refusals.append(str(refusal).rstrip("."))
                # Each of these has waited through its retries.
                breakdowns += getattr(refusal.__cause__, "fault", None) is Fault.SERVER
                if breakdowns > len(namings):
                    raise ServerError(str(refusal)) from refusal
                namings.append(namings.pop(0))
    hint = " If it takes other columns, set data.column, or data.inputs.ITS_NAME=YOURS."
    cause = refusals[0] if refusals else rows.problems[0]
    kind = ServerError if breakdowns else RequestError
    raise kind(f"The server answers none of the first rows: {cause}.{hint * isinstance(task, EndpointRows)}")


def _outline(value: Any) -> Any:
    """Enough of an answer to tell most models apart, and too little for a server's rounding to move."""
    if isinstance(value, list) and len(value) > 1 and all(isinstance(each, float) for each in value):
        return [len(value), int(np.argmax(value)), int(np.argmin(value)), f"{np.linalg.norm(value):.2g}"]
    if isinstance(value, list | dict):
        return list(map(_outline, value.values() if isinstance(value, dict) else value))
    return f"{value:.2g}" if isinstance(value, float) else value
