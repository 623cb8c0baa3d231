"""A stored config is data. It may come from anyone who can write to a shared MLflow server."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline.config.bundled import bundled_options
from pipeline.config.endpoint import is_loopback
from pipeline.config.settings import WRITES_FILES, leaves
from pipeline.errors import RequestError
from pipeline.sources.python import TINY

log = logging.getLogger(__name__)

#: Stored text is never resolved here. This kind would read the environment wherever the new run's config was.
RESOLVER_CALL = re.compile(r"\$\{[^}]*:")
SERVER_URL = re.compile(r"(steps\.[^.]+\.)?engine(_options)?\..*\.url")


def require_harmless(config: Mapping[str, Any], given: Collection[str] = ()) -> None:
    """`given` are the keys that the command sets anew."""
    if risks := list(_risks(config, ())):
        raise RequestError(
            f"The stored config can run code or read your environment: {'; '.join(risks)}. "
            "If you trust whoever wrote it, add --trust."
        )
    for key, value in leaves(config):
        if SERVER_URL.fullmatch(key) and value and key not in given and not is_loopback(str(value)):
            raise RequestError(
                f"The stored config would send your rows and any key to {value}. "
                f"If you mean that, give it again as {key}=URL, or add --trust."
            )


def _risks(value: Any, path: tuple[str, ...]) -> Iterator[str]:
    # A step's keys mean what a run's do.
    key, in_run = ".".join(path), path[2:] if path[:1] == ("steps",) else path
    if isinstance(value, Mapping | list):
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _risks(child, (*path, str(name)))
    elif isinstance(value, str) and RESOLVER_CALL.search(value):
        yield f"{key} holds an interpolation"
    elif (names := _code_allowed_at(in_run)) is not None and value is not None and value not in names:
        yield f"{key} is {value}"
    if in_run == ("model", "trust") and value:
        yield f"{key} is set"


def _code_allowed_at(path: tuple[str, ...]) -> list[str] | None:
    """The code that a key may name; None if it names none. Not all of ours will do, since some of it writes files."""
    match path:
        case ("stages", _) | ("stages", _, "_target_"):
            return list(bundled_options("stages"))
        case ("model", "factory"):
            return [TINY]
        case ("engine" | "engine_options", *_, "converter"):
            return []
        case (group, "_target_"):
            return list(bundled_options(group))
        case (*_, "_target_"):
            return []
    return None


def without_file_options(options: Any, key: str) -> Any:
    if isinstance(options, list):
        return [without_file_options(child, key) for child in options]
    if not isinstance(options, Mapping):
        return options
    kept = {}
    for name, child in options.items():
        if WRITES_FILES.search(str(name)):
            log.warning("Left out %s.%s: a stored config does not choose where files go.", key, name)
        else:
            kept[name] = without_file_options(child, f"{key}.{name}")
    return kept
