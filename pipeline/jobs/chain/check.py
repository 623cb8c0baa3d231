"""Check a whole chain before its first step runs. What is cheapest to find is looked for first, in every step."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pipeline.build.inputs import InputHints
from pipeline.bundled import is_bundled
from pipeline.config.bundled import bundled_options
from pipeline.config.endpoint import is_endpoint
from pipeline.config.steps import Step, in_step
from pipeline.config.targets import instantiate, instantiate_stage, stage_order
from pipeline.data.dataset import Dataset
from pipeline.errors import RequestError, without_warnings
from pipeline.files import user_path
from pipeline.jobs.chain.check_columns import ChainColumns, ExpectedData
from pipeline.models.language import config_of
from pipeline.models.layout import ADAPTER_CONFIG
from pipeline.models.model import Format
from pipeline.models.reader import with_optional_inputs, with_side_files, with_task_files
from pipeline.predictor.context import RunContext
from pipeline.predictor.exported import exported_task
from pipeline.predictor.request import builder_for, run_facts, task_for
from pipeline.records.run import RunRecord, sections
from pipeline.sources.base import Source
from pipeline.tasks.base import Task, check_group
from pipeline.tasks.result_columns import ResultColumns, result_columns
from pipeline.tasks.screening import foreseen_task, screen


def check_chain(steps: Sequence[Step], data: Dataset) -> dict[str, str]:
    """Refuse a chain that would fail at a later step. `data` is the input. Each model is fetched, and none is built.

    Returns the digest of each step's model, where it is known before the step runs.
    """
    columns, digests = ChainColumns(steps, data), dict[str, str]()
    for learn in (_from_request, _from_config_file, _from_model):
        for step in steps:
            with in_step(step.name):
                context = RunContext(sections(step.config), RunRecord())
                context.data = expected = ExpectedData(step, columns)
                # A user's stage may make the model or the task, or change them.
                if learn is _from_request or _has_our_stages(step):
                    results = learn(context, expected)
                    columns.results |= {step.name: results} if results and _has_our_stages(step) else {}
                columns.check(step)
                digests |= {step.name: context.record.model.sha256} if context.record.model else {}
    return digests


def _from_request(context: RunContext, data: ExpectedData) -> ResultColumns | None:
    for name, settings in stage_order(context.config.stages).items():
        instantiate_stage(settings, f"stages.{name}")
    builder_for(context, InputHints()).check()
    instantiate(context.config.model, "model")
    task = task_for(context)
    return result_columns(task, data.config.group is not None) if isinstance(task, Task) else None


def _from_config_file(context: RunContext, data: ExpectedData) -> ResultColumns | None:
    """What the model's config.json shows. This also finds a wrong repository or path."""
    source, task = instantiate(context.config.model, "model"), task_for(context)
    preview = source.preview() if is_bundled(type(source)) else None
    # With model.assets, the model's own config.json does not have the last word.
    if preview is None or context.config.model.get("assets") or not data.is_typed:
        return None
    with _hinting_at_earlier_steps(data):
        screen(task, run := run_facts(context), preview)
    known = foreseen_task(task, run, preview)
    return result_columns(known, data.config.group is not None, preview.config()) if known else None


def _from_model(context: RunContext, data: ExpectedData) -> ResultColumns | None:
    source, task = instantiate(context.config.model, "model"), task_for(context)
    if isinstance(source, Source):
        source.task_files = (*task.files, ADAPTER_CONFIG)
    model = source.load()
    if model.format is Format.FROZEN:
        task, model = exported_task(context, model)
    if assets := context.config.model.get("assets"):
        model = with_side_files(model, "assets", user_path(assets))
    # What a task makes of a column may depend on its type. A user's task may look at its values.
    if not (data.is_typed and is_bundled(type(task))):
        return None
    model = with_optional_inputs(model, {*data.config.inputs, *data.config.shapes, *data.unnamed_choices})
    # The step gives the warnings when it runs.
    with _hinting_at_earlier_steps(data), without_warnings():
        data.require(task.wants(model) if task.follows_the_model else task.wants())
        task, model = task.for_run(model, run_facts(context))
        check_group(task, data.config.group)
        if is_endpoint(context.config.engine):
            # Only its first answer shows a server's columns.
            return None
        task.check_data(config := config_of(model), data)
    context.record.model.update(sha256=with_task_files(model, task.files).sha256)
    return result_columns(task, data.config.group is not None, config, model)


def _has_our_stages(step: Step) -> bool:
    """Whether no stage of the user's comes before the rows are predicted."""
    targets = [stage["_target_"] for stage in stage_order(step.config["stages"]).values()]
    ours = bundled_options("stages")
    return targets[: len(ours)] == list(ours)


@contextmanager
def _hinting_at_earlier_steps(data: ExpectedData) -> Iterator[None]:
    """A step that names no column reads the input, which may not be what its author meant."""
    try:
        yield
    except RequestError as error:
        if not (data.unread_results and re.search(r"data\.(column|path)", str(error))):
            raise
        cause, newline, findings = str(error).partition("\n")
        hint = f"To read an earlier step's result, set data.column={data.unread_results[0]}."
        raise type(error)(f"{cause} {hint}{newline}{findings}") from None
