"""The three bundled stages. A stage is any callable that takes the run's context."""

import logging
import os
from dataclasses import asdict
from functools import partial
from typing import cast

from pipeline.build.build import Build
from pipeline.build.builder import prove_it_opens
from pipeline.build.inputs import InputHints
from pipeline.bundled import is_bundled
from pipeline.config.endpoint import is_endpoint
from pipeline.config.targets import instantiate
from pipeline.devices.cpu import usable_cores
from pipeline.devices.device import Device, DeviceType
from pipeline.devices.nvidia import TF32_OVERRIDE
from pipeline.files import user_path
from pipeline.jobs.base import Job
from pipeline.models.layout import ADAPTER_CONFIG
from pipeline.models.model import Format
from pipeline.models.own_code import keep_own_code
from pipeline.models.reader import with_optional_inputs, with_side_files, with_task_files
from pipeline.predictor.cards import on_all_cards
from pipeline.predictor.context import RunContext
from pipeline.predictor.exported import exported_build, exported_reference, exported_task
from pipeline.predictor.reference import check_reference
from pipeline.predictor.request import builder_for, run_facts, task_for
from pipeline.records.run import RunRecord, Section, sections
from pipeline.sources.base import Source
from pipeline.sources.python import TINY
from pipeline.tasks.base import check_group
from pipeline.tasks.screening import screen

log = logging.getLogger(__name__)


def load(context: RunContext) -> None:
    # Refusals that need no model come first, so that nobody waits for a download to hear them.
    task = task_for(context)
    builder_for(context, InputHints()).check()
    context.wants = task.wants()
    # Only a folder with both images and tables has to wait until the model shows its task.
    waits = task.follows_the_model and context.listing and context.listing.depends_on_task
    if not waits:
        _check_data_and_job(context)

    source = instantiate(context.config.model, "model")
    if isinstance(source, Source):
        # A model is refused for its adapter only if that file is fetched.
        source.task_files = (*task.files, ADAPTER_CONFIG)
        # Elsewhere the model's own config.json may not have the last word.
        if is_bundled(type(source)) and not waits and not context.config.model.get("assets"):
            source.screen = partial(screen, task, run_facts(context))
    model = source.load()
    if model.format is Format.FROZEN:
        task, model = exported_task(context, model)
    if assets := context.config.model.get("assets"):
        model = with_side_files(model, "assets", user_path(assets))
    context.wants = task.wants(model) if task.follows_the_model else context.wants
    if waits:
        _check_data_and_job(context)
    if data := context.data:
        data.require(context.wants)
    given = context.config.data
    columns = [name for name in data.schema.names if name != data.label_column] if data else []
    model = with_optional_inputs(model, {*given.inputs, *given.shapes, *columns})
    context.record.model.update(
        name=model.name, source=model.source, format=model.format, sha256=model.sha256, revision=model.revision
    )
    context.task, model = task.for_run(model, run_facts(context))
    check_group(context.task, given.group)
    context.model = with_task_files(model, context.task.files)
    context.record.model.update(name=context.model.name, sha256=context.model.sha256)
    # A caller's own process makes no run that could be compared.
    if context.model.factory and context.model.factory.path != TINY and not context.job.rows_come_later:
        keep_own_code(context.model.sha256)
    context.record.task.update(name=context.prepared_task.name if data else context.task.name)
    if digest := context.task.named_files_sha256():
        context.record.data.update(files_sha256=digest)
    context.job.check_task(context)


def build(context: RunContext, reference: bool = True) -> None:
    """Convert and gate the model. `reference` is whether to compare our columns with the reference library's."""
    task, model = context.task, context.model
    earlier = {"earlier_int8": context.job.earlier_int8(context), "has_saved_rows": context.job.saved_rows(context)}
    builder = builder_for(context, context.hints, **earlier, **task.build_settings())
    builder.with_samples(lambda: context.samples, context.data is not None)
    is_exported = model.frozen and not is_endpoint(context.config.engine)

    def build_on(device: Device) -> Build:
        return exported_build(context, device.index) if is_exported else builder.use_device(device).build(model)

    if is_exported:
        built = exported_build(context)
    else:
        builder.with_processing(*context.processing())
        built = builder.with_graphs(task.kind, task.graphs(model)).build(model)
    if not built.engine.is_remote:
        built = on_all_cards(context, built, build_on)
    context.build = built = task.for_build(built)
    if built.engine.is_remote:
        from pipeline.predictor.server import meet_server

        meet_server(context)
    else:
        _check_build(context, reference)
    context.job.get_ready(context)


def _check_build(context: RunContext, reference: bool) -> None:
    """Open the build, compare with the reference library, and record both."""
    record, built, target = context.record, context.build, context.build.target
    prove_it_opens(built)
    record.device.update(resolved=str(target.device), name=built.device.name, reason=built.device.reason)
    record.device.update({key: value for key, value in asdict(built.device.facts).items() if value is not None})
    record.device.update({"count": len(built.devices)} if built.other_devices else {})
    record.engine.update(name=built.engine.name, version=built.engine.version(), reason=built.engine_reason)
    record.engine.update(precision=target.precision, threads=target.threads, **built.limits())
    if built.operators:
        record.engine.update(operators=sections(asdict(built.operators)))
    if target.device.type is DeviceType.CUDA and (tf32 := built.engine.uses_tf32(target)) is not None:
        record.engine.update(tf32=tf32 and os.environ.get(TF32_OVERRIDE) != "0")
    if built.device.facts.software:
        log.warning("%s is a software adapter, so these timings say nothing about a GPU.", built.device.name)
    if built.is_accelerated and (reason := built.notes.get("processing", {}).get("reason")):
        log.warning("The task's processing runs on the host, which is slower. On %s: %s.", target.device, reason)
    record.build.update(sections(built.notes), cache_hit=built.cache_hit)
    checked = exported_reference(context.model) if context.model.frozen else check_reference(context, reference)
    record.build.update(reference=sections(checked))
    if verdict := built.verdict():
        record.build.update(parity=Section(verdict))
    if quality := built.quality:
        record.metrics.update(perplexity=quality.perplexity)
        record.metrics.update({} if quality.agreement is None else {"token_agreement": quality.agreement})
    if target.threads > usable_cores() and context.config.job.get("executor") != "ray":
        log.warning("%d threads compete for %d usable cores. Use threads=auto.", target.threads, usable_cores())


def execute(context: RunContext) -> None:
    try:
        cast(Job, context.job).run(context)
    finally:
        if "url" in context.record.engine:
            _drop_the_clients_figures(context.record)


def _drop_the_clients_figures(record: RunRecord) -> None:
    """A job measures its own process, which says nothing of a server."""
    for key in ("threads", "placement", "copies_timed"):
        record.engine.pop(key, None)
    for key in ("peak_rss_mb", "open_ms"):
        record.metrics.pop(key, None)


def _check_data_and_job(context: RunContext) -> None:
    if data := context.data:
        context.record.data.update(source="file", path=str(data.path), rows=data.rows, sha256=data.sha256)
    context.job.check(context)
