"""Writes one gated build, with its task, as plain files and JSON."""

import base64
import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.build.build import Build
from pipeline.bundled import is_bundled
from pipeline.config.bundled import task_keys
from pipeline.config.schema import DataConfig, ParityConfig
from pipeline.data.memory import TableDataset
from pipeline.engines.onnxruntime.providers import to_dispatches
from pipeline.errors import RequestError, UnsupportedError, without_warnings
from pipeline.export.example_rows import example_for
from pipeline.export.frozen import Frozen
from pipeline.export.thaw import opened
from pipeline.files import explaining_full_disk, user_path
from pipeline.frozen.answers import answers_of, machine_of, repeated
from pipeline.frozen.manifest import write_manifest
from pipeline.frozen.packages import OF_ENGINES, packages_of
from pipeline.frozen.stored import StoredBuild
from pipeline.models.language import runs_own_code
from pipeline.models.model import Format, FrozenFacts
from pipeline.predictor.context import RunContext
from pipeline.sources.python import TINY

#: The keys of `data` that say how a row is read, whatever file it comes from.
ROW_SETTINGS = ("column", "inputs", "group", "decimal", "dtypes", "gaps_as_nan", "max_cell_bytes", "max_pixels")
#: Options that say where this machine keeps a converter or compiled kernels.
LOCAL_OPTION = re.compile(r"^converter$|cache_?(dir|path)", re.IGNORECASE)


def freeze(context: RunContext, folder: Path) -> Frozen:
    """`context` is `context_with("build", config, for_callers_rows=True)`. `folder` is made, or is empty."""
    _refuse_users_code(context)
    (folder := folder.absolute()).mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise RequestError(f"{folder} is not empty. Name a new folder.")
    stored = _stored(context, folder)
    packages = packages_of(stored)
    with explaining_full_disk(folder, "Free some space, or export to another disk."):
        replace(stored, machine=machine_of(stored.build, packages)).write(folder)
    # What is read back must give the answers of the run's own build.
    # A warning about an example, such as a reply that was cut short, would read as one about the user's rows.
    with opened(StoredBuild.read(folder), streams=1, always_checks=True) as predictor, without_warnings():
        results = predictor.predict(stored.example.slice(0, 1))
    outputs, build = pa.schema(list(results.schema)[stored.example.num_columns :]), stored.build
    summary = {
        "task": stored.task,
        "engine": build.engine.name,
        "device": str(build.target.device),
        "precision": build.target.precision,
        "packages": packages,
        "file_inputs": [] if stored.task_class.wants() == "tables" else stored.columns["column"],
        "outputs": base64.b64encode(outputs.serialize()).decode(),
        "gate": {key: value for key, value in context.record.build.items() if key != "cache_hit"},
    }
    write_manifest(folder, summary)
    return Frozen.read(folder)


def _stored(context: RunContext, folder: Path) -> StoredBuild:
    config, example, task = context.config, example_for(context), copy.copy(context.task)
    options = {name: getattr(task, name) for name in task_keys()[task.name]}
    if options.get("json_schema"):
        options["json_schema"] = user_path(options["json_schema"])
    data = DataConfig(**{key: config.data[key] for key in ROW_SETTINGS}, shapes=dict(context.hints.shapes))
    task.prepare(context.model, TableDataset(example.rows, replace(data, **example.columns)))
    with context.build.open() as graph:
        answers = answers_of(task, graph, example.rows)
        if task.name == "tensors":
            answers = repeated(answers, answers_of(task, graph, example.rows))
    known = context.model.frozen.findings if context.model.frozen else {}
    stored = StoredBuild(
        model=replace(context.model, frozen=FrozenFacts(folder, dict(known))),
        build=_for_any_machine(context.build.as_one_model()),
        task=task.name,
        options=options,
        data=data,
        columns=example.columns,
        seed=config.seed,
        batch_size=context.number("batch_size"),
        skip_errors=config.job.get("on_error") == "skip",
        limits=ParityConfig(**config.parity),
        example=example.rows,
        answers=answers,
        machine={},
    )
    # The model notes whatever the task asks of it.
    stored.own_task()
    return stored


def _for_any_machine(build: Build) -> Build:
    def portable(options: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in options.items() if not LOCAL_OPTION.search(key)}
        if places := [key for key, value in kept.items() if isinstance(value, str) and value.startswith("/")]:
            raise UnsupportedError(f"The engine's {places[0]} names a place on this machine. Export a run without it.")
        return {key: portable(value) if isinstance(value, Mapping) else value for key, value in kept.items()}

    engine = copy.copy(build.engine)
    engine.options = portable(engine.options)
    engine.providers = [replace(each, options=portable(each.options)) for each in to_dispatches(engine.providers)]
    device = replace(build.device, reason="exported", facts=replace(build.device.facts, uuid=None))
    return replace(build, engine=engine, engine_reason="exported", device=device)


def _refuse_users_code(context: RunContext) -> None:
    """An export runs no code but this package's, so that loading one needs no trust."""
    model, engine = context.build.model, context.build.engine
    for role, part in (("task", context.task), ("engine", engine)):
        if not is_bundled(kind := type(part)):
            raise UnsupportedError(
                f"The {role} {kind.__module__}.{kind.__name__} is your own code, which an export does not carry. "
                f"Export a run with a bundled {role}, or wrap pipeline.Predictor in an MLflow model of your own."
            )
    if engine.name not in OF_ENGINES:
        raise UnsupportedError(f"engine={engine.name} has no build to export. Export a run on a local engine.")
    is_own_module = model.factory and model.format is Format.PYTHON and (model.factory.path != TINY or model.files)
    has_code = model.trust and model.format is Format.TRANSFORMERS and runs_own_code(model.path)
    if is_own_module or has_code or model.format is Format.PICKLE:
        raise UnsupportedError(
            f"On {engine.name}, {model.name} runs as Python code or a pickle, which an export does not carry. "
            "Export a run on an engine that converts it, such as engine=onnxruntime."
        )
