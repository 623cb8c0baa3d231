"""A run is repeated only with the models and the input that it had."""

from collections.abc import Mapping
from typing import Any

from pipeline.config.settings import leaves
from pipeline.errors import RequestError
from pipeline.records.run import RunRecord
from pipeline.records.steps import digests_of, step_summaries

PATH_KEYS = ("model.path", "model.weights", "model.assets", "data.path", "task.json_schema")


def require_unchanged(run: RunRecord, now: Mapping[str, str | None], config: Mapping[str, Any]) -> None:
    """`now` has the digests of what `config` names. A chain's may lack some, which are then not judged."""
    require_same_digests(run, now, config)
    then = digests_of(run)
    of_steps = [key for key in then.keys() & now.keys() if key.endswith(".files")]
    if any(then.get(key) != now.get(key) for key in ("files", *of_steps)):
        raise RequestError(f"A recording that {run.data.get('path')} names has changed since run {run.id}. Restore it.")


def require_same_digests(run: RunRecord, now: Mapping[str, str | None], config: Mapping[str, Any]) -> None:
    """Refuse a changed model or input, of those that `now` has."""
    then, given = digests_of(run), dict(leaves(config))
    names = {"model": run.model.get("name"), "data": run.data.get("path")}
    names |= {f"steps.{name}.model": step.model.get("name") for name, step in step_summaries(run).items()}
    for key, name in names.items():
        if then.get(key) and key in now and then[key] != now[key]:
            part = key.rpartition(".")[2]
            paths = [key + path.removeprefix(part) for path in PATH_KEYS if path.startswith(part)]
            copy = next((f", or name a copy with {path}=PATH" for path in paths if given.get(path)), "")
            raise RequestError(
                f"The {part} {name} has changed since run {run.id}: its sha256 was {str(then[key])[:12]}, and is "
                f"now {str(now[key])[:12]}. Restore it{copy}."
            )


def require_same_models(old: RunRecord, new: RunRecord) -> None:
    """Once a chain has run again, check the models whose digests could not be known beforehand."""
    models = {key: digest for key, digest in digests_of(new).items() if key.endswith(".model")}
    if models:
        require_unchanged(old, models, new.config)
