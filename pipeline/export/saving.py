"""Puts frozen builds inside a standard MLflow model. This runs in a worker."""

import os
import platform
import shutil
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.models import Model as Manifest

import pipeline
from pipeline.config import BUNDLED
from pipeline.data.rows import Rows
from pipeline.export import loader
from pipeline.export.chain import FrozenChain, StepRules, write_chain
from pipeline.export.folder import CODE, DATA, LOADER, ORIGIN, Saved
from pipeline.export.frozen import Frozen
from pipeline.export.pyfunc import MODEL_CONFIG, ExportedModel
from pipeline.export.signature import signature_of
from pipeline.files import write_json

#: What loads and serves a model. The whole of `mlflow` adds a tracking server, with scikit-learn and SciPy.
SERVING_PACKAGES = ("mlflow-skinny", "fastapi", "uvicorn", "numpy", "pandas", "pyarrow")


def save_model(
    config: dict[str, Any], data: Path, folder: Path, origin: dict[str, Any], rules: list[Any], numbers: list[str]
) -> Saved:
    """Make `folder`, and move the frozen `data` into it. `rules` has the fields of each step's `StepRules`."""
    on_error = config["job"].get("on_error", "fail")
    if rules:
        write_chain(data, [StepRules(**each) for each in rules], on_error)
    model = ExportedModel(data)
    frozen, example = model.frozen, model.frozen.example
    builds = list(frozen.steps.values()) if isinstance(frozen, FrozenChain) else [frozen]
    answered = model.predictor.predict(example).schema
    run = origin["run"]
    # MLflow would copy the uv.lock of the working folder.
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module=LOADER,
        code_paths=[str(Path(pipeline.__file__).parent)],
        conda_env=_environment(name for each in builds for name in each.packages),
        mlflow_model=Manifest(run_id=run.get("run_id")),
        signature=signature_of(example.schema, answered, numbers, bool(rules) or on_error == "skip"),
        input_example=pd.DataFrame({name: Rows(example).values(name) for name in example.column_names}),
        metadata={"pipeline_run": run["id"], **_settings_of(builds)},
        model_config=MODEL_CONFIG,
    )
    shutil.copytree(BUNDLED, folder / CODE / "pipeline" / "conf", dirs_exist_ok=True)
    shutil.copyfile(loader.__file__, folder / CODE / f"{LOADER}.py")
    write_json(folder / ORIGIN, origin)
    # Given to MLflow, the weights would be copied once more.
    data.rename(folder / DATA)
    manifest = Manifest.load(folder)
    manifest.flavors[mlflow.pyfunc.FLAVOR_NAME][mlflow.pyfunc.DATA] = DATA
    manifest.model_size_bytes = size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    manifest.save(str(folder / "MLmodel"))
    return Saved(example.column_names, answered.names[example.num_columns :], _settings_of(builds), size)


def _settings_of(builds: list[Frozen]) -> dict[str, str]:
    keys = ("task", "engine", "device", "precision")
    return {key: " > ".join(getattr(each, key) for each in builds) for key in keys}


def _environment(packages: Iterable[str]) -> dict[str, Any]:
    names = sorted({name.lower().replace("_", "-") for name in (*SERVING_PACKAGES, *packages)})
    # A local tag, such as torch's +cpu, is on no public index.
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in names]
    dependencies = [f"python={platform.python_version()}", "pip", {"pip": pins}]
    return {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": dependencies}
