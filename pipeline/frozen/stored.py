"""A gated build with its task, as a frozen folder holds it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from pipeline.build.build import Build
from pipeline.config.bundled import bundled_target
from pipeline.config.schema import DataConfig, ParityConfig
from pipeline.config.settings import WRITES_FILES
from pipeline.config.targets import import_object
from pipeline.data.memory import TableDataset
from pipeline.engines.choice import DeviceRequest, choose_device
from pipeline.engines.table import EngineType, engines_for
from pipeline.errors import UnavailableError, UnsupportedError
from pipeline.files import write_json
from pipeline.frozen.codec import object_hook, to_json
from pipeline.frozen.files import FileCopier
from pipeline.frozen.manifest import EXAMPLE_FILE, read_example, reading
from pipeline.models.model import Arrays, FrozenFacts, Model
from pipeline.records.run import sections
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.table import TASKS

BUILD_FILE = "build.json"


@dataclass(frozen=True)
class StoredBuild:
    #: The source as its task needs it, without its weights.
    model: Model
    build: Build
    task: str
    options: dict[str, Any]
    #: How rows are read, as the run had it.
    data: DataConfig
    #: The keys of `data` that name the very columns of `example`.
    columns: dict[str, Any]
    seed: int
    batch_size: int | None
    skip_errors: bool
    limits: ParityConfig
    example: pa.Table
    #: What each example gave, and the hardware and library versions on which it did.
    answers: list[Arrays]
    machine: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, takes_paths: bool = True) -> Self:
        example = read_example(folder)
        with reading(file := folder / BUILD_FILE):
            said = json.loads(file.read_bytes(), object_hook=object_hook(folder))
            if said["task"] not in TASKS:
                raise ValueError(f"it names the unknown task '{said['task']}'")
            (engine,) = engines_for(EngineType((settings := said.pop("engine"))["name"]))
            engine.options, engine.providers, engine.strict = map(settings.get, ("options", "providers", "strict"))
            if risky := next(_that_write_files([engine.options, engine.providers]), None):
                raise ValueError(f"its engine option {risky} chooses where files go")
            model = replace(said.pop("model"), frozen=FrozenFacts(folder, said.pop("findings"), takes_paths))
            return cls(model, replace(said.pop("build"), engine=engine), example=example, **said)

    def write(self, folder: Path) -> None:
        assert self.model.frozen
        copier, engine = FileCopier(folder), self.build.engine
        said = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "example"}
        said["build"] = replace(self.build, model=copier.with_weights(self.build.model))
        said["model"] = copier.without_weights(self.model, self.build.model)
        said["engine"] = {name: getattr(engine, name) for name in ("name", "options", "providers", "strict")}
        said["findings"] = self.model.frozen.findings
        write_json(folder / BUILD_FILE, to_json(said, copier.name_of), indent=None)
        with pa.ipc.new_stream(str(folder / EXAMPLE_FILE), self.example.schema) as writer:
            writer.write_table(self.example)

    @property
    def rows_config(self) -> DataConfig:
        return replace(self.data, **self.columns)

    @property
    def task_class(self) -> type[Task]:
        kind: type[Task] = import_object(bundled_target("task", self.task), "task._target_")
        return kind

    def make_task(self, changes: Mapping[str, Any] | None = None) -> Task:
        options = {name: str(value) if isinstance(value, Path) else value for name, value in self.options.items()}
        return self.task_class(**{**options, **(changes or {})})

    def own_task(self) -> tuple[Task, Model]:
        """The task as it was exported, prepared for the example's columns."""
        config = {"seed": self.seed, "batch_size": self.batch_size or "auto", "data": asdict(self.rows_config)}
        config |= {"job": {}, "task": {"_target_": bundled_target("task", self.task)}}
        run = RunFacts(sections(config), None, [self.build.engine], job_takes_any_graph=True, rows_come_later=True)
        task, model = self.make_task().for_run(self.model, run)
        task.prepare(model, TableDataset(self.example, self.rows_config))
        task.for_build(self.build)
        return task, model

    def build_here(self, threads: int, index: int | None = None) -> Build:
        """The build on this machine's device of the same kind. Raises if there is none."""
        build, engine = self.build, self.build.engine
        device, precision = build.target.device, build.target.precision
        request = DeviceRequest(device.type, device.index if index is None else index, build.device.facts.software)
        what = f"{self.model.name} was exported for {engine.name} at {precision} on {device} ({build.device.name})"
        fix = "Run it on such a machine, or export a run that was made on this one."
        try:
            found = choose_device(request, [engine])
        except (UnavailableError, UnsupportedError) as error:
            raise UnavailableError(f"{what}. {error}\n{fix}") from error
        if precision not in (self.model.precision, *engine.precisions(found.device)):
            raise UnavailableError(f"{what}, and {found.name} lacks {precision}. {fix}")
        target = replace(build.target, device=found.device, threads=threads)
        return replace(build, target=target, device=replace(found, reason="exported"), engine_reason="exported")


def _that_write_files(options: Any) -> Iterator[str]:
    """An export may come from anyone who can write to a registry. A number, such as a length, names no file."""
    if isinstance(options, Mapping):
        yield from (key for key, value in options.items() if WRITES_FILES.search(key) and type(value) is not int)
    if isinstance(options, Mapping | list | tuple):
        for child in options.values() if isinstance(options, Mapping) else options:
            yield from _that_write_files(child)
