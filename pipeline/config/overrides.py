"""Turn overrides as people type them into overrides that Hydra takes."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException

from pipeline.config.quoting import to_override_value, with_texts_quoted
from pipeline.config.secrets import Vault, replace_secrets
from pipeline.config.text_keys import is_one_text, is_template, is_text
from pipeline.config.yaml_limits import DEEPEST
from pipeline.errors import RequestError

ASSIGNMENT = re.compile(r"(?P<prefix>\+\+|\+|~|)(?P<key>[\w.@/$:-]+)=(?P<value>.*)", re.DOTALL)
# Mappings whose keys are the user's to choose, so that adding one needs no `+`.
OPEN_MAPPING = re.compile(
    r"(engine\.options|engine_options|model\.kwargs|data\.(shapes|dtypes|inputs)|tracking\.tags|tune\.space)(\..+)?|stages\..+"
)
# Any task lets these pass, so that one command line can serve several tasks.
UNSET_TASK_OPTION = re.compile(r"task\.(top_k=1|\w+=null)")
# Names that are not ours to choose, such as the input `input.1` or `serving/x:0`.
ODD_MAPPING = r"(?P<mapping>(steps\.[^.]+\.)?(data\.(shapes|dtypes|inputs)|engine\S*\.config_entries))"
ODD_ENTRY = re.compile(rf"{ODD_MAPPING}\.(?P<name>.*[.:/].*)")
# One of several values: in quotes, a list, or else all up to the next comma.
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ITEM = re.compile(rf"(?:^|,)\s*(?:({QUOTED})|(\[(?:{QUOTED}|[^\[\]])*\])|([^,]*?))\s*(?=,|\Z)", re.DOTALL)


def prepare_override(text: str, vault: Vault, sweeping: bool) -> str:
    if text.startswith("~") and "=" not in text:
        return text
    match = ASSIGNMENT.fullmatch(text)
    if not match:
        shown = vault.secrets.mask_text(text)
        raise RequestError(
            f"'{shown}' is not of the form key=value. If it is part of a value with spaces, "
            "quote the whole argument: 'model.path=my models/net.onnx'."
        )
    prefix, key, value = match["prefix"], match["key"], match["value"]
    if key.count(".") >= DEEPEST:
        raise RequestError(f"The key {key[:40]}... is nested over {DEEPEST} deep. Flatten it.")
    if (OPEN_MAPPING.fullmatch(key) or UNSET_TASK_OPTION.fullmatch(f"{key}={value}")) and prefix != "~":
        prefix = "++"
    elif key == "experiment" and prefix == "+":
        prefix = ""
    value = prepare_value(key, value, sweeping)
    if entry := ODD_ENTRY.fullmatch(key):
        return _entry_override(entry["mapping"], entry["name"], value)
    return f"{prefix}{key}={without_secrets(key, value, vault)}"


def prepare_value(key: str, value: str, sweeping: bool) -> str:
    """The value in Hydra's grammar, such that a key that holds text gets the text that was typed."""
    # A template's commas are its own. Several templates each take Hydra's quotes.
    if is_template(key) and value != "null" and not all(quoted for quoted, _, _ in ITEM.findall(value)):
        return to_override_value(value)
    lenient = value if _parse(f"key={value}") else _quote_leniently(value, sweeping)
    found = _parsed(key, "key", lenient).value()
    has_brackets = isinstance(found, list | dict) and is_one_text(key)
    loses_spaces = value != value.strip() and is_text(key) and str(found).strip() == value.strip()
    return to_override_value(value) if has_brackets or loses_spaces else with_texts_quoted(key, lenient)


def with_entries_joined(overrides: Sequence[str]) -> list[str]:
    """Prepared overrides, with those that add entries to one mapping as one: a sweeper keeps only a key's last."""
    joined: list[str] = []
    places: dict[str, int] = {}
    for text in overrides:
        key, _, value = text.partition("=")
        adds_entries = re.fullmatch(rf"\+\+{ODD_MAPPING}", key) and value.startswith("{") and value != "{}"
        if (place := places.setdefault(key, len(joined)) if adds_entries else len(joined)) == len(joined):
            joined.append(text)
        else:
            earlier, later = (_choices(_parsed(key, key, each.partition("=")[2])) for each in (joined[place], text))
            joined[place] = f"{key}=" + ",".join(f"{a[:-1]},{b[1:]}" for a, b in product(earlier, later))
    return joined


def key_in(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _entry_override(mapping: str, name: str, value: str) -> str:
    """An override of one entry, in braces so that its name stays whole: in a key, Hydra would split it at its dots."""
    choices = _choices(_parsed(f"{mapping}.{name}", "key", value))
    escaped = name.replace(":", "\\:")
    return f"++{mapping}=" + ",".join(f"{{{escaped}:{choice}}}" for choice in choices)


def _choices(parsed: Override) -> list[str]:
    return list(parsed.sweep_string_iterator()) if parsed.is_discrete_sweep() else [parsed.get_value_element_as_str()]


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        return None


def _parsed(name: str, key: str, value: str) -> Override:
    if (parsed := _parse(f"{key}={value}")) is None:
        raise RequestError(f"Cannot read the override for '{name}'. Write it as key=value.")
    return parsed


def _quote_leniently(value: str, sweeping: bool) -> str:
    """Quote a value such as a path, since Hydra's grammar has no room for `=`, brackets or non-ASCII in a bare one."""
    items = ITEM.findall(value) if sweeping and "," in value else []
    if value.startswith("[") and value.endswith("]") and not (len(items) > 1 and all(each[1] for each in items)):
        return f"[{_each_quoted(ITEM.findall(value[1:-1]))}]"
    if items:
        return ",".join(_quote_leniently(each[1], False) if each[1] else _each_quoted([each]) for each in items)
    return to_override_value(value)


def _each_quoted(items: Sequence[tuple[str, str, str]]) -> str:
    return ",".join(quoted or to_override_value(listed or bare) for quoted, listed, bare in items)


def without_secrets(key: str, value: str, vault: Vault) -> str:
    """A prepared value with references in place of secrets."""
    override = _parsed(key, key, value)
    choices: list[Any]
    if override.value_type in (ValueType.SIMPLE_CHOICE_SWEEP, ValueType.CHOICE_SWEEP):
        choices = [Override._convert_value(choice) for choice in override.value().list]  # type: ignore[union-attr]
    elif override.is_sweep_override():
        return value
    else:
        choices = [override.value()]
    hidden = replace_secrets(choices, vault.reference, override.key_or_group)
    return ",".join(map(to_override_value, hidden)) if hidden != choices else value
