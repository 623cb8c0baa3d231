"""The gate for a server: the same raw rows go to it and to the local model. A server may change, so none is cached."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pipeline.build.builder import GraphBuilder
from pipeline.build.endpoint_parity import Verdict, judge_columns, judge_replies, judge_transcripts
from pipeline.build.inputs import fixed_batch_of
from pipeline.config.schema import ParityConfig
from pipeline.data.rows import Rows
from pipeline.devices.cpu import usable_cores
from pipeline.engines.torch import TorchEngine
from pipeline.errors import RequestError, RunError, UnsupportedError
from pipeline.frozen.stored import StoredBuild
from pipeline.generation.vocabulary import vocabulary_of
from pipeline.models.model import TORCH_FORMATS
from pipeline.predictor.batches import ERROR, ROW, shown
from pipeline.predictor.context import RunContext
from pipeline.predictor.predictor import Predictor, answer_with
from pipeline.tasks.endpoint import EndpointTask
from pipeline.tasks.samples import TaskSamples

log = logging.getLogger(__name__)

#: A rate of agreement needs many rows. A reply or a transcript holds many tokens, and takes long.
ROWS = {"embed": 64, "embed_image": 16, "detect_objects": 32, "transcribe": 12, "generate": 16}
USUAL_ROWS = 200

Results = list[dict[str, Any]]


def compare_with_model(context: RunContext) -> dict[str, Any]:
    """The record's `build.parity`. Raises if the server's answers are not the model's."""
    model, limits = context.model, ParityConfig(**context.config.parity)
    if limits.max_perplexity_ratio is not None:
        raise UnsupportedError("A server gives no perplexity. Remove parity.max_perplexity_ratio.")
    task = cast(EndpointTask, context.prepared_task).for_gate(model, context.data)
    if task.local.is_seeded_by_row:
        raise UnsupportedError("Sampled replies cannot be compared. Remove task.temperature, or set model=none.")
    log.info("comparing the server's answers with those of %s", model.name)
    windows, origin = _rows(context, task)
    batching = task.batching(0, context.build.target.device, context.number("batch_size"), None)
    with Predictor(task, [context.build.open()], batching, skip_errors=True) as server:
        served = _results(server, windows)
    pairs = list(zip(_local_results(context, task, windows), served, strict=True))
    # A row that either side refuses is the job's to report.
    if not (answered := [pair for pair in pairs if not any(row.get(ERROR) for row in pair)]):
        cause = next(row[ERROR] for pair in pairs for row in pair if row.get(ERROR))
        raise RunError(f"No row was answered by both the server and {model.name}: {cause}.")
    refusals = [theirs[ERROR] for ours, theirs in pairs if theirs.get(ERROR) and not ours.get(ERROR)]
    if len(refusals) > len(answered):
        asked = len(refusals) + len(answered)
        raise RunError(f"The server refuses {len(refusals)} of {asked} rows that {model.name} answers: {refusals[0]}.")
    ours, theirs = (
        {name: [row[name] for row in side] for name in shown(list(side[0]))} for side in zip(*answered, strict=True)
    )
    if task.name not in ("generate", "transcribe"):
        verdict = judge_columns(ours, theirs, limits)
    elif not all(isinstance(text, str) for text in theirs.get("prediction", [None])):
        verdict = Verdict({}, "it gives no text as 'prediction'")
    elif task.name == "transcribe":
        verdict = judge_transcripts(ours, theirs, limits, origin)
    else:
        verdict = judge_replies(ours, theirs, limits, partial(vocabulary_of(model).encode, add_special=False))
        if not verdict.figures["prompts_counted"]:
            log.warning("The server does not count a prompt's tokens, so a wrong chat template may pass the gate.")
    if verdict.shortfall:
        raise RunError(
            f"The server differs from {model.name} on {len(answered)} {origin} rows: {verdict.shortfall}. "
            "To run it unchecked, set model=none."
        )
    return verdict.figures | {"rows": len(answered), "samples": origin}


def _rows(context: RunContext, task: EndpointTask) -> tuple[list[Rows], str]:
    """Rows of the data. Where those are too few to judge by, the task's own are added."""
    count, found = ROWS.get(task.name, USUAL_ROWS), dict[str, Rows]()
    if (data := context.data) and data.rows:
        samples = TaskSamples(task, data, None, None, None, 0, partial(answer_with, task))
        found |= {"data": rows} if len(rows := samples.first_usable(count)) else {}
    if (taken := sum(map(len, found.values()))) < count // 2:
        try:
            found["built-in"] = task.natural_rows().slice(0, count - taken)
        except RequestError:
            if not found:
                raise
    return list(found.values()), " and ".join(found)


def _local_results(context: RunContext, served: EndpointTask, windows: Sequence[Rows]) -> Results:
    """From the model as it is, on the CPU. An export has only its own build."""
    task, model = copy.copy(served.local), context.model
    if model.frozen:
        build = StoredBuild.read(model.frozen.folder).build_here(usable_cores())
    else:
        builder = GraphBuilder(TorchEngine() if model.format in TORCH_FORMATS else None).use_cpu()
        build = builder.with_graphs(task.kind, task.graphs(model)).build(model)
    build = task.for_build(build)
    batching = task.batching(model.weights, build.target.device, None, fixed_batch_of(build.inputs))
    with Predictor(task, [build.open()], batching, skip_errors=True) as predictor:
        return _results(predictor, windows)


def _results(predictor: Predictor, windows: Sequence[Rows]) -> Results:
    results = []
    for rows in windows:
        tables = predictor.stream([replace(rows, problems={})], "the gate's rows", lambda _: ())
        results += sorted((row for _, table in tables for row in table.to_pylist()), key=lambda row: row[ROW])
    return results
