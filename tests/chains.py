"""A chain, step by step, in this process."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow.parquet

from pipeline import RunRecord
from pipeline.config.check import checked
from pipeline.config.steps import in_step, steps_of
from pipeline.config.targets import stage_order
from pipeline.jobs.chain.folder import ChainFolder
from pipeline.jobs.chain.join import write_output
from pipeline.jobs.chain.opening import open_chain
from pipeline.jobs.predict.progress_folder import has_saved_rows, holding
from pipeline.records.run import Section, sections
from pipeline.runs.launch import Launch
from pipeline.runs.worker import run_step
from tests.makers import called_here, write


def chain_arguments(steps, data, *overrides, output="out.parquet"):
    write("conf/experiment/chain.yaml", "# @package _global_\n" + json.dumps({"steps": steps}, default=str))
    return ["experiment=chain", "job=predict", f"data.path={data}", f"job.output={output}", "device=cpu", *overrides]


def chain(steps, data, *overrides, output="out.parquet"):
    """Returns the output's columns, the chain's record, and each step's metrics."""
    given = chain_arguments(steps, data, "tracking=none", "job.overwrite=true", *overrides, output=output)
    with Launch(given, "conf") as launch:
        config = sections(checked(launch.compose()))
    record, metrics, folder = _record(), Section(), ChainFolder.of(config)
    packed = open_chain(config, record)
    with holding(folder.home, lambda: "output" not in record.data and has_saved_rows(folder.home)):
        for step in steps_of(config):
            own = _record(step=Section(name=step.name))
            with mock.patch("pipeline.jobs.predict.job.FreshCall", called_here), in_step(step.name):
                run_step(sections(step.config), stage_order(step.config["stages"]), own, packed, None)
            metrics[step.name] = own.metrics
        write_output(packed, record, [])
    return pyarrow.parquet.read_table(output).to_pydict() if output.endswith(".parquet") else None, record, metrics


def _record(**parts):
    return RunRecord(folder=Path(tempfile.mkdtemp(prefix=".run", dir=".")), **parts)
