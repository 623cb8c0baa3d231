"""The loader module of an exported model, copied beside the package as `pipeline_loader`.

A process has one package of each name. Where it has imported a `pipeline` already, that one runs the model, and the
model's stored examples show whether it gives the same answers.
"""

import filecmp
import importlib
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def _load_pyfunc(data: str, model_config: Mapping[str, Any] | None = None) -> Any:
    own = Path(data).resolve().parent / "code" / "pipeline"
    file = getattr(importlib.import_module("pipeline"), "__file__", None)
    if not file or (used := Path(file).resolve().parent) != own:
        # MLflow has put the model's code first, where this process's children would find it in place of their parent's.
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != own.parent]
        if not (file and (used / "export" / "pyfunc.py").is_file()):
            raise ImportError(
                f"This model runs on its own package `pipeline`, and this process has imported another, from {file}. "
                "Load the model in a process that has not, or serve it with `mlflow models serve`."
            )
        if _differ(own, used):
            logging.getLogger("pipeline").warning(
                "This model was exported by another version of `pipeline` than the one in %s, which runs it.", used
            )
    return importlib.import_module("pipeline.export.pyfunc").load(Path(data), model_config or {})


def _differ(own: Path, used: Path) -> bool:
    names = [file.relative_to(own) for file in own.rglob("*.py")]
    return any(filecmp.cmpfiles(own, used, names, shallow=False)[1:])
