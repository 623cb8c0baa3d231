"""Check a composed config beyond its types, and hand it over as plain data."""

from collections.abc import Collection
from dataclasses import fields, is_dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from pipeline.config.explain import unknown_key
from pipeline.config.rules import check_fields, unquoted
from pipeline.config.schema import GROUP_SCHEMAS, RunConfig
from pipeline.config.sections import check_engine_options, check_section, own_options, resolved, without_schema
from pipeline.config.step_check import checked_steps, refuse_beside_steps
from pipeline.config.steps import steps_in
from pipeline.config.targets import stage_order
from pipeline.errors import RequestError, nearest


def checked(config: DictConfig, engine_names: Collection[str] | None = None) -> dict[str, Any]:
    if steps_in(config):
        refuse_beside_steps(config)
    plain = {str(key): resolved(config, str(key)) for key in config if key != "hydra"}
    for group in GROUP_SCHEMAS:
        if not isinstance(plain.get(group), dict):
            raise RequestError(
                f"`{group}` is a config group, not a value. On the command line write {group}=NAME; in YAML put "
                f"`- override /{group}: NAME` in the defaults list."
            )
    own = [field.name for field in fields(RunConfig)]
    for key in plain:
        # A top-level key added with `+` is the user's own, unless it looks like a slip.
        meant = key not in own and nearest(key, own, cutoff=0.8)
        if meant and (meant != "steps" or isinstance(plain[key], dict)):
            raise unknown_key(key, own)
    check_fields(RunConfig, plain := unquoted(RunConfig, plain))
    for key in own:
        schema = OmegaConf.get_type(config, key) if isinstance(plain.get(key), dict) else None
        if schema and is_dataclass(schema):
            plain[key] = unquoted(schema, plain[key])
            check_section(schema, plain[key], key)
        elif key in GROUP_SCHEMAS:
            plain[key] = without_schema(key, plain[key])
    plain["task"] = own_options(plain["task"])
    check_engine_options(plain["engine_options"], engine_names)
    stage_order(plain["stages"])
    # Only a chain has the key.
    if steps_in(plain):
        plain["steps"] = checked_steps(plain.pop("steps"), plain, engine_names)
    elif plain.get("steps") in (None, {}):
        plain.pop("steps", None)
    return plain
