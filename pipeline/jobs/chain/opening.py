"""The start of a chain: its input is opened once, and all of it is checked."""

import pickle
from dataclasses import replace
from typing import cast

from pipeline.config.schema import DataConfig
from pipeline.config.steps import Step, in_step, steps_of
from pipeline.config.targets import instantiate
from pipeline.data.dataset import Dataset
from pipeline.data.listing import Listing
from pipeline.data.subtitles import is_subtitles
from pipeline.errors import RequestError
from pipeline.files import user_path
from pipeline.jobs.chain.check import check_chain
from pipeline.jobs.chain.folder import ChainFolder
from pipeline.jobs.chain.step import Chain
from pipeline.jobs.predict.job import Predict, list_input_files
from pipeline.models.model import Format
from pipeline.predictor.context import RunContext
from pipeline.predictor.exported import exported_wants
from pipeline.predictor.request import task_for
from pipeline.process.child import Findings, tell_parent
from pipeline.records.parts import names_a_folder
from pipeline.records.run import RunRecord, Section, sections


def open_chain(config: Section, record: RunRecord) -> bytes:
    """The `Chain`, pickled here so that the parent, which only hands it on, need not import Arrow."""
    context, steps = RunContext(config, record), steps_of(config)
    job = cast(Predict, context.job)
    if is_subtitles(job.output):
        raise RequestError("Subtitles cannot hold the columns of steps. End job.output with .parquet, .jsonl or .csv.")
    if names_a_folder(job.output):
        raise RequestError("Steps write one file, not a folder. End job.output with .parquet, .jsonl or .csv.")
    if config.data.path:
        context.data = data = _open_input(steps, config)
        record.data.update(source="file", path=str(data.path), rows=data.rows, sha256=data.sha256)
        tell_parent(Findings(record.to_dict()))
        list_input_files(record, data)
    job.check(context)
    check_chain(steps, data)
    return pickle.dumps(Chain(data, job.output_file(context), ChainFolder.of(config), steps))


def _open_input(steps: list[Step], config: Section) -> Dataset:
    """As a run of the first step alone would, whose columns may show a file's header, or which files are meant."""
    first = DataConfig(**steps[0].config["data"])
    try:
        return _open(first, steps[0], config)
    except RequestError:
        # The chain's check knows more about a column that is missing.
        check_chain(steps, _open(replace(first, column=None, inputs={}, label=None, group=None), steps[0], config))
        raise


def _open(settings: DataConfig, step: Step, config: Section) -> Dataset:
    listing = Listing(settings, user_path(config.output_dir))
    with in_step(step.name):
        task = task_for(RunContext(sections(step.config), RunRecord()))
        wants = task.wants()
        if task.follows_the_model and listing.depends_on_task:
            model = instantiate(step.config["model"], "model").load()
            wants = exported_wants(model) if model.format is Format.FROZEN else task.wants(model)
    return Dataset(settings, wants, listing)
