"""A model's chat template, rendered as transformers renders it, without importing transformers."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from pipeline.errors import RequestError, brief

Messages = Sequence[Mapping[str, Any]]

# These tags mark the assistant's turns for training, and print nothing.
TRAINING_TAG = re.compile(r"(?<=\{%)([-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")
#: The names under which a message may hold the assistant's reasoning. Templates read the first, or the second.
REASONING = ("reasoning_content", "thinking", "reasoning")


def render(template: str, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """The text up to where the assistant's reply begins."""
    import jinja2

    messages = list(map(for_template, messages))
    try:
        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        return str(_compiled(template).render(**given, **special_tokens))
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise RequestError(f"the chat template refuses it ({brief(error)}); task.chat=false sends raw text") from error


def for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """The message as transformers hands it to a template: with no null keys, and its reasoning under both names."""
    kept = {key: value for key, value in message.items() if value is not None}
    reasoning = next((kept[key] for key in REASONING if key in kept), None)
    return kept if reasoning is None else {"thinking": reasoning} | kept | {"reasoning_content": reasoning}


def without_nulls(value: Any) -> Any:
    """A value from an Arrow struct, less the keys that Arrow gave it because another value has them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@functools.cache
def _compiled(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # The template comes with the model, so it is not trusted.
    extensions = ["jinja2.ext.loopcontrols"]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(TRAINING_TAG.sub(r"\1with", template), helpers)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    import jinja2

    raise jinja2.TemplateError(message)
