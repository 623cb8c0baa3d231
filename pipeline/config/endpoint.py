"""What `engine=endpoint` changes in a config: it has no default model, and in a sweep its options are its own."""

import ipaddress
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from omegaconf import DictConfig, OmegaConf

from pipeline.config.bundled import bundled_options
from pipeline.config.overrides import key_in

ENDPOINT = "pipeline.engines.endpoint.engine.EndpointEngine"
NO_MODEL = "pipeline.sources.none.NoSource"
#: No other bundled engine has an option of these names.
OPTIONS = ("url", "protocol", "model", "body", "key_env", "connect_timeout_s", "timeout_s", "retries", "revision")


def is_endpoint(engine: Any) -> bool:
    """Whether this `engine` section, composed or plain, is the endpoint's."""
    return isinstance(engine, Mapping) and engine.get("_target_") == ENDPOINT


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    except ValueError:
        return False


def keep_options_apart(config: DictConfig, master: DictConfig) -> None:
    """In a sweep over the endpoint and other engines, `engine.options.url` and its kin are the endpoint's alone."""
    # Unresolved, since an override may refer to a job that has not started.
    typed: Any = OmegaConf.to_container(master.hydra.overrides.task)
    swept = [text for text in typed if key_in(text) == "engine"]
    swept.append(str(OmegaConf.select(master, "hydra.sweeper.params.engine")))
    is_mixed = any("endpoint" in text for text in swept)
    target = OmegaConf.select(config, "engine._target_")
    if is_mixed and target != ENDPOINT and target in bundled_options("engine"):
        options: Any = OmegaConf.to_container(config.engine.options)
        config.engine.options = {key: value for key, value in options.items() if key not in OPTIONS}
